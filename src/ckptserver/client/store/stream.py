"""Storing data as a program writes it, with no copy in between.

A stream cannot be read twice. So each block is kept until the server has written it, and every
digest until the end: with those, a new connection can go on where the old one broke.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

from ...model.blocks import BLOCK_SIZE, Buffer, block_count, block_size, digest_at, digest_of
from ...model.errors import CheckpointError, Invalid
from ...model.tree import Entry
from ...system.disk.buffers import BufferPool
from ..net.call import RetryingCall
from ..net.connection import Connection
from .sender import Sender
from .upload import Upload, UploadFile

_WINDOW_BLOCKS = 32


class _Written:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.size = 0
        self.digests = bytearray()


class StreamedUpload(Upload):
    def _begin(self) -> None:
        self._sender = Sender(self._request, self._pack)
        self._call = RetryingCall(self._ops.servers, self._policy, self._request, self._catch_up)
        self._written: list[_Written] = []
        self._size = 0
        # Blocks that the server may not have yet, by where they start in the checkpoint.
        self._unsafe: deque[tuple[int, Buffer]] = deque()
        self._caught_up = False
        self._pool = BufferPool(_WINDOW_BLOCKS + 2, for_disk=False)
        self._saves.wait(self._policy.check)
        self._policy.meter.start_over(self._request.size)
        self._call.keep_alive()

    def _open(self, entries: list[Entry]) -> UploadFile:
        if self._open_files:
            raise Invalid("close the upload's open file before opening another")
        for entry in entries:
            self._add_entry(entry)
        return _StreamedFile(self, entries[-1])

    def _commit(self) -> CheckpointError | None:
        self._saves.wait(self._policy.check)
        with self._call:
            stored = self._call.run(lambda _: self._sender.commit())
        self._unsafe.clear()
        self._note_stored(stored)
        self._ops.pass_on(self._sender.answer or {})
        return self._saves.unheard("a later one is stored")

    def _abandon(self, error: BaseException) -> None:
        self._call.end(error)
        self._unsafe.clear()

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


class _StreamedFile(UploadFile):
    _upload: StreamedUpload

    def __init__(self, upload: StreamedUpload, entry: Entry) -> None:
        super().__init__(upload, entry)
        self._buffer = upload._pool.take()

    def _write(self, rest: memoryview) -> None:
        while rest:
            filled = self._position % BLOCK_SIZE
            taken = min(len(rest), BLOCK_SIZE - filled)
            self._buffer[filled : filled + taken] = rest[:taken]
            self._size = self._position = self._position + taken
            rest = rest[taken:]
            if filled + taken == BLOCK_SIZE:
                self._upload._add_block(self._buffer)
                self._buffer = self._upload._pool.take()

    def _end(self) -> None:
        super()._end()
        if filled := self._position % BLOCK_SIZE:
            self._upload._add_block(bytes(self._buffer[:filled]))
        self._upload._pool.give(self._buffer)
