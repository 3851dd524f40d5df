"""Putting a service together on the storage that the settings name."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from ..config.settings import Settings
from ..model.errors import CheckpointError, local_failure
from ..service.context import Context
from ..service.coordinator import Service
from ..storage.interface import Storage
from ..storage.local.transferlog import TransferLog
from ..storage.spool.storage import Spool
from ..system.disk.buffers import BufferPool

_POOL_BLOCKS = 96


@contextmanager
def needing_s3() -> Iterator[None]:
    """For the imports of what only `--remote` needs."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "obstore":
            raise
        raise CheckpointError("--remote needs the S3 client; install ckptserver[s3]") from None


def _open_storage(stack: ExitStack, settings: Settings, spool: Spool, create: bool) -> Storage:
    if settings.remote is not None:
        with needing_s3():
            from . import fleet
        return fleet.open_storage(stack, settings, spool, create)
    if os.path.lexists(spool.layout.remote):
        raise CheckpointError(
            f"the spool {spool.layout.root} is only a cache; "
            f"give --remote, with the bucket that {spool.layout.remote} names"
        )
    return spool


def open_service(
    stack: ExitStack, settings: Settings, create: bool, collecting: bool = False
) -> tuple[Spool, Service]:
    """Only with `collecting` is anything in a bucket deleted in the background."""
    pool = BufferPool(_POOL_BLOCKS)
    try:
        spool = stack.enter_context(closing(Spool(settings.spool, pool, create)))
        storage = _open_storage(stack, settings, spool, create)
    except OSError as error:
        raise local_failure("open the spool", settings.spool, error) from None
    transfer_log = TransferLog(spool.layout.transfer_log, spool.ballast)
    context = Context(settings, storage, pool, transfer_log.append, transfer_log.recent)
    if storage is not spool:
        from . import fleet

        fleet.keep(stack, context, collecting)
    return spool, Service(context)
