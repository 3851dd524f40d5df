"""Clients that keep a daemon busy while it dies again and again, and check what it kept."""

import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ckptserver import Unavailable
from tests.support.crash import oracle
from tests.support.trees import contents

SEED = int(os.environ.get("SEED", "1"))
_MOST_ANSWERS = 8
_LONGEST_DELAY = 0.02


class Worker:
    """One client. It goes on to a new job now and then, so that first writes are cut too."""

    def __init__(self, owner, seed, scratch):
        self.jobs = []
        self.answered, self.cut = Counter(), Counter()
        self._owner, self._scratch = owner, scratch / owner
        self._chance = random.Random(f"{seed}/{owner}")

    def _choose(self, facts):
        unique = f"{self._chance.getrandbits(64):x}"
        choices = [("start", unique)] * 2
        if not facts.finished:
            choices += [("store", unique)] * 5 + [("store", unique + "large")] * 2
            choices += [("store", unique + "pinned")] * 2 + [("store", unique + "more")]
            choices += [("store", unique + "many")] * 2
        if facts.kept:
            number = self._chance.choice(facts.kept)[0]
            choices += [("finish", None), ("remove", None), ("pin", number)]
            choices += [("pin", None) if number == facts.pinned else ("remove", number)]
        return self._chance.choice(choices)

    def work(self, client):
        if not self.jobs or self._chance.random() < 0.2:
            self.jobs.append(oracle.Expectation(f"{self._owner}/job {len(self.jobs)}"))
        expected = self.jobs[-1]
        while True:
            (facts,) = expected.possible
            operation, argument = self._choose(facts)
            do = partial(oracle.call, client, expected.job, operation, argument, self._scratch)
            try:
                expected.perform(operation, argument, do)
            except Unavailable:
                self.cut[operation] += 1
                return
            self.answered[operation] += 1


def crash_repeatedly(server, crash, recover, times, scratch):
    chance = random.Random(SEED)
    workers = [Worker(owner, SEED, scratch) for owner in ("alice", "bob", "carol")]
    for round_ in range(times):
        with server, ThreadPoolExecutor() as threads:
            try:
                _check_restore(server, chance.choice(workers), scratch / "target")
                clients = [server.client(None, timeout=0) for _ in workers]
                goal = _answers(workers) + chance.randrange(_MOST_ANSWERS)
                working = [*map(partial(threads.submit, Worker.work), workers, clients)]
                # By answers, so that a slow machine gets as far in a round as a fast one.
                while _answers(workers) < goal and not any(each.done() for each in working):
                    time.sleep(0.001)
                time.sleep(chance.uniform(0, _LONGEST_DELAY))
            finally:
                crash()
        for each in working:
            each.result()
        recover()
        recent = slice(None if round_ == times - 1 else -2, None)
        jobs = [job for worker in workers for job in worker.jobs[recent]]
        seen = oracle.observe(server.spool, [each.job for each in jobs])
        for expected, facts in zip(jobs, seen, strict=True):
            oracle.check(expected.possible, facts)
            expected.possible = frozenset({facts})
    answered = sum((worker.answered for worker in workers), Counter())
    cut = sum((worker.cut for worker in workers), Counter())
    print(f"\n{times} crashes, seed {SEED}; acknowledged {dict(answered)}; cut short {dict(cut)}")
    return answered


def _answers(workers):
    return sum(worker.answered.total() for worker in workers)


def _check_restore(server, worker, target):
    for expected in worker.jobs[-1:]:
        (facts,) = expected.possible
        for number, label in facts.kept[-1:]:
            assert server.client(None).restore(expected.job, target, exact=True).number == number
            assert contents(target) == oracle.files_of(label)
