"""Warnings, endings and requeues. `make scheduler-test` has the real schedulers."""

import os
import signal

import pytest

from ckptserver import Invalid
from ckptserver.model.blocks import digest_of
from ckptserver.runner.schedulers import detect
from tests.support.programs import ends_with, hear_line


def evict(runs, script, *flags, status=99, how=signal.SIGTERM, **options):
    times = runs.said().count("idle") + 1
    process = runs.start(script + "\nidle", *flags, **options)
    runs.hear("idle", times)
    process.send_signal(how)
    return ends_with(process, status)


@pytest.mark.parametrize(
    ("ending", "flags", "status", "stored"),
    [
        ("exit 0", (), 99, True),
        ("exit 85", (), 99, True),
        ("exit 1", (), 99, False),
        ("ckpt commit; exit 1", (), 99, True),
        ("exit 0", ("--done-if", "absent"), 99, True),
        ("exit 0", ("--done-if", "step"), 0, True),
    ],
)
def test_the_ending_after_a_warning_decides(runs, ending, flags, status, stored):
    said = evict(runs, f"trap 'echo 1 > step; {ending}' TERM", *flags, status=status)
    assert runs.numbers() == [1] * stored
    assert runs.states() == {"alice/sim": "open" if status else "finished"}
    assert ("`ckpt run alice/sim ...` resumes it" in said) == bool(status)


def test_repeated_warnings_give_the_program_its_signal_once(runs):
    def as_in_the_background():
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    process = runs.start(
        "trap 'say got' INT; say up; await go",
        "--evict-signal",
        "int",
        preexec_fn=as_in_the_background,
    )
    runs.hear("up")
    process.send_signal(signal.SIGUSR1)
    runs.hear("got")
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        process.send_signal(number)
    runs.allow("go")
    ends_with(process, 99)
    assert runs.said() == ["up", "got"]


def test_a_signal_that_reached_every_process_is_not_sent_again(runs):
    script = "trap 'say got' TERM; say $$; say up; while :; do await never; done"
    process = runs.start(script, "--deadline", "1s")
    runs.hear("up")
    os.killpg(os.getpgid(int(runs.said()[0])), signal.SIGTERM)
    runs.hear("got")
    process.terminate()
    assert "had not stopped by the deadline" in ends_with(process, 99)
    assert (runs.said().count("got"), runs.numbers()) == (1, [])


def test_exit_0_on_a_warning_that_reached_only_the_program_is_not_finished(runs):
    runs.run("trap 'exit 0' TERM; kill -TERM 0; idle", status=99)
    assert runs.states() == {"alice/sim": "open"}


def test_the_deadline_ends_a_store_that_cannot_reach_the_server(runs):
    process = runs.start("trap 'exit 85' TERM; idle", "--deadline", "0.5s", "--timeout", "1h")
    runs.hear("idle")
    runs.server.stop()
    process.terminate()
    assert "stored no checkpoint" in ends_with(process, 99)


def test_a_warning_before_the_program_has_started_requeues(runs):
    runs.run("echo 1 > step; ckpt commit; exit 1", status=1)
    first = runs.start("idle")
    runs.hear("idle")
    first.send_signal(signal.SIGSTOP)  # it keeps the folder, so the next run waits
    second = runs.start("say ran")
    while runs.client.jobs()[0].run < 3:
        assert second.poll() is None
    second.terminate()
    said = ends_with(second, 99)
    assert "from checkpoint 1" in said
    assert "warning" not in said
    assert runs.said() == ["idle"]


def test_an_interrupt_saves_and_asks_for_no_requeue(runs):
    script = "trap 'echo 1 > step; exit 85' TERM"
    evict(runs, script, how=signal.SIGINT, status=130)
    assert runs.stored() == {"step": "1\n"}


@pytest.mark.lengthy
def test_requeues_without_progress_are_limited_and_progress_renews_them(runs):
    flags = ("--done-if", "absent", "--max-restarts", "1", "--append-only", "log")
    stuck = "echo 1 > step; echo ran >> log"
    runs.run(stuck, *flags, status=99)
    runs.run(stuck, *flags, status=99)
    assert "2 runs without progress" in runs.run(stuck, *flags, status=1)
    runs.run("echo a result >> log", *flags, status=99)


