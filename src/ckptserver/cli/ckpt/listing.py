"""`ckpt ls` and `ckpt verify`."""

import shlex
import time
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...client.results import CheckpointInfo, JobInfo
from ...config.units import format_size, format_time, parse_age
from ...model.errors import Damaged, NotFound
from ...model.fields import Fields
from ...model.limits import FREE_OVERHEAD
from ...model.names import plural
from ...protocol.requests import ACTIVITIES
from ..common import Parser, argument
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
_FILTERS = ("owner", "match", "activity", "older_than", "newer_than")


def meta_text(meta: Mapping[str, str]) -> str:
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
    more["META"] = [meta_text(each.get("meta", {})) for each in facts]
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
    columns = ("JOB", "STATE", "ACTIVITY", ">RUN", ">NEWEST", ">AGE", ">KEPT", ">SIZE", "CHANGED")
    now = time.time()
    rows = (_job_row(job, now) for job in jobs)
    return table_with_extras(columns, rows, [vars(job) for job in jobs])


def _job_row(job: JobInfo, now: float) -> tuple[object, ...]:
    age = None if job.saved is None else format_age(now - job.saved)
    kept = job.checkpoints, format_size(job.bytes), local_time(job.time)
    return job.job, job.state, activity_text(job, now), job.run, job.newest, age, *kept


def format_age(seconds: float) -> str:
    return format_time(max(seconds // 60 * 60 if seconds >= 120 else round(seconds), 0))


def activity_text(job: JobInfo, now: float) -> str | None:
    """A run that dies says nothing, so "running" never stands without its evidence."""
    if job.heard is None or job.activity == "no-run":
        return job.activity
    wording = {"running": "running, heard {} ago", "silent": "silent for {}"}
    age = format_age(now - job.heard)
    return (
        wording[job.activity].format(age)
        if job.activity in wording
        else f"{job.activity} {age} ago"
    )


def _checkpoint_row(each: CheckpointInfo) -> tuple[object, ...]:
    stored, host = local_time(each.time), each.platform.get("host")
    size = format_size(each.bytes)
    return each.number, each.state, stored, each.run, host, each.files, size, each.label


def add_filters(parser: Parser) -> None:
    add = parser.add_argument_group("which jobs").add_argument
    add("--owner", metavar="NAME", help="this owner's")
    add("--match", metavar="GLOB", help="those whose NAME matches, or with a slash OWNER/NAME")
    add(
        "--activity",
        metavar="WORD",
        action="extend",
        type=lambda text: text.lower().replace(",", " ").split() or [text],
        default=[],
        help=f"{', '.join(ACTIVITIES)}; several with commas",
    )
    age = argument(parse_age)
    add("--older-than", metavar="TIME", type=age, help="those whose last checkpoint is this old")
    add("--newer-than", metavar="TIME", type=age, help="those with a checkpoint within this time")


def filters(parser: Parser, flags: Namespace) -> dict[str, Any]:
    given = {
        name: value
        for name, value in options.pick(flags, *_FILTERS).items()
        if value not in (None, [])
    }
    if given and flags.job is not None:
        parser.error(f"--{next(iter(given)).replace('_', '-')} chooses among jobs, so give no JOB")
    return given


def ls(arguments: list[str]) -> None:
    parser = options.command(
        "ls",
        "List your jobs and what each is doing, or one job's checkpoints, oldest first, with\n"
        "their pins and metadata. Long metadata is cut short, except with --json.",
        "ckpt ls",
        "ckpt ls --activity failed,silent --match 'sweep-*'",
        "ckpt ls --owner alice --older-than 2h",
        "ckpt ls sim --json",
    )
    parser.add_argument("job", metavar="JOB", nargs="?")
    add_filters(parser)
    flags = parser.parse_args(arguments)
    wanted = filters(parser, flags)
    with options.connect(flags) as client:
        if flags.job is None:
            jobs = client.jobs(**wanted)
            notes = pending_lines(step for job in jobs for step in job.pending or ())
            notes += [f"trouble   {job.job}: {job.trouble}" for job in jobs if job.trouble]
            return show(flags, jobs, [] if flags.json else job_table(jobs) + notes, is_data=True)
        try:
            found = client.list(flags.job)
        except NotFound as error:
            if {"*", "?"}.isdisjoint(flags.job):
                raise
            raise NotFound(f"{error}; for a pattern, use --match") from None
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
