"""The files that are not watched: logs, which may grow past a save, and others, which may not."""

from collections.abc import Callable

from ...folder import Folder
from ..changes import Change, Kind
from .sample import Growth, Sample, sample

_MOST_FILES = 256
_BETWEEN_SAMPLES = 0.02


class _Neighbour:
    def __init__(self) -> None:
        self.sample: Sample | None = None
        self.sampled_at = 0.0
        self.is_open = False
        self.was_closed = False
        self.has_grown = False
        self.is_rewritten = False

    @property
    def is_log(self) -> bool:
        return not self.is_rewritten and (self.has_grown or not self.was_closed)


class Neighbours:
    def __init__(self, folder: Folder, clock: Callable[[], float]) -> None:
        self.new: set[bytes] = set()
        """What has been made since the last `mark`."""
        self._changed: set[bytes] = set()
        self._gone: set[bytes] = set()
        self._folder = folder
        self._clock = clock
        self._files: dict[bytes, _Neighbour] = {}
        self._written: set[bytes] = set()

    @property
    def latest(self) -> list[bytes]:
        return list(reversed(self._files))

    @property
    def half_written(self) -> list[bytes]:
        files = self._files.items()
        return [
            path for path, each in files if each.is_open and each.was_closed and not each.is_log
        ]

    @property
    def ahead(self) -> list[bytes]:
        """What has been written again since the last `mark`."""
        return sorted(path for path in self._changed if not self.is_log(path))

    def is_log(self, path: bytes) -> bool:
        return path in self._files and self._files[path].is_log

    def mark(self) -> None:
        self.new, self._changed, self._gone = set(), set(), set()

    def note(self, change: Change, since_mark: bool) -> None:
        kind, path = change.kind, change.path
        if since_mark and kind is not Kind.CLOSED and path not in self.new:
            if kind is Kind.GONE:
                self._gone.add(path)
            elif kind is Kind.WRITTEN or change.replaces or path in self._gone:
                self._changed.add(path)
            else:
                self.new.add(path)
        if kind is Kind.GONE and path not in self._files:
            return
        file = self._files[path] = self._files.pop(path, _Neighbour())
        if kind is Kind.WRITTEN and file.was_closed and not file.is_open:
            file.sampled_at = 0.0
        file.is_open = kind is Kind.WRITTEN
        file.was_closed |= kind not in (Kind.WRITTEN, Kind.CREATED)
        self._written.add(path)
        if len(self._files) > _MOST_FILES:
            del self._files[next(iter(self._files))]

    def settle(self, thorough: bool = False) -> list[bytes]:
        """After each batch of changes. Returns the files that have proved to be no logs."""
        rewritten = []
        now, written, self._written = self._clock(), self._written, set()
        for path in written & self._files.keys():
            file, location = self._files[path], self._folder.locate(path)
            if file.is_rewritten:
                continue
            if file.is_open and not thorough and now < file.sampled_at + _BETWEEN_SAMPLES:
                self._written.add(path)
                continue
            before, file.sample, file.sampled_at = file.sample, sample(location), now
            if before and before.size and before != file.sample:
                growth = before.growth(location)
                file.has_grown |= growth is Growth.APPENDED
                file.is_rewritten = growth is Growth.REWRITTEN
                if file.is_rewritten:
                    rewritten.append(path)
        return rewritten
