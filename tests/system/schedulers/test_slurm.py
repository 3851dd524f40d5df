"""The manual's job script under a real Slurm."""

import re

import pytest

from tests.support.manual import blocks

pytestmark = pytest.mark.slow
(SCRIPT,) = blocks("jobs/slurm", "sh")


def test_a_job_resumes_after_its_time_limit_with_no_warning(slurm):
    script = re.sub(r"#SBATCH --signal.*\n| --deadline \w+", "", SCRIPT)
    job = slurm.submit("--time=1", script=script)
    slurm.assert_resumed_and_finishes()
    assert "DUE TO TIME LIMIT" in slurm.output()
    assert slurm.show(job)["JobState"] == "COMPLETED"


def test_a_job_resumes_after_the_warning_before_its_time_limit(slurm):
    job = slurm.submit("--time=10")
    slurm.wait_for_run(1)
    slurm.call("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    slurm.wait(lambda: slurm.show(job)["Restarts"] == "1")
    slurm.call("scontrol", "update", f"JobId={job}", "TimeLimit=10")
    slurm.assert_resumed_and_finishes()
    assert "got SIGUSR1" in slurm.output()


def test_a_job_resumes_after_a_requeue(slurm):
    job = slurm.submit("--job-name=JobState=x Restarts=9")
    slurm.wait_for_run(1)
    slurm.call("scontrol", "requeue", job, user="alice")
    slurm.assert_resumed_and_finishes()
    assert slurm.show(job)["Restarts"] == "1"


def test_a_job_resumes_after_preemption(slurm):
    slurm.submit()
    slurm.wait_for_run(1)
    slurm.call("sbatch", "-p", "urgent", "-c", "4", "--wrap", "true", user="bob")
    slurm.assert_resumed_and_finishes()
    assert "DUE TO PREEMPTION" in slurm.output()


def test_a_step_that_alone_hears_of_a_preemption_does_not_finish_its_job(slurm):
    slurm.submit("-p", "graceful", script=SCRIPT.replace(" -- ", " -- srun "))
    slurm.wait_for_run(1)
    slurm.call("sbatch", "-p", "urgent", "-c", "4", "--wrap", "true", user="bob")
    slurm.assert_resumed_and_finishes()


def test_a_cancelled_job_stays_cancelled_and_its_name_resumes_it(slurm):
    job = slurm.submit()
    slurm.wait_for_run(1)
    slurm.call("scancel", job, user="alice")
    slurm.wait(lambda: slurm.show(job)["JobState"] not in ("RUNNING", "COMPLETING"))
    assert (slurm.show(job)["JobState"], slurm.show(job)["Restarts"]) == ("CANCELLED", "0")
    (name,) = re.findall(r"was cancelled.*`ckpt run (\S+) ", slurm.output())
    slurm.submit(script=SCRIPT.replace("ckpt run", f"ckpt run {name}"))
    slurm.assert_resumed_and_finishes()


@pytest.mark.parametrize("name", ["", "sweep"])
def test_array_tasks_stay_apart_and_each_requeues_only_itself(slurm, name):
    job = slurm.submit("--array=1-3", script=SCRIPT.replace("ckpt run", f"ckpt run {name}"))
    for task in (1, 2, 3):
        slurm.wait_for_run(1, task)
    # The last task has the array's own id.
    slurm.call("scancel", "--batch", "--signal=USR1", f"{job}_3", user="alice")
    slurm.wait(lambda: "the job is unfinished" in slurm.output())
    assert [slurm.show(f"{job}_{task}")["Restarts"] for task in (1, 2, 3)] == ["0", "0", "1"]
    slurm.call("scontrol", "requeue", f"{job}_1,{job}_2", user="alice")
    slurm.assert_resumed_and_finishes(1, 2, 3)
    for each in slurm.client.jobs():
        with slurm.client.checkpoint(each.job) as saved:
            assert saved.open("result").read().decode() == f"task {each.job[-1]}"


def test_munge_lets_the_owners_job_in_with_no_token_and_no_one_elses(slurm, serve, proxy):
    server = serve("--munge", "--munge-socket", slurm.munge_socket)
    slurm.client = server.client()
    # Through a proxy, as from another node: the server's own port would lead to its local socket.
    env = {"CKPT_SERVER": proxy(server).address, "CKPT_MUNGE_SOCKET": str(slurm.munge_socket)}
    env["CKPT_SERVER_USER"] = "root"
    job = slurm.submit(script=SCRIPT.replace("ckpt run", "ckpt run sim"), env=env)
    slurm.wait_for_run(1)
    bobs = slurm.submit(
        script=SCRIPT.replace("ckpt run", "ckpt run alice/sim"), user="bob", env=env
    )
    slurm.wait(lambda: slurm.show(bobs)["JobState"] == "FAILED")
    assert slurm.show(bobs)["ExitCode"] == "5:0"
    assert "not yours" in slurm.output()
    slurm.call("scontrol", "requeue", job, user="alice")
    slurm.assert_resumed_and_finishes()
    assert [each.job for each in slurm.client.jobs()] == ["alice/sim"]
