"""The facts of a report, from the same requests as `ls`, `history`, `status` and `doctor`."""

import glob
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from ....client.config import Config
from ....client.listing import list_jobs
from ....client.operations import Operations
from ....client.results import CheckpointInfo, JobInfo, RunInfo
from ....model.errors import CheckpointError, Damaged, NotFound
from ....model.fields import Fields
from ....model.names import parse_job
from ....protocol.activity import Wanted
from ....protocol.requests import Diagnose, History, Jobs, Owners, Status
from .verdicts import CHECK, Verdict, judge

_MOST_DRAWN = 3
_MOST_LOOKED_UP = 10_000
_SERVERS_AT_ONCE = 32
# The report goes on without the log of a server that is away.
_SERVER_SECONDS = 5.0


class JobFacts(NamedTuple):
    status: Fields
    servers: list[str]
    name: str
    job: JobInfo | None
    """None once it is removed."""
    runs: list[RunInfo]
    checkpoints: list[CheckpointInfo]
    diagnosis: Fields
    owners: list[Fields]
    """The caller, if a quota makes its space worth counting."""


class Server(NamedTuple):
    name: str
    status: Fields
    diagnosis: Fields
    error: str | None = None


class SiteFacts(NamedTuple):
    status: Fields
    servers: list[Server]
    filters: dict[str, Any]
    since: float
    jobs: list[tuple[Verdict, JobInfo]]
    """Worst first."""
    runs: dict[str, list[RunInfo]]
    """Of the worst few."""
    owners: list[Fields]


def gather_job(ops: Operations, name: str) -> JobFacts:
    runs, status = ops.results(RunInfo, History(job=name)), ops.ask(Status())
    job, checkpoints = parse_job(name, status["owner"]), []
    listed = list_jobs(ops, Jobs(owner=job.owner, match=f"*/{glob.escape(job.name)}"))
    with suppress(NotFound, Damaged):
        checkpoints = ops.list(name)
    info = next((each for each in listed if each.job == str(job)), None)
    # An admin's request would count the space of every owner.
    owners = ops.items(Owners()) if status["quota"] and not status["admin"] else []
    diagnosis: Fields = {}
    with suppress(CheckpointError):  # it is asked only for the room that is left
        diagnosis = ops.items(Diagnose(since=1, log_only=True))[0]
    servers = [*map(str, ops.config.endpoints)]
    return JobFacts(status, servers, str(job), info, runs, checkpoints, diagnosis, owners)


def gather_site(ops: Operations, filters: dict[str, Any], since: float) -> SiteFacts:
    diagnose = Diagnose(since=since, log_only=True)
    jobs, wanted = list_jobs(ops, request := Jobs(**filters), _MOST_LOOKED_UP), Wanted(request)
    owners = [each for each in ops.items(Owners()) if wanted.owner(each["owner"])]
    timeout = min(ops.config.timeout, _SERVER_SECONDS)
    each = [ops.config._replace(endpoints=[e], timeout=timeout) for e in ops.config.endpoints]
    with ThreadPoolExecutor(_SERVERS_AT_ONCE) as threads:
        servers = list(threads.map(partial(_examine, diagnose), each))
    status = ops.ask(Status())
    judged = [(judge(job, status["time"]), job) for job in jobs]
    judged.sort(key=lambda pair: (pair[0].order, pair[1].job))
    runs = {}
    for name in _worst(judged):
        with suppress(NotFound):
            runs[name] = ops.results(RunInfo, History(job=name))
    return SiteFacts(status, servers, filters, since, judged, runs, owners)


def _worst(judged: list[tuple[Verdict, JobInfo]]) -> list[str]:
    """Within a level, one of each kind comes first, since a second would look the same."""
    doubtful = [pair for pair in judged if pair[0].kind.level <= CHECK]
    firsts = [next(alike) for _, alike in groupby(doubtful, lambda pair: pair[0].kind)]
    ranked = sorted(firsts + doubtful, key=lambda pair: pair[0].kind.level)
    return [*dict.fromkeys(job.job for _, job in ranked)][:_MOST_DRAWN]


def _examine(request: Diagnose, config: Config) -> Server:
    """Each server of a fleet has its own health, disk and log."""
    name = str(config.endpoints[0])
    try:
        with closing(Operations(config._replace(ignored=()), lambda _: None)) as ops:
            return Server(name, ops.ask(Status()), ops.items(request)[0])
    except CheckpointError as error:
        return Server(name, {}, {}, str(error))
