"""Bringing the original server's spool over: ADDRESS/OWNER/NAME, with nothing but the bytes."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack
from ipaddress import IPv4Address
from typing import NamedTuple

from ...model.errors import CheckpointError, reason
from ...model.job import JobState
from ...service.coordinator import Service
from ...service.transfer.incoming import Incoming
from ...service.transfer.record import STORE, Ended
from ...system.disk.blockfile import read_into
from .images import IMPORT_MARK, order_of, store_request, transfer_of, write_image
from .marks import Marks
from .names import caller_at, file_of
from .packets import MAX_SIZE, Refusal

IMPORTED, PRESENT, SKIPPED, FAILED = "imported", "present", "skipped", "failed"

_LEVELS = ("a submit address's folder", "an owner's folder", "a regular file")


class Outcome(NamedTuple):
    path: str
    """Within the old spool."""
    result: str
    reason: str | None = None
    job: str | None = None
    bytes: int = 0


class Found(NamedTuple):
    """A file in the place of a checkpoint. It is open until the next one is asked for."""

    path: str
    fd: int


def open_quietly(name: str, flags: int, dir_fd: int | None = None) -> int:
    # The old server removes files by their access time, so even that is kept where it can be.
    try:
        return os.open(name, flags | os.O_NOATIME, dir_fd=dir_fd)
    except PermissionError:
        return os.open(name, flags, dir_fd=dir_fd)


def walk(folder: int, above: tuple[str, ...] = ()) -> Iterator[Found | Outcome]:
    """Follows no link, and reports whatever does not fit the layout."""
    for name in sorted(os.listdir(folder)):
        path, last = "/".join((*above, name)), len(above) == len(_LEVELS) - 1
        try:
            mode = os.lstat(name, dir_fd=folder).st_mode
            fits = stat.S_ISREG(mode) if last else stat.S_ISDIR(mode)
            if not fits or not (above or _is_address(name)):
                what = "a link, not" if stat.S_ISLNK(mode) else "not"
                yield Outcome(path, SKIPPED, f"it is {what} {_LEVELS[len(above)]}")
                continue
            with ExitStack() as stack:
                fd = open_quietly(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, folder)
                stack.callback(os.close, fd)
                yield from [Found(path, fd)] if last else walk(fd, (*above, name))
        except OSError as error:
            yield Outcome(path, FAILED, reason(error))


def _is_address(name: str) -> bool:
    try:
        IPv4Address(name)
    except ValueError:
        return False
    return True


async def import_file(service: Service, spool: str, found: Found) -> Outcome:
    try:
        return await _import(service, spool, found)
    except Refusal as error:
        return Outcome(found.path, SKIPPED, str(error))
    except (CheckpointError, Ended) as error:
        return Outcome(found.path, FAILED, str(error))
    except OSError as error:
        return Outcome(found.path, FAILED, reason(error))


async def _import(service: Service, spool: str, found: Found) -> Outcome:
    status = os.fstat(found.fd)
    address, owner, name = found.path.split("/")
    file = file_of(address, os.fsencode(owner), os.fsencode(name))
    size, order = status.st_size, max(status.st_mtime_ns, 0)
    if file.group is not None:
        return Outcome(found.path, SKIPPED, "it was never committed")
    if not 0 < size <= MAX_SIZE:
        why = "it is too large for the legacy protocol to restore" if size else "it is empty"
        return Outcome(found.path, SKIPPED, why)
    taken, version = Marks(spool, "condor-imported"), (file.job, size, order)
    state = service.jobs.state(caller := caller_at(address), file.job)
    if verdict := _reason_to_leave(state, order, size, version in taken):
        if verdict[0] == PRESENT and version not in taken:
            taken.add(version)
        return Outcome(found.path, *verdict, job=str(file.job))

    transfer = transfer_of(STORE, file, caller)

    async def fill(block: memoryview) -> int:
        return len(read_into(found.fd, transfer.settled, block))

    async def receive(incoming: Incoming) -> None:
        await write_image(size, fill, incoming)
        after = os.fstat(found.fd)
        if (after.st_size, after.st_mtime_ns) != (size, status.st_mtime_ns):
            raise CheckpointError("it changed while it was read; stop the old server, and repeat")

    await service.store(transfer, store_request(file, size, order, imported=True), receive)
    taken.add(version)
    service.jobs.record_import(transfer)
    return Outcome(found.path, IMPORTED, job=str(file.job), bytes=size)


def _reason_to_leave(
    state: JobState, order: int, size: int, taken_before: bool
) -> tuple[str, str | None] | None:
    if state.good:
        newest = state.summaries[state.good[-1]]
        if (order_of(newest), newest.bytes) == (order, size):
            return PRESENT, None
        if IMPORT_MARK not in newest.meta and (taken_before or order_of(newest) > order):
            return SKIPPED, "the spool has a newer checkpoint"
    elif not state.checkpoints and (
        taken_before or (state.highest and state.record.changed * 1e9 > order)
    ):
        return SKIPPED, "it has been deleted from the spool since"
    return None
