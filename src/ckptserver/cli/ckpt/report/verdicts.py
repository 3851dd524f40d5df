"""Whether a job's work is safe, and if not, why and what to do."""

import shlex
from typing import NamedTuple

from ....client.results import JobInfo
from ..listing import format_age


class Level(NamedTuple):
    rank: int
    style: str
    title: str


RISK = Level(0, "risk", "At risk")
CHECK = Level(1, "check", "To check")
SAFE = Level(2, "safe", "Saved")
DONE = Level(3, "done", "Finished")
LEVELS = (RISK, CHECK, SAFE, DONE)


class Kind(NamedTuple):
    level: Level
    title: str
    advice: str = ""


_HISTORY = "ckpt history {}"
KINDS = (
    DAMAGED := Kind(RISK, "No usable checkpoint", "ckpt ls {}"),
    LOST := Kind(RISK, "Stopped with nothing saved", _HISTORY),
    TROUBLE := Kind(RISK, "Latest work not saved", _HISTORY),
    PARTS := Kind(CHECK, "Parts that do not join", "ckpt ls {}"),
    FAILED := Kind(CHECK, "Failed", _HISTORY),
    SILENT := Kind(CHECK, "Gone silent", _HISTORY),
    BEHIND := Kind(CHECK, "Stopped long after its last checkpoint", _HISTORY),
    UNSAVED := Kind(CHECK, "No checkpoint yet"),
    EMPTY := Kind(CHECK, "Checkpoints with no data", "ckpt files {}"),
    UNKNOWN := Kind(CHECK, "Activity not known", _HISTORY),
    RUNNING := Kind(SAFE, "Running"),
    WAITING := Kind(SAFE, "Ready to resume"),
    STORED := Kind(SAFE, "Stored, with no run"),
    FINISHED := Kind(DONE, "Finished"),
)
# As long as `ckpt run` waits before it warns of unsaved work.
_MUCH_WORK_SECONDS = 30 * 60
_PART_SECONDS = 10 * 60


class Verdict(NamedTuple):
    kind: Kind
    why: str
    at_stake: float = 0.0
    """Seconds that no checkpoint covers. Within a kind, the most comes first."""

    @property
    def order(self) -> tuple[int, float]:
        return KINDS.index(self.kind), -self.at_stake

    def advice(self, job: str) -> str:
        return self.kind.advice.format(shlex.quote(job))


def judge(job: JobInfo, now: float) -> Verdict:
    heard = job.heard or job.time
    ago, at_stake = format_age(now - heard), now - (job.saved or heard)
    kept = f"checkpoint {job.newest}"
    resumes = f"It can resume from {kept}." if job.newest else "It has no checkpoint."
    if job.state == "damaged":
        why = "Its checkpoints are all damaged or rejected, or its record cannot be read."
        return Verdict(DAMAGED, why, at_stake)
    if job.activity == "finished" and not job.trouble:
        return Verdict(FINISHED, f"It keeps {kept}." if job.newest else "It kept nothing.", heard)
    stopped = job.activity in ("evicted", "failed", "interrupted")
    verb = "failed" if job.activity == "failed" else f"was {job.activity}"
    ended = f"It {verb} {ago} ago{f': {job.detail}' if job.detail else ''}. " * stopped
    if stopped and job.newest is None:
        return Verdict(LOST, f"{ended}The next run begins from nothing.", heard)
    if job.trouble:
        trouble = job.trouble[0].upper() + job.trouble[1:].rstrip(".")
        return Verdict(TROUBLE, f"{ended}{trouble}. {resumes}", at_stake)
    # Ranks that go on storing are signs of life, even if their steps never become checkpoints.
    if (steps := job.pending) and (steps[2:] or now - steps[0]["time"] > _PART_SECONDS):
        return Verdict(PARTS, f"{ended}The step {steps[0]['detail']}. {resumes}", at_stake)
    if job.activity == "failed":
        return Verdict(FAILED, ended + resumes, heard)
    if job.activity == "silent":
        why = f"No word for {ago}: its node may have died, or it saves seldom. {resumes}"
        return Verdict(SILENT, why, at_stake)
    if job.newest is None:
        return Verdict(UNSAVED, "An eviction now would lose all its work.", at_stake)
    if not job.bytes:
        return Verdict(
            EMPTY, f"{ended}Its files are empty or all zeros. Where does it save?", at_stake
        )
    # The wait in the scheduler's queue before this run was no work.
    if stopped and (gap := heard - max(job.saved or heard, job.started or 0)) > _MUCH_WORK_SECONDS:
        why = f"{ended}It can resume from {kept}, without its last {format_age(gap)} of work."
        return Verdict(BEHIND, why, gap)
    if stopped:
        return Verdict(WAITING, ended + resumes, at_stake)
    if job.activity == "running":
        return Verdict(RUNNING, f"It is running, and was last heard from {ago} ago.", at_stake)
    return Verdict(STORED if job.activity == "no-run" else UNKNOWN, resumes, at_stake)
