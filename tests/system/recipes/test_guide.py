"""The lines of "Will my program work?" that need no particular application."""

import hashlib
import re
import subprocess
from contextlib import suppress

import pytest

from ckptserver import NotFound
from tests.support.carrying import carry
from tests.support.commands import program
from tests.support.manual import ROOT, recipe

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("line", "example"),
    [
        (recipe("It renames a file"), "renames.sh"),
        (recipe("It calls commit"), "commits.sh"),
        (recipe("It exits 85"), "exits-85.sh"),
        (recipe("It stores for itself"), "stores.sh"),
    ],
    ids=["renames", "commits", "exits-85", "stores"],
)
def test_an_example_ends_with_the_undisturbed_result(server, client, tmp_path, line, example):
    def read(name):
        with client.checkpoint("sim") as saved:
            return saved.open(name).read().decode()

    goals = []

    def command(scratch):
        (scratch / "solver").symlink_to(ROOT / "examples/solvers" / example)
        # Only the last run can reach its goal, however slowly the others are stopped.
        goals.append(int(read("state").split()[0]) + 12 if len(goals) == 3 else 10**9)
        return f"export STEPS={goals[-1]}\n{line}"

    def has_stored(leg):
        with suppress(NotFound):
            return any(each.run == leg.index + 1 for each in client.list("sim"))

    when = {"evict_when": has_stored, "kill_when": has_stored}
    legs = carry(server, tmp_path, command, in_scratch=True, **when)
    assert legs[1].resumed_from < legs[2].resumed_from < legs[3].resumed_from
    text = "seed\n"
    for _ in range(goals[-1]):
        text = hashlib.sha256(text.encode()).hexdigest() + "\n"
    assert read("result") == text


@pytest.mark.parametrize(("example", "renames"), [("renames.sh", 3), ("exits-85.sh", 0)])
def test_the_trace_shows_how_a_program_saves(tmp_path, example, renames):
    program("strace")
    (tmp_path / "solver").symlink_to(ROOT / "examples/solvers" / example)
    script = f"export STEPS={renames or 5}\n{recipe('Finding out how a program saves')}"
    shown = subprocess.check_output(script, shell=True, cwd=tmp_path, text=True)
    assert len(re.findall(r'rename.*"state".* = 0', shown)) == renames
    assert ('"state", O_WRONLY' in shown) == (not renames)
