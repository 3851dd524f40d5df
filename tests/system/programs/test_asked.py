"""The guide's lines for a program that saves in place when it is asked."""

import hashlib
import sys

import pytest

from tests.support.carrying import carry, has_stored
from tests.support.manual import recipe

pytestmark = pytest.mark.slow

STEPS = 300
SOLVER = f"""#!{sys.executable}
import hashlib, os, signal, time
outside, asked = os.environ["OUTSIDE"], []
signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
step, value = open("state").read().split() if os.path.exists("state") else (0, "")
step = int(step)
while step < {STEPS} or not os.path.exists(outside + "/may-finish"):
    if asked or os.path.exists("SAVE"):
        asked.pop() if asked else os.remove("SAVE")
        with open("state", "w") as file:
            print(step, file=file, flush=True)
            time.sleep(0.3)
            print(value, file=file)
    if step < {STEPS}:
        step, value = step + 1, hashlib.sha1(value.encode()).hexdigest()
        with open(outside + "/steps", "a") as file:
            print(step, file=file)
    time.sleep(0.02)
open("result", "w").write(value)
"""


@pytest.mark.parametrize(
    "line",
    [lambda every: recipe("By a signal", every), lambda every: recipe("By a file", every)],
    ids=["signal", "file"],
)
def test_an_eviction_loses_no_work_and_the_result_is_the_undisturbed_one(server, tmp_path, line):
    (log := tmp_path / "steps").touch()
    began, warned_at = [], {}

    def steps():
        return [*map(int, log.read_text().split())]

    def command(scratch):
        (scratch / "solver").write_text(SOLVER)
        (scratch / "solver").chmod(0o755)
        began.append(len(steps()))
        if len(began) == 4:
            (tmp_path / "may-finish").touch()
        return line("1s" if len(began) == 3 else "1h")

    def has_worked(leg):
        warned_at[leg.index] = (taken := steps())[-1:]
        return len(taken) > began[-1] + 5

    how = {"in_scratch": True, "env": {"OUTSIDE": str(tmp_path)}}
    legs = carry(server, tmp_path, command, evict_when=has_worked, kill_when=has_stored, **how)
    value = ""
    for _ in range(STEPS):
        value = hashlib.sha1(value.encode()).hexdigest()
    assert (legs[-1].scratch / "work/result").read_text() == value
    assert all(steps()[began[index + 1]] > warned_at[index][0] for index in (0, 1))
