"""Whether a job starts again and again in vain. It blocks."""

from contextlib import closing, suppress

from ...model.errors import CheckpointError
from ...model.job import JobState
from ...model.limits import KEYS_REMEMBERED
from ...model.manifest import read_digests
from ...model.names import Job
from ...model.runs.progress import last_progress
from ...protocol.activity import FRUITLESS_STARTS
from ...storage.interface import Storage
from .timeline import runs_of


def fruitless_starts(storage: Storage, state: JobState) -> int:
    """The starts since the job last stored something new."""
    if state.unreadable or state.record.finished is not None:
        return 0
    stored_by = _last_progress(storage, state) if state.good else None
    if stored_by is not None:
        return state.record.run - stored_by
    # A removal goes on counting runs but forgets keys, of which a job remembers only the latest.
    if len(state.record.keys) < KEYS_REMEMBERED:
        return len(state.record.keys)
    runs = runs_of(storage.history(state.job), state.record.run)
    skipped = (run["run"] + 1 for run in runs if run["ending"] in ("removed", "expired"))
    return max(state.record.run - int(max(skipped, default=0)), KEYS_REMEMBERED)


def _last_progress(storage: Storage, state: JobState) -> int:
    def is_repeat(noted_run: int, _: object) -> bool:
        # The server cannot tell which files are append-only, so it compares them all.
        if len(state.good) > 1 and state.record.run - noted_run >= FRUITLESS_STARTS:
            with suppress(CheckpointError):
                previous, latest = (_content(storage, state.job, n) for n in state.good[-2:])
                return previous == latest
        return False

    newest = state.summaries[state.good[-1]]
    return last_progress(newest.meta, newest.run, is_repeat)


def _content(storage: Storage, job: Job, number: int) -> dict[str, bytearray]:
    with closing(storage.open_checkpoint(job, number)) as reader:
        return read_digests(reader.manifest())
