"""What `ckpt run` finds, restores and refuses before its program starts."""

import os
import subprocess

import pytest

from ckptserver.runner.workdir.folder import Folder
from ckptserver.runner.workdir.patterns import Patterns
from ckptserver.runner.workdir.stamp import Stamp
from tests.support.commands import assert_fails, running
from tests.support.manual import blocks
from tests.support.programs import ends_with, files_in
from tests.support.servers import eventually, run_ckpt


def test_a_job_starts_fresh_resumes_elsewhere_finishes_and_is_not_run_again(runs, tmp_path):
    said = runs.run("echo 1 > step; ckpt commit --label one; exit 3", status=3)
    assert "run 1 of alice/sim starts from the beginning: there is no checkpoint" in said
    said = runs.run('say "$CKPT_JOB $CKPT_RUN $(cat step)"; echo 2 > step', folder=tmp_path / "b")
    assert "run 2 of alice/sim resumed from checkpoint 1 (one, 1 file" in said
    assert "already finished" in runs.run("say again", "--require", "a=b", folder=tmp_path / "c")
    assert files_in(tmp_path / "c") == {"step": "2\n"}
    assert (runs.said(), runs.states()) == (["alice/sim 2 1"], {"alice/sim": "finished"})
    runs.run("say reopened", "--reopen")
    assert runs.said()[-1] == "reopened"


@pytest.mark.lengthy
def test_the_manuals_example_counts_to_three(runs, tmp_path):
    script = f"cd {tmp_path}; " + blocks("jobs/run", "sh")[0]
    runs.run(script, job="outer", folder=tmp_path / "outer")
    assert runs.stored("count") == {"step": "3\n"}


def test_no_failure_to_get_a_checkpoint_means_a_fresh_start(runs, nowhere, tree):
    runs.client.store("sim", tree({"step": b"1"}), require=["solver=1"])
    runs.run("say ran", "--server", nowhere, "--timeout", "0", status=4)
    runs.run("say ran", job="bob/sim", status=5)
    runs.run("say ran", "--require", "solver=2", status=10)
    assert runs.client.jobs()[0].run == 0
    (runs.server.job_folder("alice/sim") / "000001/files/step").write_text("2")
    runs.run("say ran", "--require", "solver=1", status=7)
    assert runs.said() == []


def test_in_its_own_folder_strays_move_aside_and_excluded_files_and_output_stay(runs):
    (runs.folder / "logs").mkdir(parents=True)
    flags = ("--exclude", "*.tmp", "--append-only", "trace")
    with (runs.folder / "logs/out").open("a") as out:
        script = """echo 1 | tee step trace a.tmp; ckpt commit; echo 2 | tee step a.tmp
            echo 2 >> trace; mkdir late; echo x > late/b.tmp; echo y > late/c; exit 1"""
        runs.run(script, *flags, status=1, stdout=out)
        assert runs.stored() == {"step": "1\n", "trace": "1\n"}
        assert "moved 1 file" in runs.run("true", *flags, stdout=out)
    assert files_in(runs.folder) == {
        "step": "1\n",
        "trace": "1\n",
        "a.tmp": "2\n",
        "late/b.tmp": "x\n",
        "logs/out": "1\n2\n",
        ".ckpt-strays/run-2/late/c": "y\n",
        ".ckpt-strays/run-2/step": "2\n",
        ".ckpt-strays/run-2/trace": "1\n2\n",
    }
    assert runs.stored() == {"step": "1\n", "trace": "1\n"}


