"""The manual's job script and checkpoint environment under a real Grid Engine."""

import pytest

pytestmark = pytest.mark.slow


def test_a_job_resumes_after_a_migration(grid):
    job = grid.submit()
    grid.wait_for_run(1)
    grid.call("qmod", "-sj", job)
    grid.assert_resumed_and_finishes()


def test_a_job_that_finishes_during_a_migration_does_not_compute_again(grid):
    grid.allow("finish-when-evicted")
    job = grid.submit()
    grid.wait_for_run(1)
    grid.call("qmod", "-sj", job)
    grid.wait(lambda: "has already finished" in grid.output())
    grid.wait(grid.is_empty)
    assert [words[0] for words in grid.reports()] == ["began", "stopped", "finished"]
    assert grid.states() == ["finished"]


def test_array_tasks_stay_apart(grid):
    job = grid.submit("-t", "1-2")
    for task in (1, 2):
        grid.wait_for_run(1, task)
    grid.call("qmod", "-sj", job)
    grid.assert_resumed_and_finishes(1, 2)


def test_a_job_resumes_after_it_is_rescheduled(grid):
    job = grid.submit()
    grid.wait_for_run(1)
    grid.reschedule(job)
    grid.assert_resumed_and_finishes()


def test_a_job_resumes_after_its_soft_time_limit(grid):
    grid.submit("-l", "s_rt=30")
    grid.assert_resumed_and_finishes()
    assert "got SIGUSR1" in grid.output()


def test_a_deleted_job_is_stored_and_stays_deleted(grid):
    job = grid.submit()
    grid.wait_for_run(1)
    grid.call("qdel", job, user="alice")
    grid.wait(grid.is_empty)
    assert [words[0] for words in grid.reports()] == ["began", "stopped"]
    assert [(each.state, each.run, each.newest) for each in grid.client.jobs()] == [("open", 1, 1)]
