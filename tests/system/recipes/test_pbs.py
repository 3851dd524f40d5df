"""The manual's scripts under a real OpenPBS."""

import re

import pytest

from tests.support.manual import blocks
from tests.system.recipes.clusters import OpenPBS

pytestmark = pytest.mark.slow


@pytest.fixture
def pbs(start_cluster):
    return start_cluster(OpenPBS)


def test_the_tasks_of_an_array_resume_after_qrerun_which_only_an_operator_may_call(pbs):
    pbs.manage("set queue workq kill_delay = 100")
    array = pbs.submit("-J", "1-2")
    for task in "12":
        pbs.wait_for_run(1, task)
        job = array.replace("[]", f"[{task}]")
        assert "Unauthorized" in pbs.attempt("qrerun", job, user="alice").stderr
        pbs.call("qrerun", job)
    pbs.assert_resumed_and_finishes("1", "2")
    assert re.fullmatch(r"(pbs-head-0-\w{8})\.task1 \1\.task2", " ".join(pbs.names()))
    assert "taken to be" not in pbs.output()


def test_a_preempted_job_resumes(pbs):
    pbs.manage(
        "set sched preempt_order = R",
        "set queue workq kill_delay = 100",
        "create queue urgent queue_type = e, enabled = true, started = true, priority = 200",
    )
    pbs.submit()
    pbs.wait_for_run(1)
    pbs.as_alice("qsub", "-q", "urgent", "-l", "ncpus=4", "--", "/bin/true")
    pbs.assert_resumed_and_finishes()
    assert re.search(r"has 1m 3\ds to stop", pbs.output())


def test_a_deleted_job_stays_deleted_and_a_new_one_resumes_it_by_name(pbs):
    pbs.add_hook()
    job = pbs.submit("-v", "MAX_RUNS=5")
    pbs.wait_for_run(1)
    pbs.as_alice("qdel", job)
    pbs.wait(pbs.is_empty)
    assert [words[0] for words in pbs.reports()] == ["began", "stopped"]
    assert re.search(r"has [89](\.\d+)?s to stop", pbs.output())
    pbs.submit(job=pbs.names()[0])
    pbs.assert_resumed_and_finishes()


def test_a_chain_goes_past_the_time_limit(pbs):
    pbs.manage("set queue workq kill_delay = 100")
    pbs.write_script("sim")
    pbs.as_alice("sh", "-ec", blocks("jobs/pbs", "sh")[1])
    pbs.wait_for_run(1)
    pbs.call("qalter", "-l", "walltime=1", "0")
    pbs.assert_resumed_and_finishes()
    assert "walltime" in pbs.output()


def test_the_hook_requeues_at_the_time_limit_and_at_99_but_only_as_often_as_asked(pbs):
    pbs.add_hook()
    for flags, script in {
        ("-v", "MAX_RUNS=2", "-l", "walltime=1"): "echo limit >> $0; sleep 200",
        ("-v", "MAX_RUNS=3"): "echo 99 >> $0; exit 99",
        ("-v", "MAX_RUNS=4"): "echo failed >> $0; exit 1",
        (): "echo unasked >> $0; exit 99",
    }.items():
        pbs.as_alice("qsub", *flags, "--", "/bin/sh", "-c", script, pbs.home / "runs")
    pbs.wait(pbs.is_empty)
    runs = sorted((pbs.home / "runs").read_text().split())
    assert runs == ["99"] * 3 + ["failed"] + ["limit"] * 2 + ["unasked"]


def test_the_hook_does_not_revive_a_job_that_is_deleted_at_its_time_limit(pbs):
    pbs.manage("set queue workq kill_delay = 100")
    pbs.add_hook()
    script = "cd $0; trap 'echo TERM >> reports' TERM; echo began >> reports\n"
    script += "until [ -e may-finish ]; do sleep 0.1; done"
    (pbs.home / "slow").write_text(script.replace("$0", str(pbs.home)))
    job = pbs.as_alice("qsub", "-v", "MAX_RUNS=5", "-l", "walltime=1", "slow")
    pbs.wait(lambda: ["TERM"] in pbs.reports())
    pbs.as_alice("qdel", job)
    pbs.allow("may-finish")
    pbs.wait(pbs.is_empty)
    assert pbs.reports().count(["began"]) == 1