@pytest.mark.parametrize("how", ["remove", "reject"])
@pytest.mark.lengthy
def test_a_removal_or_a_rejection_gives_the_job_its_restarts_back(runs, tree, how):
    for step in (b"1", b"2"):
        runs.client.store("sim", tree({"step": step}), run=runs.client.start("sim").number)
    runs.client.start("sim")
    runs.client.remove("sim") if how == "remove" else runs.client.reject("sim", number=2)
    for status in (99, 1):
        runs.run("kill -TERM 0", "--max-restarts", "1", status=status)


def test_exits_with_85_without_progress_are_limited(runs):
    said = runs.run("say ran; echo 1 > step; exit 85", "--max-restarts", "2", status=1)
    assert "exited 85 3 times without progress" in said
    assert runs.said() == ["ran"] * 4


def test_a_requeue_that_fails_is_explained(runs):
    scontrol = runs.root / "scontrol"
    scontrol.write_text("#!/bin/sh\necho 'Unable to contact slurm controller' >&2; exit 1")
    scontrol.chmod(0o755)
    process = runs.start("idle", "--deadline", "1s", job=None, env=SLURM)
    hear_line(process, "run 1 of alice/slurm-main-7-")
    process.send_signal(signal.SIGUSR1)
    assert "cannot requeue Slurm job 7 (scontrol: Unable" in ends_with(process, 99)


SLURM = {"SLURM_JOB_ID": "7", "SLURM_CLUSTER_NAME": "main", "SLURM_SUBMIT_DIR": "/a"}
GRID = {"JOB_ID": "7", "SGE_TASK_ID": "undefined", "SGE_CELL": "main", "SGE_O_WORKDIR": "/a"}


def name(env, given=None):
    return detect(env).job_name(given)


def test_names_survive_a_requeue_and_differ_by_cluster_and_submit_directory():
    assert name(SLURM | {"SLURM_RESTART_COUNT": "2"}) == name(SLURM) == "slurm-main-7-1bca2a8c"
    assert name(GRID | {"RESTARTED": "1"}) == name(GRID) == "sge-main-7-1bca2a8c"
    others = [SLURM | {key: "b/"} for key in SLURM] + [GRID | {"SGE_O_WORKDIR": "/b"}]
    names = {name(env) for env in (SLURM, GRID, *others)}
    assert len(names) == 6
    assert "/" not in "".join(names)
    with pytest.raises(Invalid, match="name a JOB"):
        name({"JOB_ID": "7"})


def test_tasks_never_share_a_name_and_a_printed_name_can_be_given_back():
    tasks = [
        SLURM | {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "1", "SLURM_JOB_ID": "8"},
        GRID | {"SGE_TASK_ID": "11"},
        SLURM | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"},
    ]
    assert [name(env, "sim") for env in tasks] == ["sim.task1", "sim.task11", "sim.rank3"]
    assert name(tasks[0]) == name(SLURM) + ".task1"
    assert name(tasks[0], "sim.task11") == "sim.task1"
    assert [name(env, name(env)) for env in tasks] == [name(env) for env in tasks]


def test_htcondors_name_does_not_follow_the_sandbox(tmp_path):
    def condor(sandbox, proc, more=""):
        ad = f'ClusterId = 7\nProcId = {proc}\nIwd = "{sandbox}"\nGlobalJobId = "ap#7.{proc}#1"\n'
        (tmp_path / "ad").write_text(ad + more)
        return name(
            SLURM | {"_CONDOR_JOB_AD": str(tmp_path / "ad"), "_CONDOR_SCRATCH_DIR": sandbox}
        )

    assert condor("/x1", 0) == condor("/x2", 0) != condor("/x1", 1)
    assert condor("/x1", 0, 'OrigIwd = "/a"\nTotalSubmitProcs = 2') == "condor-ap-7-1bca2a8c.task0"


@pytest.mark.parametrize(
    ("written", "origin"),
    [(r'"/a \"b\" c"', rb"/a \"b\" c"), ('"/é=\\"', "/é=\\".encode()), ('"/a\fb"', b"/a")],
)
def test_htcondors_name_keeps_the_folder_as_the_ad_writes_it(tmp_path, written, origin):
    (tmp_path / "ad").write_bytes(f"ClusterId = 7\r\nIwd = {written}\r\n".encode())
    named = name({"_CONDOR_JOB_AD": str(tmp_path / "ad")})
    assert named == f"condor-7-{digest_of(origin).hex()[:8]}"
