"""Which of the cache's copies are parts, so that they go with their step."""

import threading

from ....model.job import JobState
from ....model.names import Job
from ....model.parts import group_name
from ....model.summary import Summary
from ..data.cache import Cache


def _step(summary: Summary) -> str:
    return group_name(summary.run, summary.label, summary.parts)


class CachedParts:
    """Another server may prune a step, and thousands of small copies would then fill the memory."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._steps: dict[Job, dict[str, dict[int, str]]] = {}
        self._lock = threading.Lock()

    def note(self, state: JobState, summary: Summary, rank: int, data_id: str) -> None:
        with self._lock:
            steps = self._steps.setdefault(state.job, {})
            is_new = (step := _step(summary)) not in steps
            ranks = steps.setdefault(step, {})
            earlier, ranks[rank] = ranks.get(rank, data_id), data_id
        if earlier != data_id:
            self._cache.drop(earlier)
        if is_new:
            self.drop_stale(state)

    def drop_stale(self, state: JobState) -> None:
        if state.job not in self._steps:
            return
        kept = {*map(_step, state.summaries.values())}
        kept.update(group_name(each.run, each.label, each.parts) for each in state.groups)
        with self._lock:
            steps = self._steps.pop(state.job, {})
            stale = [steps.pop(step) for step in steps.keys() - kept]
            if steps:
                self._steps[state.job] = steps
        for ranks in stale:
            for data_id in ranks.values():
                self._cache.drop(data_id)
