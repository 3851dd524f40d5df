"""What `ckpt doctor` asks of the server. Everything here blocks."""

import ipaddress
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from heapq import nlargest
from itertools import islice

from ...model.errors import CheckpointError
from ...model.fields import Fields, optional_seconds, required
from ...model.job import JobState
from ...model.names import Job
from ...model.runs.progress import OVER, OVERDUE_REPEAT_SECONDS, UNCHANGED
from ...protocol.activity import FRUITLESS_STARTS
from ...protocol.requests import Diagnose
from ...storage.interface import Storage
from ..access import Caller, Identity
from ..jobs import Jobs, Listing
from ..space import SpaceAccounts
from ..transfer.record import OK, STORE, parse_log_line
from .restarts import fruitless_starts
from .suspects import DIRECTION, Trial, find_suspects
from .tally import Tally

_MOST_TRIALS = 20_000
_LINES_PER_STEP = 100
_MOST_STUCK_JOBS = 100
_MOST_UPLOADING = 20
_MOST_STEPS = 30
_PERIODS = (10, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 86400, 7 * 86400)
_MOST_PERIODS = 48
# Right answers, a user's own doing, and the daemon's restart: no fault, and no sign of health.
_NO_EVIDENCE = {"not-found", "finished", "superseded", "invalid", "cancelled", "shutdown"}
_PLATFORM_TRAITS = {"os": "os", "kernel": "kernel", "version": "client"}


def diagnose(
    storage: Storage,
    jobs: Jobs,
    accounts: SpaceAccounts,
    read_log: Callable[[], Iterator[str]],
    caller: Caller,
    request: Diagnose,
) -> Listing:
    identity, oldest, lines = caller.identity, time.time() - request.since, read_log()
    trials: list[Trial] = []
    read, last_line = 0, ""
    while len(trials) < _MOST_TRIALS and (batch := list(islice(lines, _LINES_PER_STEP))):
        trials += _trials(batch, identity, oldest)
        read, last_line = read + len(batch), batch[-1]
        yield None
    since = request.since
    if read >= _MOST_TRIALS:  # a busy server's log is read only so far back
        with suppress(ValueError, KeyError):
            reached = datetime.fromisoformat(parse_log_line(last_line)["time"]).timestamp()
            since = min(since, max(time.time() - reached, 1))
    stuck: Counter[str] = Counter()
    tally = Tally(storage, accounts, identity)
    overdue: list[Fields] = []
    pending: list[Fields] = []
    for state in () if request.log_only else jobs.visible(identity):
        if len(pending) < _MOST_STEPS:
            pending += jobs.steps_of(state)
        tally.add(state)
        if (
            state.record.changed >= oldest
            and (starts := fruitless_starts(storage, state)) >= FRUITLESS_STARTS
        ):
            stuck[str(state.job)] = starts
        if len(overdue) < _MOST_STUCK_JOBS and (report := _overdue(storage, state, oldest)):
            overdue.append(report)
        yield None
    causes = Counter(trial.cause for trial in trials if trial.cause)
    space, owners, promised = storage.space(), tally.owners(), accounts.ledger.promised
    yield {
        "room_bytes": max(space.free - accounts.min_free(space) - promised.total, 0),
        "used_bytes": sum(each["bytes"] for each in owners if each["owner"] == identity.owner),
        "reserved_bytes": promised.data,
        "uploading": nlargest(_MOST_UPLOADING, filter(_uploading, owners), _uploading),
        "transfers": len(trials),
        "since": since,
        **_over_time(trials, request.since),
        "stuck_count": len(stuck),
        "causes": dict(causes.most_common()),
        "suspects": list(find_suspects(trials)),
        "stuck": [{"job": job, "starts": n} for job, n in stuck.most_common(_MOST_STUCK_JOBS)],
        "overdue": overdue,
        "pending": pending,
    }


def _over_time(trials: list[Trial], since: float) -> Fields:
    """The periods follow from `since` alone, so that those of several servers can be added up."""
    period = next((each for each in _PERIODS if since / each <= _MOST_PERIODS), None)
    period = period or math.ceil(since / _MOST_PERIODS)
    periods: dict[int, Fields] = {}
    for trial in trials:
        began = int(trial.time // period * period)
        counts = periods.setdefault(began, {"time": began, "transfers": 0, "failed": 0})
        counts["transfers"] += 1
        counts["failed"] += trial.cause is not None
    return {"period": period, "periods": [periods[began] for began in sorted(periods)]}


def _uploading(owner: Fields) -> int:
    return int(owner["under_way_bytes"] + owner["reserved_bytes"])


def _overdue(storage: Storage, state: JobState, oldest: float) -> Fields | None:
    """The job's latest report of an overdue checkpoint, unless one has come since."""
    if state.unreadable or state.record.finished is not None or not state.record.run:
        return None
    report: Fields = {}
    # The history has no checksum, and one job's must not fail the doctor.
    with suppress(CheckpointError, OSError):
        for event in storage.history(state.job):
            kind, number = event.get("event"), event.get("number")
            if kind == "overdue":
                report = event
            elif kind in (STORE, "commit") and number and event.get("outcome", OK) == OK:
                if (report.get("cause"), report.get("run")) != (UNCHANGED, event.get("run")):
                    report = {}
            elif kind in ("finish", "remove", "expire") and number is None:
                report = {}
        # A run that is still alive may not have repeated itself within a short --since.
        oldest = min(oldest, time.time() - OVERDUE_REPEAT_SECONDS)
        if (optional_seconds(report, "time") or 0) >= oldest and report.get("cause") != OVER:
            return {
                "job": str(state.job),
                "run": required(report, "run", int),
                "time": report["time"],
                "seconds": optional_seconds(report, "seconds") or 0,
                "cause": required(report, "cause", str),
                "detail": required(report, "detail", str),
            }
    return None


def _trials(lines: Iterable[str], identity: Identity, oldest: float) -> Iterator[Trial]:
    """One for each call. Its retries would count the same fault many times over."""
    for line in lines:
        try:
            facts = parse_log_line(line)
            owner, _, name = facts["job"].partition("/")
            ended = datetime.fromisoformat(facts["time"]).timestamp()
            traits = {"subnet": _subnet(facts["peer"]), DIRECTION: facts[DIRECTION], "owner": owner}
        except (ValueError, KeyError):
            continue
        cause = facts.get("cause")
        # Anyone can get a refusal logged under anyone's job.
        own = identity.may_touch(Job(owner, name)) and cause != "denied"
        telling = cause not in _NO_EVIDENCE and "retry" not in facts
        if (identity.admin or own) and ended >= oldest and telling:
            traits |= {kind: facts[key] for kind, key in _PLATFORM_TRAITS.items() if key in facts}
            yield Trial(traits, cause, ended)


@lru_cache(4096)
def _subnet(peer: str) -> str:
    address = ipaddress.ip_address(peer.partition("%")[0])
    address = getattr(address, "ipv4_mapped", None) or address
    return str(ipaddress.ip_network((address, 24 if address.version == 4 else 64), strict=False))
