"""Restoring into a folder: fetch and check everything first, and only then move it into place."""

import os
import stat
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property, partial

from ...model import paths
from ...model.blocks import BLOCK_SIZE, block_count, digest_of, zero_digest
from ...model.errors import CheckpointError, Unavailable, local_failure
from ...model.tree import FILE, FOLDER, LINK, Entry
from ...system.disk import durable, filesystem, mounts
from ...system.disk.blockfile import blocks_of, read_into
from ...system.disk.buffers import BufferPool
from ...system.disk.writequeue import WriteQueue
from ...system.writers import has_no_writer
from ..net.retry import RetryPolicy
from ..results import Restored, read_result
from .install import Installer, OnReplace, OnStray, check_fits, occupants
from .receiver import BlockRun, Gone, Receiver, add_block
from .selection import Selection
from .staging import READ_FLAGS, Staging
from .target import EntryError, Target, has_metadata

_POOL_BLOCKS = 16
# Writing such a file takes less time than handing it to another thread.
_SMALL_BYTES = 128 << 10


def restore_into(
    target: str,
    open_receiver: Callable[[], Receiver],
    warn: Callable[[str], object],
    on_stray: OnStray | None,
    fall_back: bool,
    on_replace: OnReplace | None = None,
) -> Restored:
    """`open_receiver` is called again when its checkpoint is gone, and then gives another."""
    transferred, tried = 0, set()
    while True:
        receiver = open_receiver()
        try:
            with receiver.call:
                _restore(target, receiver, warn, on_stray, on_replace)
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


def _restore(
    name: str,
    receiver: Receiver,
    warn: Callable[[str], object],
    on_stray: OnStray | None,
    on_replace: OnReplace | None,
) -> None:
    # Each part has a staging and a marker of its own, so that ranks can share a target.
    whose = receiver.info.job + ("" if receiver.part is None else f"\0{receiver.part}")
    key = digest_of(whose.encode()).hex()[:16].encode()
    try:
        with ExitStack() as stack:
            target = Target(name, stack.enter_context(_target_folder(name)), warn)
            entries = _without_lost_and_found(target, receiver.entries)
            if receiver.selection is not None:
                entries = _sparing_folders_above(target, entries, receiver.selection)
            if on_stray is None and on_replace is None:
                check_fits(target, entries)
            staging = stack.enter_context(closing(_stage(target, key, receiver.call.policy)))
            same = _Stager(target.fd, staging, receiver).fill(entries)
            Installer(target, staging, same, receiver.selection).install(
                key, entries, on_stray, on_replace
            )
    except EntryError as error:
        raise local_failure("restore", target.locate(error.filename), error) from None
    except OSError as error:
        raise local_failure("restore into", name, error) from None


def _without_lost_and_found(target: Target, entries: list[Entry]) -> list[Entry]:
    """Root may have stored one volume's, and this may be the top of another."""
    parents = {paths.parent(entry.path) for entry in entries}
    return [
        entry
        for entry in entries
        if entry.kind != FOLDER
        or entry.path in parents
        or not filesystem.is_its_own(target.locate(entry.path))
    ]


def _sparing_folders_above(
    target: Target, entries: list[Entry], selection: Selection
) -> list[Entry]:
    """Nobody has asked for those, so one that the target has keeps its own mode and mtime."""

    def spared(entry: Entry) -> Entry:
        try:
            status = os.lstat(entry.path, dir_fd=target.fd)
        except FileNotFoundError:
            return entry
        if not stat.S_ISDIR(status.st_mode):
            raise CheckpointError(
                f"{os.fsdecode(target.locate(entry.path))} is a file or a link, and the checkpoint "
                "has a folder of that name; move it away, or restore into another folder",
                "local-io",
            )
        return entry._replace(mode=stat.S_IMODE(status.st_mode), mtime_ns=status.st_mtime_ns)

    return [spared(each) if each.path in selection.folders_above else each for each in entries]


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


