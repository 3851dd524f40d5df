"""A job's `history`: one JSON object a line, bounded, and never in the way of a checkpoint."""

import os
from contextlib import suppress

from ..disk import durable
from ..model.errors import CheckpointError
from ..model.fields import Fields, dump, load

MAX_BYTES = 256 << 10


def append(path: str, event: Fields) -> None:
    with durable.opened(path, os.O_RDWR | os.O_APPEND | os.O_CREAT) as fd:
        size = os.fstat(fd).st_size
        torn = size > 0 and os.pread(fd, 1, size - 1) != b"\n"
        durable.write_all(fd, b"\n" * torn + dump(event) + b"\n")
    if size > MAX_BYTES:
        durable.replace_file(path, shortened(read(path)))


def shortened(events: list[Fields]) -> bytes:
    """The newest events of half the bound. Starts outlast the rest, since they name the runs."""
    room = {True: MAX_BYTES // 8, False: MAX_BYTES * 3 // 8}
    kept = []
    for event in reversed(events):
        line, is_start = dump(event) + b"\n", event.get("event") == "start"
        room[is_start] -= len(line)
        if room[is_start] >= 0:
            kept.append(line)
    return b"".join(reversed(kept))


def read(path: str) -> list[Fields]:
    try:
        return parse(durable.read_file(path))
    except (FileNotFoundError, NotADirectoryError):
        return []


def parse(content: bytes) -> list[Fields]:
    events = []
    for line in content.splitlines():
        with suppress(CheckpointError):  # a crash can tear a line
            events.append(load(line))
    return events
