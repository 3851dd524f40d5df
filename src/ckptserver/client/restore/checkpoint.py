"""Reading a checkpoint's files straight from the server."""

import io
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Self

from ...model import paths
from ...model.blocks import BLOCK_SIZE, ZEROS, block_count, zero_digest
from ...model.errors import CheckpointError, Invalid
from ...model.names import some_names
from ...model.tree import FILE, Entry
from ...system.disk.buffers import BufferPool
from ..config import StrPath
from ..seeking import sought
from .receiver import BlockRun, Gone, Receiver, add_block

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_MOST_READ_AHEAD = 16


class Checkpoint:
    """One checkpoint with all its parts, held against pruning inside its `with` block."""

    job: str
    number: int
    label: str | None
    meta: dict[str, str]
    finished: bool
    parts: int | None
    """How many it was stored in."""
    names: list[str]
    """The paths of its regular files, or of those in the part that was asked for."""

    def __init__(self, open_receiver: Callable[[], Receiver]) -> None:
        self._open_receiver = open_receiver
        self._receiver: Receiver | None = None
        self._failure: CheckpointError | None = None
        self._pool = BufferPool(_MOST_READ_AHEAD)
        self._cache: dict[tuple[int | None, bytes, int], memoryview] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._receiver = receiver = self._open_receiver()
        info = receiver.info
        self.job, self.number, self.label, self.meta = info.job, info.number, info.label, info.meta
        self.finished, self.parts = receiver.finished, info.parts
        self._files: dict[int | None, dict[bytes, Entry]] = {None: _files(receiver.entries)}
        self.names = [os.fsdecode(path) for path in self._files[None]]
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        receiver, self._receiver = self._held(), None
        self._cache.clear()
        if error is None:
            with receiver.call:
                receiver.confirm()
            return
        receiver.call.end(error)
        # torch.load and its kind wrap our error in one of their own, which hides its type.
        if self._failure and isinstance(error, Exception) and error is not self._failure:
            raise self._failure

    def _held(self) -> Receiver:
        if self._receiver is None:
            raise Invalid("use a checkpoint inside its `with` block")
        return self._receiver

    @contextmanager
    def _receiving(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self._failure = error.cause if isinstance(error, Gone) else error
            raise self._failure from None

    def open(self, name: StrPath, *, part: int | None = None) -> io.BufferedReader:
        """A seekable binary file, of any `part`. Every byte is checked before it is returned."""
        return io.BufferedReader(_RemoteFile(self, part, self._entry(name, part)), 64 << 10)

    def _entry(self, name: StrPath, part: int | None) -> Entry:
        receiver = self._held()
        if part is not None and part not in self._files:
            with self._lock, self._receiving():
                self._files[part] = _files(receiver.entries_of(part))
        entry = self._files[part].get(os.path.normpath(os.fsencode(name)))
        if entry is None:
            which = "" if part is None else f"part {part} of "
            # Not NotFound, which a job would take as leave to start from zero.
            raise CheckpointError(
                f"{which}checkpoint {self.number} of {self.job} has no file {os.fspath(name)}; "
                f"it has {some_names([*map(os.fsdecode, self._files[part])])}",
                "no-such-file",
            )
        return entry

    def _copy(
        self, part: int | None, entry: Entry, position: int, target: memoryview, ahead: int
    ) -> int:
        """Fill `target` from one block, fetching it and up to `ahead` in all if need be."""
        index, skip = divmod(position, BLOCK_SIZE)
        with self._lock:
            if (part, entry.path, index) not in self._cache:
                self._fetch(part, entry, range(index, min(index + ahead, block_count(entry.size))))
            content = self._cache[part, entry.path, index][skip : skip + len(target)]
            target[: len(content)] = content
        return len(content)

    def _fetch(self, part: int | None, entry: Entry, indexes: range) -> None:
        receiver, wanted = self._held(), deque[BlockRun]()
        while self._cache and len(self._cache) + len(indexes) > _MOST_READ_AHEAD:
            self._pool.give(self._cache.pop(next(iter(self._cache))))
        for index in indexes:
            size, digest = entry.block(index)
            if digest == zero_digest(size):
                self._cache[part, entry.path, index] = ZEROS[:size]
            elif (part, entry.path, index) not in self._cache:
                add_block(wanted, entry, index)
        with self._receiving():
            receiver.fetch(wanted, self._pool, partial(self._keep, part), part)

    def _keep(self, part: int | None, entry: Entry, index: int, block: memoryview) -> None:
        self._cache[part, entry.path, index] = block
        self._held().call.policy.advance(len(block))


def _files(entries: list[Entry]) -> dict[bytes, Entry]:
    return {entry.path: entry for entry in entries if entry.kind == FILE}


class _RemoteFile(io.RawIOBase):
    def __init__(self, checkpoint: Checkpoint, part: int | None, entry: Entry) -> None:
        self.name = paths.shown(entry.path)
        self._copy = partial(checkpoint._copy, part, entry)
        self._entry = entry
        self._position = 0
        self._read_in_a_row = 0
        self._torn = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = sought(offset, whence, self._position, self._entry.size)
        if abs(position - self._position) > BLOCK_SIZE:
            self._read_in_a_row = 0
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        target = memoryview(buffer).cast("B")
        if self._torn:
            raise Invalid(f"a read of {self.name} failed midway and lost its place; open it again")
        if self._position >= self._entry.size or not target:
            return 0
        # The longer the reading has gone straight on, the further it is likely to go.
        ahead = min(block_count(max(len(target), self._read_in_a_row)), _MOST_READ_AHEAD)
        self._torn = True  # the buffered reader above drops what it had when this raises
        copied = self._copy(self._position, target, ahead)
        self._torn = False
        self._position += copied
        self._read_in_a_row += copied
        return copied

    def readall(self) -> bytes:
        whole = bytearray(max(self._entry.size - self._position, 0))
        rest = memoryview(whole)
        while rest:
            rest = rest[self.readinto(rest) :]
        return bytes(whole)
