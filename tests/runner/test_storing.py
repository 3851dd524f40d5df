"""The three ways in which a program says that its folder is whole."""

import resource
import shutil
import signal
import sys

import pytest

from tests.support.programs import ends_with, hear_line, is_alive
from tests.support.servers import eventually


def test_commit_returns_the_checkpoint_once_the_server_has_it(runs):
    code = "import ckptserver as c; print(c.commit(label='é', meta={'a': 'b'}).number)"
    runs.run(
        f'echo 1 > step; say $({sys.executable} -c "{code}") $(ckpt cat sim); exit 1', status=1
    )
    (saved,) = runs.client.list("sim")
    assert (runs.said(), saved.label, saved.meta["a"]) == (["1 1"], "é", "b")


def test_exit_85_stores_and_starts_the_program_again(runs):
    runs.run(
        "echo x >> count; say $(ckpt cat sim 2>/dev/null); [ $(wc -l < count) = 3 ] || exit 85"
    )
    assert runs.said() == ["", "x", "x x"]
    assert runs.stored() == {"count": "x\nx\nx\n"}


def test_a_watched_rename_is_stored_as_it_was_once_the_server_is_back(runs):
    script = """say up; await down; head -c 2000000 /dev/zero | tr '\\0' a > big; echo 1 > log
        echo 1 > small; echo 1 > new; mv new state; await taken
        echo 2 >> log; echo 2 > small; rm big; echo 2 > state; idle"""
    process = runs.start(script, "--watch", "state", "--append-only", "log", "--timeout", "0")
    runs.hear("up")
    runs.server.stop()
    runs.allow("down")
    hear_line(process, "it is tried again")
    runs.allow("taken")
    runs.hear("idle")
    runs.server.start()
    hear_line(process, "stored checkpoint 1")
    assert runs.stored() == {"big": "a" * 2000000, "log": "1\n", "small": "1\n", "state": "1\n"}
    process.terminate()
    assert ends_with(process, 99)
    assert runs.numbers() == [1]


def test_a_commit_that_fails_says_so_and_the_job_goes_on(runs):
    process = runs.start("say up; await down; ckpt commit; say $?; await back", "--timeout", "0")
    runs.hear("up")
    runs.server.stop()
    runs.allow("down")
    runs.hear("4")
    runs.server.start()
    runs.allow("back")
    assert "was not stored" in ends_with(process, 0)


def test_results_that_cannot_be_stored_do_not_finish_the_job(serve, runs):
    runs.server = serve("--quota", "1M")
    said = runs.run("head -c 3000000 /dev/urandom > result", status=6)
    assert "its results are only in" in said
    assert [job.state for job in runs.server.client().jobs()] == ["open"]


def test_a_watched_file_written_in_place_and_a_run_without_checkpoint_are_warned_of(runs):
    said = runs.run("echo 1 > state; exit 1", "--watch", "state", status=1)
    assert "state was written in place" in said
    assert "stored no checkpoint" in said
    assert runs.numbers() == []


def test_a_temporary_file_may_match_the_pattern_and_the_last_rename_is_not_missed(runs):
    said = runs.run("echo 1 > new.cpt; mv new.cpt a.cpt; exit 1", "--watch", "*.cpt", status=1)
    assert "warning" not in said
    assert runs.stored() == {"a.cpt": "1\n"}


@pytest.mark.lengthy
def test_nothing_is_stored_after_a_kill_and_repeated_crashes_suggest_a_rejection(runs):
    crash = "echo torn > step; kill -KILL $$"
    assert "reject" not in runs.run(f"echo 1 > step; ckpt commit; {crash}", status=137)
    assert "reject" not in runs.run(crash, status=137)
    assert "`ckpt reject alice/sim --number 1`" in runs.run(crash, status=137)
    assert "--number 2`" in runs.run(f"ckpt commit; {crash}", status=137)
    assert runs.stored() == {"step": "1\n"}


def test_a_superseded_run_stops_its_program(runs):
    process = runs.start("say $$; say up; await replaced; ckpt commit; idle")
    runs.hear("up")
    runs.client.start("sim")
    runs.allow("replaced")
    assert "run 2 has replaced it" in ends_with(process, 8)
    assert not is_alive(runs.said()[0])
    assert runs.numbers() == []


def test_a_process_left_by_an_earlier_run_cannot_commit(runs):
    runs.run("say $CKPT_RUN_SOCKET; exit 1", status=1)
    runs.run(f"CKPT_RUN_SOCKET={runs.said()[0]} ckpt commit", status=8)
    assert runs.numbers() == []


def test_nothing_of_the_program_outlives_a_killed_run(runs):
    process = runs.start("sleep 100 & say $!; say $$; idle")
    runs.hear("idle")
    process.send_signal(signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, runs.said()[:2])))


@pytest.mark.parametrize("most", [100, 2000])
def test_a_folder_may_have_more_files_than_the_program_may_open(runs, most):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, most))

    runs.run("say $(ulimit -n); touch $(seq 300)", preexec_fn=limit)
    assert (runs.said(), runs.client.list("sim")[0].files) == (["100"], 300)


@pytest.mark.parametrize("how", ["$PWD", "$OUTSIDE/alias"])
@pytest.mark.lengthy
def test_an_absolute_link_into_the_folder_works_in_the_next_runs_folder(runs, how):
    (runs.root / "alias").symlink_to(runs.folder)
    script = f"""mkdir a; echo 7 > a/state; ln -s {how}/a/state a/latest; ln -s $PWD-not other
        ckpt commit; exit 1"""
    runs.run(script, status=1)
    shutil.rmtree(runs.folder)
    runs.run("say $(cat a/latest) $(readlink a/latest other)", folder=runs.root / "next")
    assert runs.said() == [f"7 {runs.root}/next/a/state {runs.folder}-not"]


def test_a_program_that_rewrites_its_files_before_they_are_read_gets_a_checkpoint(runs):
    script = """say up; await down; while :; do n=$((n + 1))
        yes $n | head -c 2000000 > big; echo $n > new; mv new state; say saved; sleep 0.1; done"""
    process = runs.start(script, "--watch", "state")
    runs.hear("up")
    runs.server.stop()
    runs.allow("down")
    runs.hear("saved", 2)
    runs.server.start()
    hear_line(process, "is paused at each save")
    hear_line(process, "stored checkpoint")
    runs.hear("saved", runs.said().count("saved") + 1)
    process.kill()
    stored = runs.stored()
    assert stored["big"] == (stored["state"] * 1000000)[:2000000]
