"""Programs that save when they are asked, and those that store for themselves."""

import os
import signal
import sys

import pytest

from tests.support.programs import ends_with, hear_line
from tests.support.servers import eventually
from tests.support.warning import warn_all

pytestmark = pytest.mark.slow

# It counts for ever, and `save` stores the count.
COUNT = """
n=$(cat state 2>/dev/null || echo 0)
save() { echo $n > next; mv next state; say saved; }
count() { say began; while :; do n=$((n + 1)); echo $n > "$OUTSIDE/n.new"
    mv "$OUTSIDE/n.new" "$OUTSIDE/n"; [ -e SAVE ] && rm SAVE && save; sleep 0.02; done; }
"""
BY_SIGNAL = ("--save-signal", "USR1", "--watch", "state")
BY_FILE = ("--save-command", "touch SAVE", "--watch", "state")
LONG = ("--deadline", "10m")


def python(text):
    return f"exec {sys.executable} -c '{text}'"


def count(runs):
    eventually((runs.root / "n").exists)
    return int((runs.root / "n").read_text())


@pytest.mark.parametrize("flags", [BY_SIGNAL, BY_FILE])
@pytest.mark.parametrize("warning", [signal.SIGTERM, signal.SIGUSR2])
def test_a_warning_to_every_process_loses_no_work_and_does_not_wait_out_the_deadline(
    runs, flags, warning
):
    process = runs.start(COUNT + "trap save USR1; count", *flags, *LONG)
    runs.hear("began")
    reached = count(runs)
    warn_all(process.pid, warning)
    assert "warning:" not in ends_with(process, 99)
    assert int(runs.stored()["state"]) >= reached
    assert runs.said() == ["began", "saved"]


@pytest.mark.parametrize("flags", [BY_SIGNAL, BY_FILE])
def test_the_timer_asks_again_and_again_and_an_eviction_once_more(runs, flags):
    process = runs.start(COUNT + "trap save USR1; count", *flags, *LONG, "--every", "0.2")
    hear_line(process, "stored checkpoint 3")
    reached = count(runs)
    process.terminate()
    ends_with(process, 99)
    assert int(runs.stored()["state"]) >= reached


def test_no_request_comes_in_the_middle_of_a_slow_save_and_the_eviction_gets_its_own(runs):
    script = COUNT + "trap 'say asked; await may-save; save' USR1; count"
    process = runs.start(script, *BY_SIGNAL, *LONG, "--every", "0.05")
    runs.hear("asked")
    process.terminate()
    hear_line(process, "is asked to save")
    runs.allow("may-save")
    ends_with(process, 99)
    assert [word for word in runs.said() if word != "began"] == ["asked", "saved"] * 2


def test_a_warning_that_is_the_save_signal_is_not_sent_again(runs):
    script = COUNT + "trap 'say asked; sleep 1; save' USR1; say began; while :; do :; done"
    process = runs.start(script, *BY_SIGNAL, *LONG)
    runs.hear("began")
    warn_all(process.pid, signal.SIGUSR1)
    ends_with(process, 99)
    assert runs.said() == ["began", "asked", "saved"]


@pytest.mark.parametrize("wrapper", ["sh -c '{}; true'", "bash -c 'trap : EXIT; {}; true'"])
def test_the_signal_passes_a_wrapper_and_waits_for_a_handler(runs, wrapper):
    (runs.root / "inner").write_text(
        f"""say() {{ :; }}; sleep 0.5; {COUNT} trap 'trap "" USR1; save; exit' USR1; count"""
    )
    script = "exec " + wrapper.format('sh "$OUTSIDE/inner"')
    runs.run(script, "--save-signal", "USR1", "--every", "0.05", "--done-if", "state")
    assert "state" in runs.stored()


@pytest.mark.parametrize("tidying", [0, 2])
@pytest.mark.parametrize("flags", [(), ("--done-if", "result")])
def test_a_program_that_saves_and_exits_0_when_the_timer_asks_has_not_finished(
    runs, flags, tidying
):
    script = f"""
    if [ "$(cat state)" = xx ]; then echo done > result; exit; fi
    trap 'trap "" USR1; printf x >> state; sleep {tidying}; exit 0' USR1; idle"""
    asking = "--save-signal", "USR1", "--watch-closed", "state", "--every", "1"
    assert runs.run(script, *asking, *flags).count("is started again") == 2
    assert runs.stored() == {"state": "xx", "result": "done\n"}


