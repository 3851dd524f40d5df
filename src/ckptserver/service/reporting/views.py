"""Jobs and checkpoints as clients are shown them."""

from collections.abc import Sequence

from ...model.fields import Fields
from ...model.job import JobState
from ...model.names import Job, plural
from ...model.parts import JOINING_ADVICE, show_ranks
from ...model.summary import Summary
from ...storage.arrivals import Arrivals
from ...storage.usage import checkpoint_usage

_MISSING_LISTED = 1000
_STEPS_NAMED = 4


def checkpoint_view(state: JobState, number: int, summary: Summary | None = None) -> Fields:
    summary = summary or state.checkpoints[number]
    return {
        "job": str(state.job),
        "number": number,
        "state": state.condition(number),
        "damage": state.damage(number),
        "label": summary and summary.label,
        "pins": state.pins_on(number),
        "files": summary.files if summary else 0,
        "bytes": summary.bytes if summary else 0,
        "overhead_bytes": checkpoint_usage(summary).overhead if summary else 0,
        "time": summary and summary.time,
        "run": summary and summary.run,
        "parts": summary and summary.parts,
        "meta": summary.meta if summary else {},
        "platform": summary.platform if summary else {},
        "require": summary.require if summary else {},
    }


def job_view(state: JobState) -> Fields:
    good = state.good
    if state.unreadable or (state.checkpoints and not good):
        condition = "damaged"
    else:
        condition = "open" if state.record.finished is None else "finished"
    return {
        "job": str(state.job),
        "state": condition,
        "run": state.record.run,
        "checkpoints": len(state.checkpoints),
        "newest": good[-1] if good else None,
        "pins": sorted(state.pins),
        "keep": state.record.retention.keep,
        "bytes": state.stored_bytes,
        "time": state.changed,
    }


def _lack(arrivals: Arrivals) -> str:
    missing = arrivals.missing()
    has = f"{len(arrivals):,} of {plural(arrivals.group.parts or 1, 'part')}"
    return f"{has} and lacks {show_ranks(missing)}" if missing else f"{has} but is not committed"


def step_view(job: Job, arrivals: Arrivals) -> Fields:
    """A step whose parts wait."""
    group = arrivals.group
    return {
        "job": str(job),
        "run": group.run,
        "label": group.label,
        "parts": group.parts,
        "arrived": len(arrivals),
        "missing": arrivals.missing()[:_MISSING_LISTED],
        "bytes": arrivals.usage.data,
        "since": group.since,
        "time": arrivals.changed,
        "detail": f"{group.label} of {job} has {_lack(arrivals)}",
    }


def waiting_warning(job: Job, oldest: Arrivals, steps: int) -> str:
    later = f", and {plural(steps - 1, 'later step')} {'waits' if steps == 2 else 'wait'} too"
    return (
        f"{oldest.group.label} of {job} is no checkpoint yet: it has {_lack(oldest)}"
        f"{later * (steps > 1)}; {JOINING_ADVICE}"
    )


def dropped_warning(job: Job, steps: Sequence[Arrivals], count: int, why: str) -> str:
    named = [f"{each.group.label} has {_lack(each)}" for each in steps[:_STEPS_NAMED]]
    more = f"; and {count - len(named):,} more" * (count > len(named))
    return (
        f"dropped {plural(count, 'step')} of {job} that never became a checkpoint, since "
        f"{why} ({'; '.join(named)}{more}); {JOINING_ADVICE}"
    )
