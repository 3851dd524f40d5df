"""`ckpt ls` and `ckpt verify`."""

import shlex
from collections.abc import Iterable, Mapping, Sequence

from ...client.results import CheckpointInfo, JobInfo
from ...config.units import format_size
from ...model.errors import Damaged, NotFound
from ...model.fields import Fields
from ...model.limits import FREE_OVERHEAD
from ...model.names import plural
from . import options
from .display import local_time, show, table

_SIZES = {
    "pending_bytes": ">PENDING",
    "under_way_bytes": ">UNDER WAY",
    "reserved_bytes": ">RESERVED",
    "broken_bytes": ">BROKEN",
    "overhead_bytes": ">OVERHEAD",
}
# What the runner notes for itself.
_PRIVATE_META = "ckpt-run."
_LONGEST_VALUE = 40
_MOST_PAIRS = 8


def _meta_text(meta: Mapping[str, str]) -> str:
    """Quoted as it would be typed, so that no value can pass for a further pair."""

    def shown(text: str) -> str:
        return shlex.quote(text[:_LONGEST_VALUE]) + "..." * (len(text) > _LONGEST_VALUE)

    own = [pair for pair in meta.items() if not pair[0].startswith(_PRIVATE_META)]
    pairs = [f"{shown(key)}={shown(value)}" for key, value in own[:_MOST_PAIRS]]
    return " ".join(pairs) + f" (+{len(own) - len(pairs):,})" * (len(own) > len(pairs))


def table_with_extras(
    columns: Sequence[str], rows: Iterable[Sequence[object]], facts: Sequence[Fields]
) -> list[str]:
    """Each row's `facts` add those further columns that are worth a look."""
    shown = [
        name
        for name in _SIZES
        if sum(each.get(name) or 0 for each in facts) > FREE_OVERHEAD * (name == "overhead_bytes")
    ]
    more = {_SIZES[name]: [format_size(each[name]) for each in facts] for name in shown}
    more[">KEEP"] = [str(each.get("keep") or "") for each in facts]
    more["PINS"] = [",".join(each.get("pins", ())) for each in facts]
    more["META"] = [_meta_text(each.get("meta", {})) for each in facts]
    more = {title: cells for title, cells in more.items() if any(cells)}
    return table(
        [*columns, *more],
        (
            (*row, *(cell or None for cell in cells))
            for row, *cells in zip(rows, *more.values(), strict=True)
        ),
    )


def pending_lines(steps: Iterable[Fields]) -> list[str]:
    return [
        f"pending   {step['detail']} "
        f"({format_size(step['bytes'])}, since {local_time(step['since'])})"
        for step in steps
    ]


def job_table(jobs: list[JobInfo]) -> list[str]:
    columns = ("JOB", "STATE", ">RUN", ">NEWEST", ">KEPT", ">SIZE", "CHANGED")
    return table_with_extras(columns, map(_job_row, jobs), [vars(job) for job in jobs])


def _job_row(job: JobInfo) -> tuple[object, ...]:
    size, changed = format_size(job.bytes), local_time(job.time)
    return job.job, job.state, job.run, job.newest, job.checkpoints, size, changed


def _checkpoint_row(each: CheckpointInfo) -> tuple[object, ...]:
    stored, host = local_time(each.time), each.platform.get("host")
    size = format_size(each.bytes)
    return each.number, each.state, stored, each.run, host, each.files, size, each.label


def ls(arguments: list[str]) -> None:
    parser = options.command(
        "ls",
        "List your jobs, or one job's checkpoints, oldest first, with their pins and metadata.\n"
        "Long metadata is cut short, except with --json.",
        "ckpt ls",
        "ckpt ls sim --json",
    )
    parser.add_argument("job", metavar="JOB", nargs="?")
    flags = parser.parse_args(arguments)
    with options.connect(flags) as client:
        if flags.job is None:
            jobs = client.jobs()
            pending = pending_lines(step for job in jobs for step in job.pending or ())
            return show(flags, jobs, job_table(jobs) + pending, is_data=True)
        found = client.list(flags.job)
        # In JSON this is a list of checkpoints, and a step that waits is none.
        status = {} if flags.json else client.status(pending=True, job=flags.job)
    columns = (">NUMBER", "STATE", "STORED", ">RUN", "HOST", ">FILES", ">SIZE", "LABEL")
    lines = table_with_extras(columns, map(_checkpoint_row, found), [vars(each) for each in found])
    return show(flags, found, lines + pending_lines(status.get("pending", ())), is_data=True)


def verify(arguments: list[str]) -> None:
    parser = options.command(
        "verify",
        "Have the server read a job's checkpoints and compare them with their digests.\n"
        "It marks the damaged ones, which restores then skip. Exits 7 if any is damaged.",
        "ckpt verify sim",
    )
    parser.add_argument("job", metavar="JOB")
    options.add_number(parser, "only this checkpoint")
    flags = parser.parse_args(arguments)
    with options.connect(flags) as client:
        found = client.verify(flags.job, number=flags.number)
    show(flags, found, map(_verdict, found))
    if not found:
        raise NotFound(f"{flags.job} has no checkpoint to verify")
    if damaged := sum(each.damage is not None for each in found):
        raise Damaged(
            f"{flags.job} has {plural(damaged, 'damaged checkpoint')}, which restores skip; "
            "tell the server's admin, since its disk may be failing"
        )


def _verdict(each: CheckpointInfo) -> str:
    sound = f"sound ({plural(each.files, 'file')}, {format_size(each.bytes)})"
    return f"checkpoint {each.number}: " + (f"damaged: {each.damage}" if each.damage else sound)