def test_the_file_of_a_tee_is_left_alone(runs):
    runs.folder.mkdir()
    command = ["tee", runs.folder / "log"]
    with running(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as tee:
        eventually((runs.folder / "log").exists)
        said = runs.run("echo 1 > step; ln -s .. up", stdout=tee.stdin)
    assert runs.stored() == {"step": "1\n"}
    assert "up is stored as a link" in said


def test_in_another_folder_the_checkpoint_is_laid_over_all_but_the_excluded(runs, tree):
    runs.client.store("sim", tree({"step": b"5", "site.conf": b"old"}))
    runs.folder.mkdir()
    for name in ("step", "input", "site.conf"):
        (runs.folder / name).write_text("here")
    runs.run("true", "--exclude", "site.conf")
    kept = {".ckpt-strays/run-1/step": "here"}
    assert files_in(runs.folder) == {"step": "5", "input": "here", "site.conf": "here"} | kept


@pytest.mark.parametrize("attributes", [True, False])
def test_a_folder_knows_the_job_that_ran_in_it(tmp_path, monkeypatch, attributes):
    def refuse(*arguments):
        raise OSError("not supported")

    if not attributes:
        monkeypatch.setattr(os, "setxattr", refuse)
    folder = Folder(str(tmp_path), Patterns([], "."))
    assert not Stamp(folder, "alice/sim").is_own
    with Stamp(folder, "alice/sim").running(pytest.fail):
        killed = Stamp(folder, "alice/sim").last_run
    ended = Stamp(folder, "alice/sim").last_run
    assert killed.began == ended.began <= killed.seen < ended.seen == ended.over < killed.over
    assert not Stamp(folder, "alice/other").is_own
    assert list(folder.walk()) == []


def test_a_run_that_died_between_its_results_and_finished_is_not_repeated(runs, tree):
    run = runs.client.start("sim").number
    runs.client.store("sim", tree({"result": b"42"}), meta={"ckpt-run.final": "yes"}, run=run)
    assert "already finished" in runs.run("say again")
    assert (runs.said(), files_in(runs.folder)) == ([], {"result": "42"})
    runs.client.start("sim", reopen=True)
    runs.run("say reopened")
    assert runs.said() == ["reopened"]


def test_a_folder_is_refused_to_another_job_and_handed_over_to_a_newer_run(runs):
    first = runs.start("idle")
    runs.hear("idle")
    assert "in use by another `ckpt run`, of alice/sim" in runs.run("say no", job="b", status=1)
    runs.run("say second")
    assert "run 2 has replaced it" in ends_with(first, 8)
    assert runs.said() == ["idle", "second"]


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        ("*.log", ["a.log", "x/y/.log"], ["a.log.1", "A.LOG"]),
        ("./state", ["state", "state/a"], ["x/state"]),
        ("out/*.dat", ["out/a.dat"], ["out/x/a.dat", "x/out/a.dat"]),
        ("out/**/*.dat", ["out/a.dat", "out/x/y/a.dat"], ["a.dat"]),
        ("cache/", ["cache/a", "x/cache"], ["cached"]),
        ("/no/work/é [1]", ["é 1"], ["x/é 1"]),
    ],
)
def test_patterns_cover_names_at_any_depth_or_paths_from_the_folder(pattern, matching, others):
    patterns = Patterns([pattern], "/no/work")
    assert [path for path in matching + others if patterns.cover(path.encode())] == matching


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run sim --dir work true", "after --"),
        ("run sim --watch state -- true", "needs --dir"),
        ("run sim --dir= -- true", "empty"),
        ("run sim --dir work --watch ../x -- true", "matches nothing inside"),
        ("run sim --dir work --evict-signal SOON -- true", "not a signal"),
        ("commit", "under `ckpt run`"),
    ],
)
def test_wrong_usage_is_explained(line, words, nowhere, tmp_path):
    assert_fails(run_ckpt(*line.split(), env={"CKPT_SERVER": nowhere}, cwd=tmp_path), 2, words)
    assert os.listdir(tmp_path) == []


def test_a_program_that_cannot_start_exits_127(runs):
    result = runs.server.ckpt("run", "sim", "-q", "--dir", runs.folder, "--", "./absent")
    assert_fails(result, 127, "cannot run ./absent", runs.folder)
