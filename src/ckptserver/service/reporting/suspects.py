"""What failing transfers share and healthy ones lack.

Each trait is put to Fisher's exact test: were the failures dealt out at random, how likely would
this many fall on it? The threshold is divided among the traits that could have reached it, so
scattered failures blame anything at all with a chance below `FALSE_ALARMS`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...model.fields import Fields
from ..transfer.record import RESTORE, STORE

FALSE_ALARMS = 0.01
DIRECTION = "direction"
# Among very many transfers a slight difference is no chance, and yet no lead either.
_LEAST_RATIO = 2
_MOST_ROUNDS = 8


class Trial(NamedTuple):
    traits: Mapping[str, str]
    """Its direction, and whatever else is known of it."""
    cause: str | None
    """Why it failed, if it did."""
    time: float = 0.0


class _Contrast(NamedTuple):
    """The trials that have some traits, against the others of one direction or of both."""

    traits: list[tuple[str, str]]
    direction: str | None
    members: frozenset[int]
    failed: int
    all_failed: int
    all_trials: int

    @property
    def log_chance(self) -> float:
        return log_tail(self.failed, len(self.members), self.all_failed, self.all_trials)

    @property
    def least_log_chance(self) -> float:
        size = len(self.members)
        return log_tail(min(size, self.all_failed), size, self.all_failed, self.all_trials)

    @property
    def stands_out(self) -> bool:
        size, others_failed = len(self.members), self.all_failed - self.failed
        return self.failed * (self.all_trials - size) > _LEAST_RATIO * others_failed * size


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def log_tail(hits: int, drawn: int, marked: int, total: int) -> float:
    """The log of the chance of `hits` or more marked ones among `drawn` of `total`."""
    terms = [
        _log_choose(marked, count) + _log_choose(total - marked, drawn - count)
        for count in range(hits, min(drawn, marked) + 1)
    ]
    top = max(terms)
    return top + math.log(sum(math.exp(term - top) for term in terms)) - _log_choose(total, drawn)


def _contrasts(trials: list[Trial]) -> Iterator[_Contrast]:
    directions = {trial.traits[DIRECTION] for trial in trials}
    for direction in (None, STORE, RESTORE) if len(directions) > 1 else (None,):
        scope = [i for i, each in enumerate(trials) if direction in (None, each.traits[DIRECTION])]
        failed = {index for index in scope if trials[index].cause}
        having = defaultdict(list)
        for index in scope:
            for trait in trials[index].traits.items():
                having[trait].append(index)
        # Traits that always go together cannot be told apart, and are one test.
        alike = defaultdict(list)
        for trait, indexes in having.items():
            alike[frozenset(indexes)].append(trait)
        for members, traits in alike.items():
            hits = len(members & failed)
            yield _Contrast(traits, direction, members, hits, len(failed), len(scope))


def _strongest(trials: list[Trial]) -> _Contrast | None:
    threshold = math.log(FALSE_ALARMS)
    tested = [each for each in _contrasts(trials) if each.least_log_chance <= threshold]
    threshold -= math.log(len(tested) or 1)
    found = [each for each in tested if each.stands_out and each.log_chance <= threshold]
    found.sort(key=lambda each: each.log_chance)
    if not found:
        return None
    # "Restores fail" says less than "that subnet's restores fail", however strong it is.
    direction = dict(found[0].traits).get(DIRECTION)
    return next((each for each in found if direction and each.direction == direction), found[0])


def find_suspects(trials: list[Trial]) -> Iterator[Fields]:
    """The strongest first. Each is taken out in turn, so that it casts no shadow on others."""
    for _ in range(_MOST_ROUNDS):
        if (suspect := _strongest(trials)) is None:
            return
        causes = Counter(filter(None, (trials[index].cause for index in sorted(suspect.members))))
        for kind, value in suspect.traits:
            yield {
                "kind": kind,
                "value": value,
                "among": suspect.direction,
                "failed": suspect.failed,
                "transfers": len(suspect.members),
                "others_failed": suspect.all_failed - suspect.failed,
                "others": suspect.all_trials - len(suspect.members),
                "cause": causes.most_common(1)[0][0],
            }
        trials = [trial for index, trial in enumerate(trials) if index not in suspect.members]
