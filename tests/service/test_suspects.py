"""The rule that names suspects, on simulated traffic."""

import math
import random
from fractions import Fraction

import pytest

from ckptserver.service.reporting.suspects import FALSE_ALARMS, Trial, find_suspects, log_tail


def traffic(seed, size, failure_rate):
    """Twelve subnets of unequal size. Each has one OS, and that has one of two kernels."""
    chance, trials = random.Random(seed), []
    for _ in range(size):
        subnet = int(12 * chance.random() ** 1.5)
        traits = {
            "subnet": f"net{subnet}",
            "os": f"os{subnet % 3}",
            "kernel": f"{subnet % 3}.{chance.randrange(2)}",
            "owner": f"owner{chance.randrange(6)}",
            "version": "1",
            "direction": "store" if chance.random() < 0.7 else "restore",
        }
        trials.append(Trial(traits, "cut" if chance.random() < failure_rate(traits) else None))
    return trials


def named(trials):
    return {(each["kind"], each["value"]) for each in find_suspects(trials)}


def false_alarms(seeds):
    cases = [(size, rate) for size in (20, 80, 300) for rate in (0.03, 0.15, 0.5)]

    def alarm(seed):
        size, rate = cases[seed % len(cases)]
        return bool(named(traffic(seed, size, lambda _: rate)))

    return sum(map(alarm, range(seeds)))


def test_the_tail_is_that_of_exact_arithmetic():
    for hits, drawn, marked, total in ((3, 3, 3, 13), (2, 9, 7, 30), (40, 90, 200, 2000)):
        ways = (
            math.comb(marked, count) * math.comb(total - marked, drawn - count)
            for count in range(hits, drawn + 1)
        )
        exact = Fraction(sum(ways), math.comb(total, drawn))
        assert math.exp(log_tail(hits, drawn, marked, total)) == pytest.approx(float(exact))


def test_scattered_failures_blame_nobody():
    assert false_alarms(450) <= 450 * FALSE_ALARMS


@pytest.mark.parametrize(
    "faulty",
    [
        {"subnet": "net1"},
        {"subnet": "net0", "direction": "restore"},
        {"os": "os1"},
        {"kernel": "0.1"},
        {"owner": "owner2"},
        {"direction": "restore"},
    ],
    ids=str,
)
def test_a_fault_among_scattered_failures_is_named_and_nothing_else(faulty):
    def rate(traits):
        return 0.8 if faulty.items() <= traits.items() else 0.02

    verdicts = [named(traffic(seed, 400, rate)) for seed in range(20)]
    assert verdicts.count({next(iter(faulty.items()))}) >= 19


def test_two_faults_are_both_named():
    faults = {("subnet", "net3"), ("owner", "owner1")}
    assert named(traffic(0, 600, lambda traits: 0.9 * bool(faults & traits.items()))) == faults


@pytest.mark.parametrize("rate", [0, 1])
@pytest.mark.parametrize("size", [0, 1, 100])
def test_without_a_contrast_there_is_no_suspect(size, rate):
    assert named(traffic(0, size, lambda _: rate)) == set()


def test_four_failures_beside_twenty_successes_are_enough_and_twins_are_both_named():
    bad = Trial({"direction": "restore", "subnet": "a", "os": "old"}, "cut")
    good = Trial({"direction": "restore", "subnet": "b", "os": "new"}, None)
    assert named([bad] * 4 + [good] * 20) == {("subnet", "a"), ("os", "old")}
    assert named([bad] + [good] * 20) == set()
