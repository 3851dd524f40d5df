"""Storing data that a program writes, with no file in between.

A stream cannot be read twice. So each block is kept until the server has written it, and every
digest until the end: with those, a new connection can go on where the old one broke.
"""

import io
import os
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Self

from ...model import paths
from ...model.blocks import BLOCK_SIZE, Buffer, block_count, block_size, digest_at, digest_of
from ...model.errors import CheckpointError, Invalid, failure
from ...model.fields import Fields, check_number
from ...model.tree import FILE, FOLDER, Entry, TreeRules
from ...protocol.requests import Store
from ...system.disk.buffers import BufferPool
from ..config import StrPath
from ..net.call import RetryingCall
from ..net.connection import Connection
from ..net.retry import RetryPolicy
from ..net.servers import Servers
from ..results import Stored
from .sender import Sender
from .sources import Warn

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_WINDOW_BLOCKS = 32


class _Written:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.size = 0
        self.digests = bytearray()


class Upload:
    """A checkpoint that is written file by file. It commits when its `with` block ends cleanly.

    Afterwards `result` says what was stored.
    """

    def __init__(
        self,
        servers: Servers,
        request: Store,
        policy: RetryPolicy,
        pack: bool,
        warn: Warn,
        on_answer: Callable[[Fields], None],
    ) -> None:
        policy.meter.start_over(request.size)
        self.result: Stored | None = None
        self._warn = warn
        self._on_answer = on_answer
        self._is_part = request.part is not None
        self._sender = Sender(request, pack)
        self._call = RetryingCall(servers, policy, request, self._catch_up)
        self._pool = BufferPool(_WINDOW_BLOCKS + 2, for_disk=False)
        self._rules = TreeRules()
        self._written: list[_Written] = []
        self._size = 0
        # Blocks that the server may not have yet, by where they start in the checkpoint.
        self._unsafe: deque[tuple[int, Buffer]] = deque()
        self._caught_up = False
        self._file: _UploadFile | None = None
        self._failure: BaseException | None = Invalid("use an upload inside its `with` block")
        self._cause: CheckpointError | None = None
        self._entered = False

    def __enter__(self) -> Self:
        if self._entered:
            raise Invalid("an upload can be used only once")
        self._entered, self._failure = True, None
        self._guarded(self._call.keep_alive)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self._check()
                if self._file is not None:
                    # A wrapper around it, such as a text or gzip file, may still hold its end.
                    raise Invalid(f"nothing was stored: close {self._file.name} before the upload")
                with self._call:
                    self.result = self._call.run(lambda _: self._sender.commit())
                self._on_answer(self._sender.answer or {})
                if not self._size and not self._is_part:  # one rank may well have nothing
                    which = f"checkpoint {self.result.number} of {self.result.job}"
                    self._warn(f"no data was written, so {which} is empty")
        finally:
            self._failure = Invalid("this upload has ended")
            self._call.end(error or self._failure)
            self._unsafe.clear()
        # torch.save and its kind wrap our error in one of their own, which hides its type.
        if self._cause and isinstance(error, Exception) and error is not self._cause:
            raise self._cause

    def open(self, name: StrPath, *, size: int | None = None) -> io.BufferedIOBase:
        """A new file to write bytes to; one is open at a time. `size`, if given, is checked."""
        self._check()
        if self._file is not None:
            raise Invalid("close the upload's open file before opening another")
        path, now = paths.check_path(os.fsencode(name)), time.time_ns()
        check_number("size", size)
        for folder in reversed([*paths.lineage(paths.parent(path))]):
            if folder not in self._rules:
                self._add_entry(Entry(FOLDER, folder, 0o755, now))
        self._add_entry(Entry(FILE, path, 0o644, now, size or 0, open_ended=size is None))
        self._file = _UploadFile(self, path, size)
        return self._file

    def _check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _guarded(self, step: Callable[[], object]) -> None:
        """After one failure nothing may commit, even if the caller swallows the exception."""
        self._check()
        try:
            step()
        except BaseException as error:
            self._fail(error)
            raise

    def _fail(self, error: BaseException) -> None:
        if self._failure is None:
            self._cause = error if isinstance(error, CheckpointError) else None
            broke = CheckpointError(f"nothing was stored, since writing a file failed: {error!r}")
            self._failure = self._cause or broke
            self._call.end(error)

    def _send(self, step: Callable[[], None]) -> None:
        """`step` sends what was just noted, unless a new connection's catching up has sent it."""

        def action(connection: Connection) -> None:
            if not self._caught_up:
                step()
            self._caught_up = True
            self._forget_safe(connection)
            while self._unsafe and self._size - self._unsafe[0][0] > _WINDOW_BLOCKS * BLOCK_SIZE:
                connection.await_notices()
                self._forget_safe(connection)

        self._caught_up = False
        self._guarded(partial(self._call.run, action))

    def _add_entry(self, entry: Entry) -> None:
        self._rules.add(entry)
        self._written.append(_Written(entry))
        self._send(partial(self._sender.entry, entry))

    def _add_block(self, block: Buffer) -> None:
        file, digest = self._written[-1], digest_of(block)
        file.size += len(block)
        file.digests += digest
        self._unsafe.append((self._size, block))
        self._size += len(block)
        self._send(partial(self._sender.block, len(block), digest, block))

    def _forget_safe(self, connection: Connection) -> None:
        while self._unsafe and self._unsafe[0][0] < connection.written:
            if isinstance(block := self._unsafe.popleft()[1], memoryview):
                self._pool.give(block)

    def _catch_up(self, connection: Connection) -> None:
        sender, contents = self._sender, dict(self._unsafe)
        sender.begin(connection)
        for file in () if sender.committed else self._written:
            sender.entry(file.entry)
            for index in range(block_count(file.size)):
                size, digest = block_size(file.size, index), digest_at(file.digests, index)
                sender.block(size, digest, contents.get(sender.size))
        self._caught_up = True


class _UploadFile(io.BufferedIOBase):
    def __init__(self, upload: Upload, path: bytes, size: int | None) -> None:
        self.name = paths.shown(path)
        self._upload = upload
        self._announced = size
        self._position = 0
        self._buffer = upload._pool.take()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: "ReadableBuffer", /) -> int:
        if self.closed:
            raise ValueError("write to a closed file")
        view = memoryview(data)
        view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        self._upload._guarded(partial(self._write, view))
        return len(view)

    def _write(self, rest: memoryview) -> None:
        if self._announced is not None and self._position + len(rest) > self._announced:
            raise self._wrong_size("more")
        while rest:
            filled = self._position % BLOCK_SIZE
            taken = min(len(rest), BLOCK_SIZE - filled)
            self._buffer[filled : filled + taken] = rest[:taken]
            self._position += taken
            rest = rest[taken:]
            if filled + taken == BLOCK_SIZE:
                self._upload._add_block(self._buffer)
                self._buffer = self._upload._pool.take()

    def _wrong_size(self, came: object) -> CheckpointError:
        return failure(
            "bad-size",
            f"{self.name} was announced as {self._announced} bytes, but {came} came, "
            "so nothing was stored",
        )

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        self._upload._file = None
        if self._upload._failure is None:
            self._upload._guarded(self._end)

    def _end(self) -> None:
        if self._announced not in (None, self._position):
            raise self._wrong_size(self._position)
        if filled := self._position % BLOCK_SIZE:
            self._upload._add_block(bytes(self._buffer[:filled]))
        self._upload._pool.give(self._buffer)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._upload._fail(error)
        self.close()

    def __del__(self) -> None:
        """Unlike other files, this one is not closed by the collector: that would send data."""
