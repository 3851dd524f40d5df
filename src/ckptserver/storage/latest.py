"""The latest event of each kind in a job's history, found without parsing the others."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from ..model.errors import CheckpointError
from ..model.fields import Fields, dump, load
from ..model.runs.telling import Latest, latest_telling
from ..system.batches import each_within
from ..system.disk import durable
from .history import MAX_BYTES

# About as much as a shortened history is sure to keep of a run's ending.
_END_BYTES = MAX_BYTES // 4
_READ_SECONDS = 2.0


def latest_in(content: bytes) -> Latest:
    return latest_telling(partial(_newest_first, content))


def _newest_first(content: bytes, kind: str) -> Iterator[Fields]:
    """Quotes within text are escaped, so no name or label can pass for an event's kind."""
    mark, first, end = dump({"event": kind})[1:-1], max(len(content) - _END_BYTES, 0), len(content)
    while (end := content.rfind(mark, first, end)) >= 0:
        start, stop = content.rfind(b"\n", 0, end) + 1, content.find(b"\n", end)
        with suppress(CheckpointError):  # a crash can tear a line
            yield load(content[start : stop if stop >= 0 else None])


def latest_in_files(paths: Sequence[str]) -> list[Latest | None]:
    """None for a file that cannot be read, or does not answer."""
    return list(each_within(_READ_SECONDS, _latest_in_file, paths, lambda _: None))


def _latest_in_file(path: str) -> Latest | None:
    try:
        with durable.opened(path, os.O_RDONLY) as fd:
            size = os.fstat(fd).st_size
            return latest_in(os.pread(fd, min(size, _END_BYTES), max(size - _END_BYTES, 0)))
    except FileNotFoundError:
        return {}
    except OSError:
        return None
