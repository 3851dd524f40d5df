"""What PBS, LSF and Kubernetes are taken to say, and which of several schedulers counts."""

import re
import signal

import pytest

from ckptserver import Invalid
from ckptserver.runner import schedulers
from ckptserver.runner.schedulers import detect

POD = "KUBERNETES_SERVICE_HOST=198.51.100.1 HOSTNAME=sim-x7k2p"
JOB = f"{POD} CKPT_KUBERNETES_UID=1f CKPT_KUBERNETES_JOB=sim"


def scheduler(variables):
    return detect(dict(pair.split("=") for pair in variables.split()))


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ("PBS_JOBID=17.head.example.org", "pbs-head-17-HASH"),
        ("PBS_JOBID=17", "pbs-17-HASH"),
        ("PBS_JOBID=17[3].head PBS_ARRAY_INDEX=3", "pbs-head-17-HASH.task3"),
        ("PBS_JOBID=17[3].head PBS_ARRAYID=3", "pbs-head-17-HASH.task3"),
        ("LSB_JOBID=17 LSB_JOBINDEX=0", "lsf-17-HASH"),
        ("LSB_JOBID=17 LSB_JOBINDEX=3", "lsf-17-HASH.task3"),
        (JOB, "k8s-sim-HASH"),
        ("CKPT_KUBERNETES_UID=1f JOB_COMPLETION_INDEX=0", "k8s-HASH.task0"),
        (f"{JOB} JOB_COMPLETION_INDEX=4 SLURM_JOB_ID=17", "slurm-17-HASH"),
        (f"{JOB} LSB_JOBID=17", "lsf-17-HASH"),
        ("SLURM_JOB_ID=17 PBS_JOBID=17", "slurm-17-HASH"),  # Slurm can imitate PBS
    ],
)
def test_default_names(variables, name):
    assert re.sub("[0-9a-f]{8}", "HASH", scheduler(variables).job_name(None)) == name


@pytest.mark.parametrize(
    ("job", "requeued", "other"),
    [
        ("PBS_JOBID=17", "PBS_JOBCOOKIE=A1 PBS_QUEUE=long", "PBS_O_WORKDIR=/b"),
        ("LSB_JOBID=17", "LS_JOBPID=9 LSB_RESTART=Y", "LS_SUBCWD=/b"),
        (JOB, "HOSTNAME=sim-b4q9z", "CKPT_KUBERNETES_UID=2e"),
    ],
)
def test_a_requeue_keeps_the_name_and_other_work_gets_another(job, requeued, other):
    first, again, stranger = (scheduler(f"{job} {more}") for more in ("", requeued, other))
    assert first.name == again.name != stranger.name
    assert first.launch != again.launch


@pytest.mark.parametrize(
    "variables",
    [
        "PBS_JOBID=7[2] PBS_ARRAY_INDEX=2",
        "LSB_JOBID=7 LSB_JOBINDEX=2",
        f"{JOB} JOB_COMPLETION_INDEX=2",
    ],
)
def test_a_given_name_gets_only_its_index(variables):
    assert [scheduler(variables).job_name(name) for name in ("a", "a-2")] == ["a.task2", "a-2"]


@pytest.mark.parametrize("variables", [POD, f"{POD} CKPT_KUBERNETES_UID="])
def test_a_pod_is_not_named_after_its_host(variables):
    assert scheduler(variables).job_name("sim") == "sim"
    with pytest.raises(Invalid, match=r"name a JOB.*CKPT_KUBERNETES_UID"):
        scheduler(variables).job_name(None)


@pytest.mark.parametrize(
    ("parents", "kind"),
    [("sh pbs_mom slurmstepd", "pbs"), ("res sbatchd", "lsf"), ("slurmstepd pbs_mom", "slurm")],
)
def test_the_nearest_daemon_decides(monkeypatch, parents, kind):
    monkeypatch.setattr(schedulers, "ancestry", parents.encode().split)
    monkeypatch.setattr(schedulers.durable, "read_file", lambda path: path.split(b"/")[2])
    assert scheduler("SLURM_JOB_ID=1 PBS_JOBID=2 LSB_JOBID=3").name.startswith(kind)


@pytest.mark.parametrize(
    ("variables", "script", "deadlines"),
    [
        ("PBS_JOBID=7", "echo '    kill_delay = 120'", {signal.SIGTERM: 115}),
        ("PBS_JOBID=7", "echo '    enabled = True'", {signal.SIGTERM: 9}),
        ("PBS_JOBID=7", "exit 1", {}),
        ("PBS_JOBID=7 PBS_VERSION=TORQUE-6.1", "echo '    enabled = True'", {}),
        ("LSB_JOBID=7", "echo '  JOB_TERMINATE_INTERVAL = 10'", {signal.SIGINT: 18}),
        ("LSB_JOBID=7", "echo '  JOB_TERMINATE_INTERVAL = '", {}),
    ],
)
def test_the_deadline_fits_what_the_scheduler_says(
    tmp_path, monkeypatch, variables, script, deadlines
):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert scheduler(variables).deadlines() == {}
    for name in ("qstat", "bparams"):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    assert scheduler(variables).deadlines() == deadlines