@pytest.mark.parametrize(
    "ending", ["answer; exit", "mv state result"], ids=["has gone on before", "removes its state"]
)
def test_a_program_that_finishes_just_after_a_request_is_not_started_again(runs, ending):
    script = """say ran; trap 'asked=1' USR1
    answer() { until [ "$asked" ]; do sleep 0.02; done; asked=; date > state; ckpt commit; }
    answer; """
    runs.run(script + ending, "--save-signal", "USR1", "--watch", "state", "--every", "0.2")
    assert (runs.said().count("ran"), runs.states()) == (1, {"alice/sim": "finished"})


@pytest.mark.parametrize("earlier", ["", "echo old > 0.rst; echo old > 1.rst; ckpt commit; "])
def test_an_eviction_waits_for_the_file_of_a_slower_rank(runs, earlier):
    script = earlier + "trap 'echo new > 0.rst; sleep 5; echo new > 1.rst' USR1; idle"
    process = runs.start(script, "--save-signal", "USR1", "--watch-closed", "*.rst", *LONG)
    runs.hear("idle")
    process.terminate()
    ends_with(process, 99)
    assert runs.stored() == {"0.rst": "new\n", "1.rst": "new\n"}


def test_a_program_may_wait_for_the_signal_without_a_handler(runs):
    program = "import signal as s; s.pthread_sigmask(0, [10]); s.sigwait([10]); exit(7)"
    runs.run(python(program), "--save-signal", "USR1", "--every", "0.05", status=7)


def test_a_program_with_a_handler_for_term_is_shielded_too(runs):
    program = """
import os, signal, time
signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
def save(*_):
    open("state", "w").write("saved")
    os._exit(85)
signal.signal(signal.SIGUSR1, save)
open(os.environ["OUTSIDE"] + "/said", "w").write("began")
time.sleep(600)
"""
    process = runs.start(python(program), "--save-signal", "USR1")
    runs.hear("began")
    warn_all(process.pid, signal.SIGTERM)
    ends_with(process, 99)
    assert runs.stored() == {"state": "saved"}


@pytest.mark.parametrize("ending", ["", "; true"])
def test_a_shielded_program_can_still_end_its_own_helpers(runs, ending):
    program = """
import multiprocessing, signal, subprocess, time
while signal.SIGTERM not in signal.pthread_sigmask(0, []):
    time.sleep(0.01)
with multiprocessing.get_context("fork").Pool(3) as pool:
    pool.map(abs, range(9))
helper = subprocess.Popen(["sleep", "600"])
helper.terminate()
helper.wait()
open("result", "w").write("done")
"""
    script = python(program) if not ending else python(program).removeprefix("exec") + ending
    runs.run(script, "--save-signal", "USR1")
    assert runs.stored() == {"result": "done"}


def test_the_save_command_runs_in_the_folder_and_may_commit(runs, tmp_path):
    (tmp_path / "code").mkdir()
    command = 'kill -0 $CKPT_PID && echo "$PWD" > where && ckpt commit'
    script = 'say "$PWD" "$CKPT_DIR"; idle'
    process = runs.start(script, "--save-command", command, "--cwd", tmp_path / "code", *LONG)
    runs.hear("idle")
    process.terminate()
    ends_with(process, 99)
    assert runs.said()[0] == f"{tmp_path}/code {runs.folder}"
    assert runs.stored() == {"where": f"{runs.folder}\n"}


