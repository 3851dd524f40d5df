"""The processes that a program starts, and what its ending means while they run."""

import os
import signal
import sys
from pathlib import Path

import pytest

from tests.support.programs import PRELUDE, ends_with, hear_line, is_alive
from tests.support.servers import eventually

pytestmark = pytest.mark.slow

IMPATIENT = """#!{python}
import sys
from ckptserver.cli.ckpt.main import main
from ckptserver.runner.processes import leftovers
leftovers._WAIT_SECONDS, leftovers._IDLE_SECONDS = {wait}, {idle}
sys.exit(main())
"""


def script(runs, name, text):
    """A command that the job finds on its PATH."""
    file = runs.root / name
    file.write_text(text if text.startswith("#!") else f"#!/bin/sh\n{PRELUDE}{text}")
    file.chmod(0o755)
    return file


def impatient(runs, wait=0.3, idle=30):
    text = IMPATIENT.format(python=sys.executable, wait=wait, idle=idle)
    return {"executable": script(runs, "impatient", text)}


@pytest.mark.parametrize(("start", "status"), [("", 0), ("env -i OUTSIDE=$OUTSIDE setsid", 85)])
def test_a_child_that_still_writes_is_waited_for(runs, start, status):
    writer = script(runs, "writer", "echo half > out; await go; echo rest >> out")
    process = runs.start(
        f"[ -e out ] && exit 0; {start} {writer} & exit {status}", **impatient(runs, wait=600)
    )
    hear_line(process, "running; waiting for up to")
    assert runs.numbers() == []
    runs.allow("go")
    ends_with(process, 0)
    assert runs.stored() == {"out": "half\nrest\n"}


@pytest.mark.parametrize(
    "writer",
    [
        "exec 3> out; echo half >&3; sleep 100",
        "exec > out; echo half; sleep 100",
        "while :; do echo x >> out; sleep 0.01; done",
    ],
)
def test_results_that_may_be_torn_are_named_and_keep_the_checkpoint_before(runs, writer):
    said = runs.run(f"echo 1 > out; ckpt commit; {writer} & say $!", **impatient(runs, wait=0.5))
    assert "warning: out may be half-written" in said
    assert (runs.numbers(), runs.states()) == ([1, 2], {"alice/sim": "finished"})
    assert not is_alive(runs.said()[0])


@pytest.mark.parametrize(
    "logger",
    [
        "while :; do date >> usage.csv; say up; sleep 0.05; done",
        "trap '' TERM; while :; do date; say up; sleep 0.05; done > gpu.csv",
    ],
)
def test_a_logger_does_not_hold_up_the_save_at_an_eviction(runs, logger):
    job = f"({logger}) & trap 'echo 1 > step; exit 85' TERM; idle"
    process = runs.start(job, "--deadline", "10m")
    runs.hear("idle")
    runs.hear("up")
    process.terminate()
    ends_with(process, 99)
    assert runs.stored()["step"] == "1\n"


def test_an_idle_helper_is_stopped_at_a_restart_without_a_warning(runs):
    job = "[ -e out ] && exit 0; sleep 100 & echo 1 > out; exit 85"
    said = runs.run(job, **impatient(runs, wait=600, idle=0.1))
    assert "stopping sleep" in said
    assert "warning" not in said


@pytest.mark.parametrize(
    ("helper", "patience"),
    [
        ("setsid sleep 100 > noise 2>&1", {"wait": 600, "idle": 0.1}),
        ("exec 9> lock; flock 9; sleep 100", {}),
        ("while :; do echo x | tee -a gpu.log >> trace; sleep 0.01; done", {}),
    ],
)
def test_a_helper_that_lingers_or_logs_is_stopped_and_the_job_finishes(runs, helper, patience):
    job = f"echo 1 > out; {helper} & say $!"
    said = runs.run(job, "--append-only", "trace", **impatient(runs, **patience))
    assert "warning: stopping " in said
    assert (runs.stored()["out"], runs.states()) == ("1\n", {"alice/sim": "finished"})
    assert not is_alive(runs.said()[0])


@pytest.mark.parametrize(
    ("wrapper", "ending"),
    [
        ("solver; echo done", "ckpt commit; exit 1"),
        ("sh -c 'setsid solver; echo done'; echo done", "exit 85"),
        ("solver | cat; echo done", "exit 0"),
        ("trap 'exit 0' TERM; (setsid solver &); await never", "exit 0"),
    ],
)
def test_what_outlives_the_first_process_gets_the_signal_and_its_save_is_stored(
    runs, wrapper, ending
):
    script(runs, "solver", f"trap 'say got; echo saving; echo 1 > step; {ending}' TERM; idle")
    process = runs.start(wrapper, "--deadline", "10m")
    runs.hear("idle")
    process.terminate()
    ends_with(process, 99)
    assert (runs.stored(), runs.said()) == ({"step": "1\n"}, ["idle", "got"])


def test_the_signal_later_passes_a_parent_that_keeps_it_but_spares_a_save_under_way(runs):
    script(runs, "kept", "trap 'say got; exit 1' TERM; idle")
    script(runs, "save", "trap 'say spoilt' TERM; await go")
    script(runs, "solver", "trap 'save; exit 1' TERM; idle")
    process = runs.start("solver & sh -c 'trap : TERM; kept'; echo done", "--deadline", "6s")
    runs.hear("idle", 2)
    process.terminate()
    runs.hear("got")
    runs.allow("go")
    ends_with(process, 99)
    assert runs.said() == ["idle", "idle", "got"]


