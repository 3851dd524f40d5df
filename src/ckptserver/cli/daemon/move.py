"""`ckptserver move`."""

import traceback
from contextlib import closing

from ...config.settings import Settings
from ...config.units import format_size
from ...daemon.logs import configure_logging
from ...model.errors import CheckpointError, Damaged, Invalid, local_failure
from ...model.names import plural, printable
from ...storage.spool.storage import Spool
from ...system.disk.buffers import BufferPool
from ...system.periodic import PeriodicTasks
from .config import check_own, load_settings, spool_of, subcommand


def move(arguments: list[str]) -> int:
    parser = subcommand(
        "move",
        ("spool", "remote"),
        "Move the jobs of a stopped spool into a bucket, and make the store there if\n"
        "need be. It can be repeated, and never deletes. Exits 7 if it meets damage.",
        "ckptserver move --spool /var/ckpt --remote s3://ckpt/site",
        "ckptserver move --spool /var/ckpt --remote file:///shared/ckpt",
    )
    settings = load_settings(parser.parse_args(arguments))
    root = spool_of(settings)
    if settings.remote is None:
        raise Invalid("no bucket is named; give --remote s3://BUCKET/PREFIX or file:///PATH")
    configure_logging("warning")
    try:
        with closing(Spool(root, BufferPool(1), create=False)) as spool:
            check_own(spool.layout.format)
            return _move(spool, settings.remote, settings)
    except OSError as error:
        raise local_failure("move the spool", root, error) from None


def _show_bug(doing: str, error: Exception) -> None:
    if not isinstance(error, CheckpointError):  # a lease that lapses only wastes work
        traceback.print_exception(error)


def _move(spool: Spool, url: str, settings: Settings) -> int:
    from ...storage.bucket import leases, opening
    from ...storage.move import Mover

    bucket = opening.open_bucket(url, spool, create=True)
    held = leases.Leases(bucket, settings.collect_after)
    mover = Mover(spool, bucket, held)
    jobs = checkpoints = size = damaged = 0
    with closing(PeriodicTasks(_show_bug)) as tasks:
        held.keep_renewing(tasks)
        mover.check()
        for moved in mover.copy_jobs():
            jobs, checkpoints, size = jobs + 1, checkpoints + moved.checkpoints, size + moved.bytes
            damaged += len(moved.damaged)
            for number, why in moved.damaged.items():
                line = f"{moved.job}, checkpoint {number}: {why}; only its mark was moved"
                print(printable(line), flush=True)
    held.renew()  # which deletes it, now that it holds nothing
    # In this order, so that a spool which has lost its jobs is never served without the bucket.
    opening.tie(spool, bucket)
    retired = mover.retire_jobs()
    print(
        f"moved {plural(checkpoints, 'checkpoint')} of {plural(jobs, 'job')}, "
        f"{format_size(size)}, into {url}"
    )
    if retired:
        print(printable(f"the old files are in {retired}, which you may delete"))
    return Damaged.exit_status if damaged else 0
