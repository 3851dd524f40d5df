"""Measuring the way to a server."""

import os
import time
from functools import partial

from ...model.limits import BLOCK_SIZE, MAX_PROBE_BLOCKS
from ...protocol import frames
from ...protocol.messages import expect
from ...protocol.requests import Probe
from .connection import Connection

_LONG_ENOUGH_SECONDS = 0.25


def throughput(connection: Connection, up: bool) -> float:
    """Bytes a second. The probe grows only while it is brief, to spare a slow link."""
    frame = frames.data_frame(os.urandom(BLOCK_SIZE))
    move = partial(_send, connection, frame) if up else partial(_receive, connection)
    blocks = 1
    while True:
        began = time.monotonic()
        move(blocks)
        expect(connection.message(), "ok")
        seconds = time.monotonic() - began
        if seconds >= _LONG_ENOUGH_SECONDS or blocks == MAX_PROBE_BLOCKS:
            return blocks * BLOCK_SIZE / seconds
        blocks = min(4 * blocks, MAX_PROBE_BLOCKS)


def _send(connection: Connection, frame: bytes, blocks: int) -> None:
    connection.queue_message(Probe(up=blocks).to_message())
    for _ in range(blocks):
        connection.queue(frame)


def _receive(connection: Connection, blocks: int) -> None:
    connection.queue_message(Probe(down=blocks).to_message())
    buffer = memoryview(bytearray(BLOCK_SIZE))
    for _ in range(blocks):
        header, _ = connection.frame()
        connection.payload_into(block := buffer[: header.length])
        frames.check_digest(header, block)