def test_a_save_that_goes_on_in_the_background_is_not_signalled(runs):
    job = "trap '(echo half > out; say saving; await go; echo rest >> out) & exit 85' TERM; idle"
    process = runs.start(job, "--deadline", "10m")
    runs.hear("idle")
    process.terminate()
    runs.hear("saving")
    runs.allow("go")
    ends_with(process, 99)
    assert runs.stored() == {"out": "half\nrest\n"}


@pytest.mark.parametrize("last_words", ["", "sleep 0.2; date > usage;"])
def test_a_helpers_exit_0_does_not_vouch_for_a_program_that_the_signal_killed(runs, last_words):
    script(runs, "helper", f"trap '{last_words} exit 0' TERM; idle")
    process = runs.start("echo torn > step; sleep 100 & helper & wait")
    runs.hear("idle")
    process.terminate()
    said = ends_with(process, 99)
    assert runs.numbers() == []
    assert not last_words or "was not stored at the end" in said


def test_after_a_failure_the_rest_is_signalled_and_may_commit(runs):
    script(runs, "worker", "trap 'echo 1 > step; ckpt commit; exit' TERM; touch $OUTSIDE/up; idle")
    runs.run("setsid worker & await up; exit 3", status=3)
    assert runs.stored() == {"step": "1\n"}


CLEAN_UP = "trap 'rm -rf ./*' EXIT; echo 1 > step; "


@pytest.mark.parametrize("hidden", ["", "touch .cache; "])
def test_a_folder_that_the_program_has_emptied_is_not_taken_for_its_results(runs, hidden):
    said = runs.run(CLEAN_UP + hidden + "ckpt commit")
    assert "empty, so its last checkpoint stands" in said
    assert (runs.numbers(), runs.stored()["step"]) == ([1], "1\n")
    assert runs.states() == {"alice/sim": "finished"}
    assert "its results" not in runs.run("exit 1")


def test_a_restart_gets_back_what_the_program_has_cleaned_up(runs):
    again = "[ -e $OUTSIDE/once ] && { say $(cat step); exit 0; }; touch $OUTSIDE/once; "
    runs.run(again + CLEAN_UP + "ckpt commit; exit 85")
    assert runs.said() == ["1"]


def test_a_folder_that_has_only_lost_files_is_not_stored_before_the_end(runs):
    job = "touch job.sh; echo 1 > step; ckpt commit; rm step"
    assert "has only deleted step" in runs.run(job, "--done-if", "absent", status=99)
    assert runs.numbers() == [1]


def test_hidden_results_are_not_warned_of(runs):
    assert "warning" not in runs.run("mkdir .state; echo 1 > .state/step")


def test_an_emptied_folder_does_not_overtake_a_save_that_waits_for_the_server(runs):
    job = CLEAN_UP + "say up; await down; ckpt commit; say failed; await back"
    process = runs.start(job, "--timeout", "0")
    runs.hear("up")
    runs.server.stop()
    runs.allow("down")
    runs.hear("failed")
    runs.server.start()
    runs.allow("back")
    ends_with(process, 0)
    assert runs.stored() == {"step": "1\n"}


def test_empty_results_are_warned_of_when_there_is_no_checkpoint_either(runs):
    assert f"warning: sh has left {runs.folder} empty" in runs.run(CLEAN_UP)


@pytest.mark.parametrize(
    ("then", "numbers"),
    [
        ("touch temporary; rm temporary", [1, 2]),
        ("touch -r step $OUTSIDE/time; echo 3 > step; touch -r $OUTSIDE/time step", [2, 3]),
        ("ckpt rm sim --number 2", [1, 3]),
    ],
)
def test_an_ending_stores_nothing_that_the_newest_checkpoint_holds(runs, then, numbers):
    job = f"for n in 1 2; do echo $n > step; ckpt commit; done; {then}"
    runs.run(job, "--done-if", "absent", status=99)
    assert runs.numbers() == numbers


def test_no_descendant_outlives_a_killed_run(runs):
    job = "setsid sleep 100 & say $!; (env -i setsid sleep 100 & say $!); idle"
    process = runs.start(job)
    runs.hear("idle")
    pids = runs.said()[:2]
    eventually(lambda: all(os.getsid(int(pid)) == int(pid) for pid in pids))
    process.send_signal(signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, pids)))


def test_orphans_are_adopted_and_reaped_while_the_program_runs(runs):
    process = runs.start("(await go & say $!); idle")
    runs.hear("idle")
    orphan = Path("/proc", runs.said()[0])
    assert f"PPid:\t{process.pid}\n" in (orphan / "status").read_text()
    runs.allow("go")
    eventually(lambda: not orphan.exists())


def test_a_process_that_the_job_script_started_before_its_exec_is_left_alone(runs):
    launcher = script(runs, "launcher", '(exec 2>&-; await go) & say $!; exec ckpt "$@"')
    try:
        assert "waiting" not in runs.run("echo 1 > out", executable=launcher)
        assert is_alive(runs.said()[0])
    finally:
        os.kill(int(runs.said()[0]), signal.SIGKILL)
