"""Restoring into a folder: fetch and check everything first, and only then move it into place."""

import os
import stat
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from ...model.blocks import BLOCK_SIZE, block_count, digest_of, zero_digest
from ...model.errors import Unavailable, local_failure
from ...model.tree import FILE, LINK, Entry
from ...system.disk import durable
from ...system.disk.blockfile import read_into
from ...system.disk.buffers import BufferPool
from ...system.disk.writequeue import WriteQueue
from ..net.retry import RetryPolicy
from ..results import Restored, read_result
from .install import OnStray, check_fits, install
from .receiver import BlockRun, Gone, Receiver, add_block
from .staging import Staging

_POOL_BLOCKS = 16


def restore_into(
    target: str, open_receiver: Callable[[], Receiver], on_stray: OnStray | None, fall_back: bool
) -> Restored:
    """`open_receiver` is called again when its checkpoint is gone, and then gives another."""
    transferred, tried = 0, set()
    while True:
        receiver = open_receiver()
        try:
            with receiver.call:
                _restore(target, receiver, on_stray)
                receiver.confirm()
        except Gone as gone:
            if not fall_back or receiver.part is not None or receiver.info.number in tried:
                raise gone.cause from None
            tried.add(receiver.info.number)
            transferred += receiver.transferred
        else:
            transferred += receiver.transferred
            extras = {"bytes_transferred": transferred, "finished": receiver.finished}
            return read_result(Restored, vars(receiver.info), **extras)


def _restore(target: str, receiver: Receiver, on_stray: OnStray | None) -> None:
    # Each part has a staging and a marker of its own, so that ranks can share a target.
    whose = receiver.info.job + ("" if receiver.part is None else f"\0{receiver.part}")
    key = digest_of(whose.encode()).hex()[:16].encode()
    try:
        with ExitStack() as stack:
            root = stack.enter_context(_target_folder(target))
            if on_stray is None:
                check_fits(root, receiver.entries, target)
            staging = stack.enter_context(closing(_stage(root, key, receiver.call.policy)))
            _Stager(root, staging, receiver).fill()
            install(root, key, staging, receiver.entries, on_stray)
    except OSError as error:
        raise local_failure("restore into", target, error) from None


@contextmanager
def _target_folder(target: str) -> Iterator[int]:
    """Makes it if need be, and takes away what it made if the restore fails."""
    made, path = [], os.path.abspath(target)
    while not os.path.lexists(path):
        made.append(path)
        path = os.path.dirname(path)
    try:
        durable.make_folders(target)
        with durable.opened(target, durable.FOLDER_FLAGS) as root:
            yield root
    except BaseException:
        with suppress(OSError):
            for path in made:
                os.rmdir(path)
        raise


def _stage(root: int, key: bytes, policy: RetryPolicy) -> Staging:
    while True:
        try:
            return Staging(root, key)
        except Unavailable as error:
            policy.back_off(error)


class _Stager:
    """Fills the staging: from the target's own files where they match, else from the server."""

    def __init__(self, root: int, staging: Staging, receiver: Receiver) -> None:
        self._root = root
        self._staging = staging
        self._receiver = receiver
        self._policy = receiver.call.policy
        self._pool = BufferPool(_POOL_BLOCKS)
        self._queue = WriteQueue(self._pool, staging.flush, lambda: None)
        self._wanted: deque[BlockRun] = deque()

    def fill(self) -> None:
        self._policy.meter.start_over(self._receiver.info.bytes)
        try:
            for entry in self._receiver.entries:
                if entry.kind == FILE:
                    self._plan(entry)
                elif entry.kind == LINK:
                    self._put(partial(self._staging.add_link, entry))
            self._receiver.fetch(self._wanted, self._pool, self._deliver)
        except BaseException:
            with suppress(Exception):
                self._queue.drain()
            raise
        self._queue.drain()
        self._staging.sync()

    def _plan(self, entry: Entry) -> None:
        wanted = self._wanted
        with ExitStack() as stack:
            fd, existing_size = self._existing(entry, stack)
            for index in range(block_count(entry.size)):
                size, digest = entry.block(index)
                there = index * BLOCK_SIZE + size <= existing_size
                if digest == zero_digest(size):
                    self._policy.advance(size)
                elif not (there and self._reuse(fd, entry, index)):
                    add_block(wanted, entry, index)
        if not wanted or wanted[-1].entry is not entry:
            self._put(partial(self._staging.finish, entry))

    def _existing(self, entry: Entry, stack: ExitStack) -> tuple[int, int]:
        """A descriptor and the size of the file that the target has there; else a size of 0."""
        with suppress(OSError):
            status = os.lstat(entry.path, dir_fd=self._root)
            if stat.S_ISREG(status.st_mode):
                flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                fd = stack.enter_context(durable.opened(entry.path, flags, dir_fd=self._root))
                return fd, status.st_size
        return -1, 0

    def _reuse(self, fd: int, entry: Entry, index: int) -> bool:
        size, digest = entry.block(index)
        block = self._pool.take_block(size)
        try:
            same = digest_of(read_into(fd, index * BLOCK_SIZE, block)) == digest
        except OSError:
            same = False
        if same:
            self._write(entry, index, block)
        else:
            self._pool.give(block)
            self._policy.check()
        return same

    def _deliver(self, entry: Entry, index: int, block: memoryview) -> None:
        self._write(entry, index, block)
        if not self._wanted or self._wanted[0].entry is not entry:
            self._put(partial(self._staging.finish, entry))

    def _write(self, entry: Entry, index: int, block: memoryview) -> None:
        self._put(partial(self._staging.write, entry, index * BLOCK_SIZE, block), block)
        self._policy.advance(len(block))

    def _put(self, work: Callable[[], None], block: memoryview | None = None) -> None:
        size = 0 if block is None else len(block)
        self._queue.put(work, size, size, block)
        self._queue.wait_for_room()
