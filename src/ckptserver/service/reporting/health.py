"""What is wrong with the daemon just now: one list for `/healthz`, the metrics and `status`."""

import math
import time
from collections.abc import Callable

from ...model.names import Job
from ...system.stalls import Stopwatch

STUCK_SECONDS = 15.0
PARTS = (
    "disk",
    "inodes",
    "bucket",
    "job",
    "reads",
    "stderr",
    "transfer-log",
    "keys",
    "certificate",
    "quotas",
    "bug",
)
_BUG_SECONDS = 60.0

Check = Callable[[], str | None]
"""Says what is wrong, if anything. It never blocks, and names no job, since anyone may read it."""


class Health:
    def __init__(self) -> None:
        self._checks: dict[str, list[Check]] = {part: [] for part in PARTS}
        self._advice: set[Check] = set()
        self._job_stopwatches: list[Stopwatch] = []
        self._last_bug = -math.inf
        self.add("job", self._stuck_folders)
        self.add("bug", self._recent_bug)

    def add(self, part: str, check: Check) -> None:
        self._checks[part].append(check)

    def advise(self, part: str, check: Check) -> None:
        """For a trouble that stops nothing, and that a restart would only make worse."""
        self.add(part, check)
        self._advice.add(check)

    def failures(self) -> list[str]:
        """What `/healthz` fails for."""
        checks = (check for each in self._checks.values() for check in each)
        return [*filter(None, (check() for check in checks if check not in self._advice))]

    def time(self, part: str, stopwatch: Stopwatch, trouble: str) -> None:
        self.add(part, lambda: trouble if stopwatch.overdue(STUCK_SECONDS) else None)

    def time_jobs(self, stopwatch: Stopwatch) -> None:
        """For a stopwatch whose keys are jobs."""
        self._job_stopwatches.append(stopwatch)

    def stuck_jobs(self) -> list[Job]:
        keys = {key for each in self._job_stopwatches for key in each.overdue(STUCK_SECONDS)}
        return sorted((key for key in keys if isinstance(key, Job)), key=str)

    def met_bug(self) -> None:
        self._last_bug = time.monotonic()

    def trouble(self, part: str) -> str | None:
        return next(filter(None, (check() for check in self._checks[part])), None)

    def troubles(self) -> dict[str, str]:
        return {part: trouble for part in PARTS if (trouble := self.trouble(part))}

    def _stuck_folders(self) -> str | None:
        return "a job's files do not answer" if self.stuck_jobs() else None

    def _recent_bug(self) -> str | None:
        recent = time.monotonic() - self._last_bug < _BUG_SECONDS
        return "a background task has met a bug; see the log's internal-error" if recent else None
