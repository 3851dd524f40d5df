"""The lines of "Will my program work?" that need no particular application."""

import hashlib

import pytest

from tests.support.carrying import carry
from tests.support.manual import ROOT, recipe

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("line", "example"),
    [
        (recipe("It renames a file"), "renames.sh"),
        (recipe("It calls commit"), "commits.sh"),
        (recipe("It exits 85"), "exits-85.sh"),
    ],
    ids=["renames", "commits", "exits-85"],
)
def test_an_example_ends_with_the_undisturbed_result(server, tmp_path, line, example):
    def read(name):
        with server.client().checkpoint("sim") as saved:
            return saved.open(name).read().decode()

    goals = []

    def command(scratch):
        (scratch / "solver").symlink_to(ROOT / "examples/solvers" / example)
        # Only the last run can reach its goal, however slowly the others are stopped.
        goals.append(int(read("state").split()[0]) + 12 if len(goals) == 3 else 10**9)
        return f"export STEPS={goals[-1]}\n{line}"

    legs = carry(server, tmp_path, command, in_scratch=True)
    assert legs[1].resumed_from < legs[2].resumed_from < legs[3].resumed_from
    text = "seed\n"
    for _ in range(goals[-1]):
        text = hashlib.sha256(text.encode()).hexdigest() + "\n"
    assert read("result") == text
