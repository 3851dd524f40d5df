"""The manual's script, with the variables and the signals that LSF's manuals describe."""

import os
import re
import signal
from contextlib import suppress

import pytest

from tests.support.carrying import family, started
from tests.support.manual import blocks

pytestmark = pytest.mark.slow

SOLVER = """#!/bin/sh
echo "began with $(cat state 2>/dev/null)"
await() { until [ -e "$LS_SUBCWD/may-save" ]; do sleep 0.05; done; }
trap 'echo saving; await; echo work > state; exit' TERM
echo ready
while :; do sleep 0.05; done
"""


@pytest.fixture
def bsub(server, tmp_path, stack):
    for name, text in {
        "solver": SOLVER,
        "bparams": "#!/bin/sh\nprintf 'lsb.params:\\n\\tJOB_TERMINATE_INTERVAL = 30\\n'",
    }.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def start(index, flags="", **more):
        env = {"LSB_JOBID": "7", "LSB_JOBINDEX": "0", "LS_JOBPID": str(100 + index)}
        env |= {"LS_SUBCWD": str(tmp_path), "LSB_EXIT_REQUEUE": "99", "TMPDIR": str(tmp_path)}
        env |= {"LSB_JOBFILENAME": "/home/alice/.lsbatch/1700000000.7", "SCRATCH": ""} | more
        script = f"PATH=$PATH:{tmp_path}\n{blocks('jobs/lsf', 'sh')[0]}"
        script = script.replace("ckpt run", f"ckpt run {flags}")
        leg = stack.enter_context(started(server, tmp_path, script, index, env))
        leg.wait_until(lambda leg: "ready" in leg.stdout)
        return leg

    return start


def evict(leg, first, *later):
    """LSF signals every process. The program saves only after the last signal."""
    for number in (first, *later):
        for pid in family(leg.process.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        leg.wait_until(lambda leg: "saving" in leg.stdout)
    (leg.scratch.parent / "may-save").touch()


@pytest.mark.parametrize(
    ("signals", "status", "deadline"),
    [
        ("URG", 99, "(5m|4m ?5)"),
        ("USR2", 99, "(5m|4m ?5)"),
        ("INT", 130, r"[45]\d"),
        ("INT INT", 130, r"[45]\d"),
        ("URG INT", 130, "(5m|4m ?5)"),
    ],
)
def test_a_warning_is_an_eviction_and_only_int_asks_for_no_requeue(
    bsub, client, signals, status, deadline
):
    evict(first := bsub(0), *(signal.Signals[f"SIG{name}"] for name in signals.split()))
    first.ends_with(status)
    assert re.search(f"and has {deadline}", first.stderr)
    assert "interrupted" not in first.stderr
    second = bsub(1)
    assert "began with work" in second.stdout
    assert "taken to be" not in second.stderr
    [job] = client.jobs()
    assert re.fullmatch(r"alice/lsf-7-\w{8}", job.job)


def test_another_job_with_the_same_id_is_warned(bsub):
    evict(first := bsub(0), signal.SIGURG)
    first.ends_with(99)
    assert "taken to be" in bsub(1, LSB_JOBFILENAME="/home/alice/.lsbatch/1800000000.7").stderr


def test_in_an_interactive_job_int_is_still_an_interrupt(bsub, tmp_path):
    leg = bsub(0, LSB_INTERACTIVE="Y")
    (tmp_path / "may-save").touch()
    leg.process.send_signal(signal.SIGINT)
    leg.ends_with(130)
    assert "interrupted" in leg.stderr


def test_a_program_that_saves_when_asked_outlives_int_and_term(bsub, tmp_path):
    solver = tmp_path / "solver"
    solver.write_text(SOLVER.replace("exit' TERM", "' USR1"))
    evict(
        first := bsub(0, "--save-signal USR1 --watch-closed state"), signal.SIGINT, signal.SIGTERM
    )
    first.ends_with(130)
    assert "began with work" in bsub(1).stdout
