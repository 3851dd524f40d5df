"""Different work never shares a name, and the same work keeps its own."""

import os
import signal
import tempfile

import pytest

from ckptserver import Superseded
from ckptserver.client.config import load_config
from ckptserver.client.operations import Operations
from ckptserver.model.runs.copies import FINAL
from ckptserver.runner.naming import marker
from ckptserver.runner.naming.namer import Namer
from ckptserver.runner.naming.work import Work
from ckptserver.runner.options import RunOptions
from ckptserver.runner.schedulers import detect, slurm
from ckptserver.runner.workdir.folder import Folder
from ckptserver.runner.workdir.patterns import Patterns
from tests.support.programs import ends_with

pytestmark = pytest.mark.slow

SLURM = {"SLURM_JOB_ID": "7", "SLURM_CLUSTER_NAME": "main", "SLURM_SUBMIT_DIR": "/a"}
REQUEUED = SLURM | {"SLURM_RESTART_COUNT": "1"}
FIRST = "slurm-main-7-1bca2a8c"
SECOND, THIRD = f"{FIRST}-2", f"{FIRST}-3"
TASK = SLURM | {"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "1"}


class Calls:
    """Calls of `ckpt run` in this process, with no program. `warnings` are those of the last."""

    def __init__(self, ops, client, root):
        self.ops, self.client, self.root = ops, client, root

    def namer(self, command, folder=None, env=SLURM, given=None, **files):
        self.folder = self.root / folder if folder else self.root / tempfile.mkdtemp(dir=self.root)
        self.folder.mkdir(exist_ok=True)
        for name, text in files.items():
            (self.folder / name).write_text(text)
        self.warnings, scheduler, where = [], detect(env), str(self.folder)
        options = RunOptions(**dict.fromkeys(RunOptions._fields))._replace(
            job=scheduler.job_name(given),
            given=given,
            folder=where,
            command=command.replace("DIR", where).split(),
            tell=lambda _: None,
            warn=self.warnings.append,
        )
        return Namer(self.ops, options, scheduler, Folder(where, Patterns([], where)))

    def __call__(self, command, *where, then="store", **how):
        namer = self.namer(command, *where, **how)
        name, after = namer.choose()
        if then:
            run = self.ops.start(name, after=after).number
        if then in ("store", "finish"):
            (self.folder / "state").write_text(name)
            meta = {FINAL: "yes"} if then == "finish" else {}
            meta |= namer.note(meta)
            self.client.store(name, f"{self.folder}/.", meta=meta, run=run)
        return name


@pytest.fixture(autouse=True)
def no_real_scontrol(scontrol):
    scontrol("echo Access denied; exit 1")


@pytest.fixture
def call(server, stack, tmp_path, monkeypatch):
    for name, value in server.env().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(marker, "_ROOT", tmp_path)
    # Each call stands for a process that has ended.
    monkeypatch.setattr(marker.fcntl, "flock", lambda fd, _: stack.callback(os.close, fd))
    ops = Operations(load_config(None))
    stack.callback(ops.close)
    return Calls(ops, server.client(), tmp_path)


def test_two_calls_at_once_both_run_and_each_resumes_its_own_work(runs):
    def both(env, *order):
        script = "say {0} $(cat state); echo {0} > state; ckpt commit; say saved; await {1}; exit 1"
        how, gate = {"job": None, "env": env}, "go$SLURM_RESTART_COUNT"
        times = runs.said().count("saved") + 2
        started = [
            runs.start(script.format(each, gate), folder=runs.root / f"{each}{times}", **how)
            for each in order
        ]
        runs.hear("saved", times)
        runs.allow("go" + env.get("SLURM_RESTART_COUNT", ""))
        assert all("is taken to be" not in ends_with(each, 1) for each in started)

    both(SLURM, "a", "b")
    both(REQUEUED, "b", "a")
    assert sorted(set(runs.said()) - {"saved"}) == ["a", "a a", "b", "b b"]
    assert set(runs.states()) == {f"alice/{FIRST}", f"alice/{SECOND}"}


def test_the_second_call_of_a_loop_runs_on_its_own_input(runs):
    runs.folder.mkdir()
    for text in "12":
        (runs.folder / "input").write_text(text)
        runs.run("cp input result", job=None, env=SLURM)
    assert [runs.stored(job)["result"] for job in (FIRST, SECOND)] == ["1", "2"]


@pytest.mark.parametrize("ending", ["start", "store", "finish"])
@pytest.mark.parametrize(
    "calls",
    [
        [("solve 1", None, {}), ("solve 2", None, {})],
        [("solve 1", "w", {}), ("solve 2", "w", {})],
        [("solve", "a", {"input": "1"}), ("solve", "b", {"input": "2"})],
        [("solve DIR/input", None, {"input": "1"}), ("solve DIR/input", None, {"input": "2"})],
        [("solve", "w", {"input": "1"}), ("solve", "w", {"input": "2"})],
    ],
)
def test_different_calls_keep_their_names_through_a_requeue_in_any_order(call, calls, ending):
    (one, here, first), (other, there, second) = calls
    assert call(one, here, then="finish", **first) == FIRST
    assert call(other, there, then=ending, **second) == SECOND
    assert call.warnings == []
    assert call(other, there, env=REQUEUED, then=None, **second) == SECOND
    assert call(one, here, env=REQUEUED, then=None, **first) == FIRST
    assert call("solve 3", env=REQUEUED) == THIRD


def test_a_call_that_stored_nothing_does_not_pass_its_name_on(call):
    assert [call("a", then="start"), call("b"), call("a", then="start")] == [FIRST, SECOND, FIRST]
    assert [call(each, env=REQUEUED) for each in "ab"] == [FIRST, SECOND]


def test_calls_that_nothing_but_their_order_tells_apart_keep_it_and_are_warned(call):
    assert [call("solve", then=then) for then in ("finish", "store")] == [FIRST, SECOND]
    assert call("solve", env=REQUEUED, then=None) == FIRST
    assert "only their order tells" in call.warnings[0]
    assert call("solve", env=REQUEUED) == SECOND


def test_the_environment_tells_calls_apart(call, monkeypatch):
    for env, seeds in ((SLURM, "12"), (REQUEUED, "21")):
        for seed in seeds:
            monkeypatch.setenv("SEED", seed)
            assert call("solve", env=env) == {"1": FIRST, "2": SECOND}[seed]


@pytest.mark.parametrize(
    ("before", "after", "warned"),
    [
        ("solve DIR/x", "solve DIR/x", False),
        ("solve --tmp=/scratch/tmp.AbCdEfGh12/x", "solve --tmp=/scratch/tmp.zYxWvUtS98/x", False),
        ("solve /scratch/node1/x", "solve /scratch/node2/x", True),
        ("solve", "solve --resume", True),
    ],
)
def test_a_job_keeps_its_name_when_its_command_follows_the_requeue(call, before, after, warned):
    assert call(before) == call(after, env=REQUEUED) == FIRST
    assert bool(call.warnings) == warned


def test_two_calls_are_found_again_with_other_temporary_paths(call):
    assert [call("a /tmp/x1", then="finish"), call("b /tmp/x2")] == [FIRST, SECOND]
    assert call("a /tmp/y1", env=REQUEUED, then=None) == FIRST
    assert call("b /tmp/y2", env=REQUEUED) == SECOND


def test_a_finished_call_is_repeated_only_if_its_folder_has_changed(call):
    assert call("solve", "w", then="finish") == call("solve", "w", then=None) == FIRST
    assert "the very same call" in call.warnings[0]
    assert call("solve", "w", more="input") == SECOND


def test_a_script_that_tries_again_resumes(call):
    assert call("solve", "w", input="1") == call("solve", "w") == FIRST
    assert call.warnings == []


def test_a_retry_with_other_arguments_resumes_and_is_found_after_a_requeue(call):
    assert call("sim", "w") == call("sim --resume", "w") == FIRST
    assert "had other arguments" in call.warnings[0]
    assert call("sim", "w", env=REQUEUED) == call("sim --resume", "w", env=REQUEUED) == FIRST


@pytest.mark.parametrize(
    ("command", "folder", "text"),
    [("sim --resume", "fresh", "1"), ("plot", "w", "1"), ("sim --resume", "w", "2")],
)
def test_an_unfinished_job_is_never_passed_over_in_silence(call, command, folder, text):
    assert [call("sim", "w", input="1"), call(command, folder, input=text)] == [FIRST, SECOND]
    assert f"does not resume {FIRST}," in call.warnings[0]


def test_a_job_that_a_retry_finished_is_not_passed_over_in_silence(call):
    assert call("sim", "w") == call("sim --resume", "w", then="finish") == FIRST
    assert call("sim", "w", env=REQUEUED) == SECOND
    assert f"does not resume {FIRST}," in call.warnings[0]


def test_a_call_with_other_arguments_does_not_replace_a_live_one(runs):
    first = runs.start("echo 1 > a; ckpt commit; say saved; await go", job=None, env=SLURM)
    runs.hear("saved")
    assert "is in use by another" in runs.run("true", job=None, env=SLURM, status=1)
    runs.allow("go")
    ends_with(first, 0)


@pytest.mark.parametrize(
    ("ending", "env"), [("finish", REQUEUED), ("store", REQUEUED), ("store", SLURM)]
)
@pytest.mark.parametrize("variable", ["SEED", "SLURMD_NODENAME", "QUEUE", "CUDA_VISIBLE_DEVICES"])
def test_another_environment_is_warned_of_unless_the_scheduler_made_it(
    call, monkeypatch, ending, env, variable
):
    monkeypatch.setenv(variable, "1")
    call("solve", "w", then=ending)
    monkeypatch.setenv(variable, "2")
    assert call("solve", "w", env=env, then=None) == FIRST
    assert ["environment" in each for each in call.warnings] == [True] * (variable == "SEED")


def test_a_call_finds_its_own_seed_when_the_script_skips_an_earlier_one(call, monkeypatch):
    for seed in "12":
        monkeypatch.setenv("SEED", seed)
        call("solve", "w", then="finish")
    (call.folder / "state").unlink()
    assert (call("solve", "w", env=REQUEUED, then=None), call.warnings) == (SECOND, [])


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.setattr(marker, "_ROOT", tmp_path)
    return Work.of(["solve"], Folder(str(tmp_path), Patterns([], str(tmp_path))), "launch")


def test_old_markers_are_removed_unless_they_are_held(work, tmp_path):
    marker.Marker("held").hold(work)
    (held,) = tmp_path.glob("ckpt-run-*/*")
    old, recent = held.with_name("old"), held.with_name("recent")
    old.touch()
    recent.touch()
    for path in (held, old):
        os.utime(path, (0, 0))
    marker.Marker("next").hold(work)
    assert [path.exists() for path in (held, old, recent)] == [True, False, True]


@pytest.mark.parametrize("kind", ["open", "link", "file", "foreign"])
def test_markers_work_when_their_folders_name_is_taken(work, tmp_path, kind):
    usual, bait = tmp_path / f"ckpt-run-{os.geteuid()}", tmp_path / "bait"
    bait.mkdir(0o700)
    (bait / marker.Marker("job")._name).write_text(work._replace(command="other").text())
    if kind == "link":
        usual.symlink_to(bait)
    elif kind == "file":
        usual.touch()
    elif kind == "open":
        bait.rename(usual).chmod(0o777)
    elif os.geteuid() == 0:
        os.chown(bait.rename(usual), 1, 1)
    else:
        pytest.skip("only root can give a folder away")
    assert marker.Marker("job").read() is None
    assert [marker.Marker("job").hold(work) for _ in range(2)] == [True, False]
    usual.rename(tmp_path / "gone")
    marker._private_folder.cache_clear()
    assert marker.Marker("job").read() == work


def test_an_id_that_is_given_again_is_a_new_job_for_good(call):
    old, new = ({"SLURM_JOB_START_TIME": time} for time in ("100", "200"))
    assert call("solve", "w", env=SLURM | old, then="finish") == FIRST
    assert call("solve", "w", env=SLURM | new) == call("solve", "w", env=REQUEUED | new) == SECOND


def test_a_removed_job_does_not_hide_the_later_ones(call):
    assert [call(each) for each in "abc"] == [FIRST, SECOND, THIRD]
    for job in (FIRST, SECOND):
        call.client.remove(job)
    assert call("c", env=REQUEUED) == THIRD


def test_of_two_hosts_that_choose_one_name_the_later_is_refused_and_chooses_again(call):
    late = call.namer("b")
    name, after = late.choose()
    run = call.client.start(name)
    with pytest.raises(Superseded):
        call.ops.start(name, after=after)
    assert (late.choose()[0], call.client.jobs()[0].run) == (SECOND, run.number)


def test_the_releases_checkpoint_goes_to_the_first_call_only(call, tree):
    call.client.store(FIRST, tree({"state": b"1"}))
    assert call("a", env=REQUEUED, then="start") == FIRST
    assert "do not say which command" in call.warnings[0]
    assert call("b", env=REQUEUED) == SECOND


def test_a_federated_job_keeps_its_name_on_another_cluster(call):
    for number, kept in ((8, False), ((3 << 26) + 8, True)):
        name = call("solve", env=SLURM | {"SLURM_JOB_ID": str(number)})
        moved = REQUEUED | {"SLURM_JOB_ID": str(number), "SLURM_CLUSTER_NAME": "far-away"}
        assert (call("solve", env=moved) == name) == kept


@pytest.mark.parametrize(
    ("variables", "given", "name"),
    [
        ("PBS_ARRAY_INDEX=0", "sim", "sim.task0"),
        ("PBS_ARRAYID=2", "sim.task1", "sim.task2"),
        ("LSB_JOBINDEX=2", "sim", "sim.task2"),
        ("LSB_JOBINDEX=0", "sim.task2", "sim.task2"),
        ("JOB_COMPLETION_INDEX=0", "sim", "sim.task0"),
        ("AWS_BATCH_JOB_ARRAY_INDEX=2", "sim", "sim.task2"),
        ("OAR_ARRAY_INDEX=1", "sim.task2", "sim"),
        ("OAR_ARRAY_INDEX=2", "sim", "sim.task2"),
        ("CLOUD_RUN_TASK_INDEX=0 CLOUD_RUN_TASK_COUNT=1", "sim", "sim"),
        ("PBS_ARRAY_INDEX=2", "sim-002", "sim-002"),
        ("PBS_ARRAY_INDEX=2", "sim-2-3", "sim-2-3.task2"),
        ("PBS_ARRAY_INDEX=2 PMI_RANK=1 PMI_SIZE=2", "sim", "sim.task2.rank1"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0", "sim", "sim"),
        ("SLURM_JOB_ID=7 SLURM_ARRAY_TASK_ID=2 PBS_ARRAYID=2", "sim-2", "sim-2.task2"),
        ("SLURM_JOB_ID=7 SLURM_ARRAY_TASK_ID=2 FLUX_JOB_CC=5", "s.task1.task1", "s.task2.task5"),
        ("SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 PMI_RANK=5", "sim", "sim.rank5"),
        ("SLURM_JOB_ID=7 _CONDOR_JOB_AD=/absent/ad", None, "slurm-7-"),
    ],
)
def test_indexes_are_part_of_the_name(variables, given, name):
    made = detect(dict(pair.split("=") for pair in variables.split())).job_name(given)
    assert made == name if given else made.startswith(name)


def test_a_pilots_index_is_not_the_jobs(tmp_path):
    (tmp_path / "ad").write_text("ClusterId = 7\n")
    env = TASK | {"_CONDOR_JOB_AD": str(tmp_path / "ad"), "JOB_COMPLETION_INDEX": "4"}
    assert detect(env).job_name("sim") == "sim"


def test_a_task_is_told_how_to_take_over_the_checkpoint_of_its_shared_name(runs, tree):
    runs.client.store("sim", f"{tree({'step': b'5'})}/.")
    env = {"PBS_ARRAY_INDEX": "2"}
    cure = runs.run("exit 1", env=env, status=1).split("stop it and run `")[1].split("`")[0]
    runs.run(f"unset CKPT_RUN; {cure}", job="shell", folder=runs.root / "shell")
    assert "earlier release" not in runs.run("say $(cat step)", env=env)
    assert runs.said() == ["5"]


def test_a_named_job_may_change_its_command_but_is_warned_of_anothers_results(runs):
    runs.run("echo 1 > step; ckpt commit; exit 1", status=1)
    assert "another command" not in runs.run("say $(cat step)")
    assert "finished by another command" in runs.run("say other", "--quiet")
    assert runs.said() == ["1"]


def test_a_submitted_job_does_not_commit_its_parents_folder(runs):
    script = "echo 1 > a; SLURM_JOB_ID=8 ckpt commit; say $?; SLURM_JOB_ID= ckpt commit"
    said = runs.run(f"{script}; SLURM_JOB_ID=8 ckpt start other; exit 1", env=SLURM, status=1)
    assert "only inherited" in said
    assert "set CKPT_JOB to alice/other" in said
    assert (runs.said(), runs.numbers()) == (["2"], [1])


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    """Sets a stand-in's script, in which `$n` counts its calls, and returns a reader of those."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "pauses", lambda *_, **__: iter(lambda: 0.01, None))
    log = tmp_path / "calls"

    def install(script, shown="JobId=7"):
        (tmp_path / "scontrol").write_text(
            f'#!/bin/sh\necho "$*" >> {log}; n=$(wc -l < {log})\n{script}\n'
            f'echo "{shown} UserId=a JobState=${{state:-RUNNING}} Restarts=${{restarts:-0}}"'
        )
        (tmp_path / "scontrol").chmod(0o755)
        return lambda: log.read_text().splitlines()

    return install


@pytest.mark.parametrize(
    ("shown", "name", "requeued"),
    [
        ("JobId=9", "slurm-main-9-1bca2a8c", "9"),
        ("JobId=9 ArrayJobId=7 ArrayTaskId=1", f"{FIRST}.task1", "7_1"),
    ],
)
def test_slurm_is_asked_whether_an_arrays_variables_are_inherited(
    call, scontrol, shown, name, requeued
):
    calls = scontrol("[ $n = 1 ] && exit 1", shown)
    assert call("solve", env=TASK) == name
    detect(TASK).requeue(lambda: 60)
    assert calls()[-1] == f"requeue {requeued}"
    scontrol("echo Access denied; exit 1")
    assert call("solve", env=TASK | {"SLURM_RESTART_COUNT": "1"}) == name


@pytest.mark.parametrize(
    ("script", "left", "said", "requeues"),
    [
        ("[ $n -lt 4 ] && exit 1", 60, "requeued Slurm job 7", 1),
        ("[ $n = 1 ] && exit 1", 0, "requeued Slurm job 7", 1),
        ("[ $n = 2 ] && exit 1", None, "requeued Slurm job 7", 2),
        ("[ $n = 1 ] && exec sleep 60", 60, "requeued Slurm job 7", 1),
        ("[ $n = 2 ] && exit 1; [ $n = 3 ] && restarts=1", 60, "Slurm has requeued", 1),
        ("[ $n = 1 ] && exit 1; state=COMPLETING", 60, "was cancelled", 0),
        ("[ $1 = requeue ] && echo It is presently disabled && exit 1", 60, "cannot requeue", 1),
    ],
)
def test_scontrol_is_tried_until_the_deadline(scontrol, monkeypatch, script, left, said, requeues):
    if "sleep" in script:
        monkeypatch.setattr(slurm, "_LONGEST_CALL", 0.5)
    calls = scontrol(script)
    outcome = detect(SLURM).requeue(lambda: left)
    assert said in outcome.sentence
    assert outcome.status == (128 + signal.SIGTERM if "cancelled" in said else 99)
    assert calls().count("requeue 7") == requeues


def test_one_failure_of_scontrol_does_not_hide_an_eviction(scontrol):
    scontrol("[ $n = 1 ] && exit 1; state=COMPLETING")
    assert detect(SLURM).is_evicting()
