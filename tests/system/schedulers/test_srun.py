"""Slurm's TERM reaches srun and its tasks alike, and srun answers it by killing them."""

import pytest

from tests.support.manual import blocks

pytestmark = pytest.mark.slow
SCRIPT = blocks("jobs/slurm", "sh")[0]


@pytest.mark.parametrize("event", ["requeue", "warning"])
@pytest.mark.parametrize(
    ("saves_on", "flags"), [("TERM", ""), ("USR1", "--save-signal USR1 --watch saved")]
)
def test_two_tasks_that_need_three_seconds_to_save_lose_no_work(slurm, saves_on, flags, event):
    slurm.install_solver("tasks.py")
    script = f"{SCRIPT.replace(' -- ', f' {flags} -- srun ').rstrip()} {saves_on}\n"
    job = slurm.submit("--ntasks=2", script=script)
    for rank in (0, 1):
        slurm.wait_for_run(1, rank)
    if event == "requeue":
        slurm.call("scontrol", "requeue", job, user="alice")
    else:
        slurm.call("scancel", "--batch", "--signal=USR1", job, user="alice")
    for rank in (0, 1):
        slurm.wait_for_run(2, rank)
    slurm.allow("may-finish")
    slurm.wait(slurm.is_empty)
    for rank in (0, 1):
        step = slurm.reports(rank)[1][1]
        stopped = ["stopped", step, "signals", "1"]
        assert slurm.reports(rank) == [["began", "0"], stopped, ["began", step], ["finished"]]
    assert slurm.states() == ["finished"]
