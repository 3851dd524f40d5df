"""The latest event of each kind in a job's history, found without parsing the others."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from ..model.errors import CheckpointError
from ..model.fields import Fields, dump, load
from ..system.batches import each_within
from ..system.disk import durable
from .history import MAX_BYTES

# About as much as a shortened history is sure to keep of a run's ending.
_END_BYTES = MAX_BYTES // 4
_READ_SECONDS = 2.0

Latest = dict[str, Fields]


def latest_in(content: bytes, kinds: Iterable[str]) -> Latest:
    """Quotes within text are escaped, so no name or label can pass for an event's kind."""
    found, first = {}, max(len(content) - _END_BYTES, 0)
    for kind in kinds:
        mark, end = dump({"event": kind})[1:-1], len(content)
        while kind not in found and (end := content.rfind(mark, first, end)) >= 0:
            start, stop = content.rfind(b"\n", 0, end) + 1, content.find(b"\n", end)
            with suppress(CheckpointError):  # a crash can tear a line
                found[kind] = load(content[start : stop if stop >= 0 else None])
    return found


def latest_in_files(paths: Sequence[str], kinds: Sequence[str]) -> list[Latest | None]:
    """None for a file that cannot be read, or does not answer."""
    read = partial(_latest_in_file, kinds=kinds)
    return list(each_within(_READ_SECONDS, read, paths, lambda _: None))


def _latest_in_file(path: str, kinds: Sequence[str]) -> Latest | None:
    try:
        with durable.opened(path, os.O_RDONLY) as fd:
            size = os.fstat(fd).st_size
            return latest_in(os.pread(fd, min(size, _END_BYTES), max(size - _END_BYTES, 0)), kinds)
    except FileNotFoundError:
        return {}
    except OSError:
        return None