def _stage(target: Target, key: bytes, policy: RetryPolicy) -> Staging:
    while True:
        try:
            return Staging(target, key)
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

    def fill(self, entries: list[Entry]) -> dict[bytes, os.stat_result]:
        """Returns what has the right content already. With the right metadata it is not staged."""
        self._policy.meter.start_over(self._receiver.info.bytes)
        try:
            same, old_sizes = {}, {}
            for entry, status in occupants(self._root, entries):
                if self._matches(entry, status):
                    same[entry.path] = status
                if stat.S_ISREG(status.st_mode):
                    old_sizes[entry.path] = status.st_size
            for entry in entries:
                if entry.path in same and self._may_stay(entry, same[entry.path]):
                    if entry.kind == FILE:
                        self._put(partial(self._staging.sync_in_place, entry))
                        self._policy.advance(entry.size)
                elif entry.kind == FILE:
                    self._plan(entry, old_sizes.get(entry.path, 0))
                elif entry.kind == LINK:
                    self._put(partial(self._staging.add_link, entry))
                else:
                    self._staging.add_folder(entry)
            self._receiver.fetch(self._wanted, self._pool, self._deliver)
        except BaseException:
            with suppress(Exception):
                self._queue.drain()
            raise
        self._queue.drain()
        self._staging.sync()
        return same

    def _may_stay(self, entry: Entry, status: os.stat_result) -> bool:
        """The program must be allowed to write to it, and nobody else be able to.

        A replaced run may still have it open, and only a new inode cuts that off.
        """
        own = has_metadata(status, entry) and status.st_nlink == 1 and status.st_uid == os.geteuid()
        if own and entry.kind == FILE:
            with durable.opened(entry.path, READ_FLAGS, dir_fd=self._root) as fd:
                return not self._is_shared and has_no_writer(fd)
        return own

    @cached_property
    def _is_shared(self) -> bool:
        """Whether a writer could be on another host."""
        return mounts.may_be_shared(os.readlink(b"/proc/self/fd/%d" % self._root))

    def _matches(self, entry: Entry, status: os.stat_result) -> bool:
        with suppress(OSError):
            if entry.kind == LINK:
                return os.readlink(entry.path, dir_fd=self._root) == entry.target
            if entry.kind == FILE and stat.S_ISREG(status.st_mode) and status.st_size == entry.size:
                with durable.opened(entry.path, READ_FLAGS, dir_fd=self._root) as fd:
                    return self._has_blocks(fd, entry)
        return False

    def _has_blocks(self, fd: int, entry: Entry) -> bool:
        buffer = self._pool.take()
        try:
            for index, (offset, size, hole) in enumerate(blocks_of(fd, entry.size)):
                found = (
                    zero_digest(size) if hole else digest_of(read_into(fd, offset, buffer[:size]))
                )
                if found != entry.block(index)[1]:
                    return False
                self._policy.check()
        finally:
            self._pool.give(buffer)
        return True

    def _plan(self, entry: Entry, old_size: int) -> None:
        """`old_size` is that of the file which the target has there, if it has one."""
        old = None
        if old_size:
            with suppress(OSError):
                old = os.open(entry.path, READ_FLAGS, dir_fd=self._root)
        try:
            for index in range(block_count(entry.size)):
                size, digest = entry.block(index)
                there = index * BLOCK_SIZE + size <= old_size
                if digest == zero_digest(size):
                    self._policy.advance(size)
                elif old is None or not (there and self._reuse(old, entry, index)):
                    add_block(self._wanted, entry, index)
        finally:
            durable.let_go(old)
        self._finish_if_whole(entry, -1)

    def _finish_if_whole(self, entry: Entry, place: int) -> None:
        """`place` is the end of `_wanted` at which the rest of its blocks would be."""
        if not self._wanted or self._wanted[place].entry is not entry:
            self._put(partial(self._staging.finish, entry))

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
        if entry.size <= _SMALL_BYTES:
            self._staging.add_small(entry, block)
            self._queue.check()
            self._policy.advance(entry.size)
        else:
            self._write(entry, index, block)
            self._finish_if_whole(entry, 0)

    def _write(self, entry: Entry, index: int, block: memoryview) -> None:
        self._put(partial(self._staging.write, entry, index * BLOCK_SIZE, block), block)
        self._policy.advance(len(block))

    def _put(self, work: Callable[[], None], block: memoryview | None = None) -> None:
        size = 0 if block is None else len(block)
        self._queue.put(work, size, size, block)
        self._queue.wait_for_room()
