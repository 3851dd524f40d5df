"""Jobs and checkpoints as clients are shown them."""

from ...model.fields import Fields
from ...model.job import JobState
from ...model.summary import Summary
from ...storage.usage import checkpoint_usage


def checkpoint_view(state: JobState, number: int, summary: Summary | None = None) -> Fields:
    summary = summary or state.checkpoints[number]
    return {
        "job": str(state.job),
        "number": number,
        "state": state.condition(number),
        "damage": state.damage(number),
        "label": summary and summary.label,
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
        "bytes": state.stored_bytes,
        "time": state.changed,
    }
