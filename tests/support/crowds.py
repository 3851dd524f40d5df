"""Crowding a real daemon, and measuring what it holds."""

import os
import re
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.servers import eventually
from tests.support.spools import get, put
from tests.support.trees import MIB, noise
from tests.support.wire import DATA, frame, logged_in

DATA_BYTES = noise(8 * MIB)


def usage(server, name):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"^{name}:\s+(\d+)", status, re.M)[1])


def descriptors(server):
    return len(os.listdir(f"/proc/{server.process.pid}/fd"))


def quiet_descriptors(server):
    """The least of a few looks, since the daemon's upkeep opens a file now and then."""
    eventually(lambda: server.metric("ckptserver_connections") == 0)
    return min(time.sleep(0.02) or descriptors(server) for _ in range(5))


def figures(server):
    memory = usage(server, "VmRSS") / 1024
    return (
        f"{descriptors(server)} descriptors, {usage(server, 'Threads')} threads, {memory:.0f} MiB"
    )


def stall(peer, index):
    """Half are stores that stop inside a block, and half restores that nobody reads."""
    if index % 2:
        peer.send("restore", job="sim")
        peer.send("read", ranges=[["data", 0, len(DATA_BYTES)]])
    else:
        assert peer.begin_store(f"stalled{index}")["type"] == "ready"
        peer.send("file", path="data", mode=0o644, mtime_ns=0)
        block = frame(DATA, DATA_BYTES[:MIB])
        peer.socket.sendall(block + block[:-1])


def crowd(server, idle, stalled):
    """Returns how long an honest store and a scrape took in the midst of it."""
    with ExitStack() as stack:
        for _ in range(idle):
            stack.enter_context(logged_in(server))
        for index in range(stalled):
            stall(stack.enter_context(logged_in(server)), index)
        eventually(lambda: server.metric("ckptserver_transfers_slow") == stalled, 60)
        began = time.monotonic()
        with server.client("bob") as client:
            put(client, content=DATA_BYTES, delta=False)
            stored = time.monotonic()
            assert server.metric("ckptserver_connections") == idle + stalled + 1
            scraped = time.monotonic()
            assert get(client) == DATA_BYTES
        return f"store {stored - began:.2f} s, scrape {scraped - stored:.3f} s, {figures(server)}"


def prepared(server):
    with server.client() as client:
        put(client, content=DATA_BYTES)
    return server