@pytest.mark.parametrize(
    ("script", "flags", "cause"),
    [
        ("idle", BY_SIGNAL, "sh does not handle SIGUSR1, so it was not sent"),
        ("idle", ("--save-command", "exit 3"), "--save-command exited 3"),
        ("trap 'date > other' USR1; idle", BY_SIGNAL, "has not saved state"),
        ("trap 'date > state' USR1; idle", BY_SIGNAL[:2], "name its file in --watch-closed"),
    ],
)
def test_a_request_with_no_answer_is_explained_while_the_job_runs(runs, script, flags, cause):
    process = runs.start(script, *flags, "--every", "0.2", "--deadline", "1")
    hear_line(process, cause)
    process.terminate()
    said = ends_with(process, 99)
    assert "no save came before the eviction" in said
    assert runs.numbers() == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--every", "1m"), "--every needs"),
        (("--every", "0", "--save-signal", "USR1"), "more than 0"),
        (("--save-signal", "KILL"), "no program can save on SIGKILL"),
        (("--save-signal", "USR1", "--image", "criu"), "give one of them"),
        (("--save-command", ""), "--save-command is empty"),
        (("--cwd", "/no/such"), "--cwd /no/such is not a folder"),
        (("--watch-closed", "state"), "--watch-closed needs --dir"),
    ],
)
def test_options_that_cannot_work_are_refused_before_the_run(runs, flags, words):
    assert words in runs.run("say ran", *flags, folder=False, status=2)
    assert (runs.said(), runs.states()) == ([], {})


STORE = 'store() { echo "$1" > state; ckpt store -q "$CKPT_JOB" state; }; '


def alone(runs, script, *flags, **how):
    return runs.start(STORE + script, *flags, "--cwd", runs.root, folder=False, **how)


def test_with_no_folder_a_run_is_evicted_resumed_and_finished(runs):
    before = set(os.listdir(runs.root))
    process = alone(runs, "trap 'store one; exit' TERM; say ${CKPT_RESUMED-fresh}; idle")
    runs.hear("idle")
    process.terminate()
    assert "warning:" not in ends_with(process, 99)
    said = ends_with(alone(runs, "say $CKPT_RESUMED $CKPT_RUN; store two"), 0)
    assert "has finished; checkpoint 2 is kept" in said
    assert "already finished" in ends_with(alone(runs, "say again"), 0)
    assert runs.said() == ["fresh", "idle", "1 2"]
    assert (runs.stored(), runs.states()) == ({"state": "two\n"}, {"alice/sim": "finished"})
    assert set(os.listdir(runs.root)) - before == {"said", "state"}


def test_with_no_folder_a_program_is_asked_and_stopped_once_it_has_stored(runs):
    process = alone(runs, "trap 'store asked' USR1; idle", "--save-signal", "USR1", *LONG)
    runs.hear("idle")
    warn_all(process.pid, signal.SIGTERM)
    assert "from checkpoint 1" in ends_with(process, 99)
    assert runs.stored() == {"state": "asked\n"}


@pytest.mark.parametrize("warning", [signal.SIGTERM, signal.SIGUSR1])
def test_with_no_folder_an_earlier_store_is_no_answer(runs, warning):
    script = "store unasked; trap 'sleep 2; store asked' USR1; say began; while :; do :; done"
    process = alone(runs, script, "--save-signal", "USR1", *LONG)
    runs.hear("began")
    warn_all(process.pid, warning)
    ends_with(process, 99)
    assert runs.stored() == {"state": "asked\n"}


def test_with_no_folder_a_run_that_stores_nothing_is_told_of_dir(runs):
    process = alone(runs, "ckpt commit; idle", "--warn-after", "0.5")
    hear_line(process, "has no --dir, so there is nothing to commit")
    hear_line(process, "if it saves to files, add --dir")
    process.terminate()
    assert "this run has stored no checkpoint" in ends_with(process, 99)
    assert "add --dir" in ends_with(alone(runs, "true"), 0)


def test_with_no_folder_only_stores_count_as_progress(runs):
    script = 'say ran; n=$(wc -l < said); [ "$n" -gt 3 ] || store "$n"; exit 85'
    assert "without progress" in ends_with(alone(runs, script, "--max-restarts", "1"), 1)
    assert runs.said() == ["ran"] * 5


def test_a_forgotten_dir_never_starts_a_job_from_the_beginning(runs):
    runs.run("date > state; ckpt commit; exit 1", status=1)
    assert "was run with --dir" in ends_with(alone(runs, "say ran"), 2)
    assert runs.said() == []
