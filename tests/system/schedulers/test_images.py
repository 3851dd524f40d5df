"""The manual's job scripts with `--image`, for a program that has no checkpoint code."""

import pwd
import re
import shutil
from pathlib import Path

import pytest

from tests.support.manual import blocks

pytestmark = pytest.mark.slow
COMMANDS = {"criu": "criu", "dmtcp": "dmtcp_launch"}


@pytest.fixture(params=COMMANDS)
def engine(request):
    if not shutil.which(COMMANDS[request.param]):
        pytest.skip(f"{COMMANDS[request.param]} is not on the PATH")
    return request.param


def submit(cluster, page, engine):
    cluster.env["PATH"] += f":{Path(shutil.which(COMMANDS[engine])).parent}"
    cluster.install_solver("counter.py")
    script = re.sub(r" --done-if \w+", "", blocks(page, "sh")[0])
    job = cluster.submit(script=script.replace(" -- ", f" --image {engine} -- "))
    cluster.wait(lambda: "step 3 " in cluster.output())
    return job


def assert_goes_on_from_its_last_step(cluster):
    cluster.wait(lambda: "step" in cluster.output().partition("resumed from checkpoint 1")[2])
    cluster.allow("may-finish")
    cluster.wait(cluster.is_empty)
    (job,) = cluster.client.jobs()
    assert (job.state, job.run) == ("finished", 2)
    with cluster.client.checkpoint(job.job) as saved:
        last, total = (int(saved.open(name).read()) for name in ("result", "total"))
    steps = re.findall(rf"step (\d+) of user {pwd.getpwnam('alice').pw_uid}\n", cluster.output())
    assert list(map(int, steps)) == list(range(1, last + 1))
    assert total == sum(range(last + 1))
    assert "warning" not in cluster.output()


def test_an_image_carries_a_job_through_a_requeue_by_slurm(slurm, engine):
    job = submit(slurm, "jobs/slurm", engine)
    slurm.call("scontrol", "requeue", job, user="alice")
    assert_goes_on_from_its_last_step(slurm)
    assert slurm.show(job)["JobState"] == "COMPLETED"


def test_an_image_carries_a_job_through_a_migration_by_grid_engine(grid, engine):
    job = submit(grid, "jobs/grid-engine", engine)
    grid.call("qmod", "-sj", job)
    assert_goes_on_from_its_last_step(grid)


def test_an_image_is_taken_although_grid_engine_sends_usr2_to_every_process(grid, engine):
    grid.reschedule(submit(grid, "jobs/grid-engine", engine))
    assert_goes_on_from_its_last_step(grid)
    assert "got SIGUSR2" in grid.output()
