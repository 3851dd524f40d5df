"""A job's `history`: one JSON object a line, bounded, and never in the way of a checkpoint."""

import os
from contextlib import suppress

from ..model.errors import CheckpointError
from ..model.fields import Fields, dump, load
from ..system.disk import durable

MAX_BYTES = 256 << 10


def append(path: str, event: Fields) -> None:
    with durable.opened(path, os.O_RDWR | os.O_APPEND | os.O_CREAT) as fd:
        size = os.fstat(fd).st_size
        torn = size > 0 and os.pread(fd, 1, size - 1) != b"\n"
        durable.write_all(fd, b"\n" * torn + dump(event) + b"\n")
    if size > MAX_BYTES:
        durable.replace_file(path, shortened(read(path)))


def shortened(events: list[Fields]) -> bytes:
    """The newest events of half the bound. Starts outlast the rest, since they name the runs.

    So does the last word on each pin and on the count to keep, from which a record is rebuilt.
    """
    room = {"start": MAX_BYTES // 8, "part": MAX_BYTES // 8, "other": MAX_BYTES // 4}
    room |= {"retention": MAX_BYTES // 16, "browse": MAX_BYTES // 64}
    kept, settled = [], set()
    for event in reversed(events):
        line, kind = dump(event) + b"\n", _kind(event)
        if event.get("event") in ("pin", "unpin", "keep"):
            about = repr(event.get("pin"))
            kind = kind if about in settled else "retention"
            settled.add(about)
        room[kind] -= len(line)
        if room[kind] >= 0:
            kept.append(line)
    return b"".join(reversed(kept))


def _kind(event: Fields) -> str:
    if event.get("event") == "start":
        return "start"
    if "browse" in event:
        return "browse"
    # Thousands of ranks must not crowd out the lines of their checkpoints.
    commits = event.get("event") == "store" and event.get("number") is not None
    return "part" if "part" in event and not commits else "other"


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
