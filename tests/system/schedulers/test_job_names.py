"""Calls, steps and submitted jobs get names of their own under the real schedulers."""

import pytest

pytestmark = pytest.mark.slow

# It saves its argument, and waits in its first run only.
PROGRAM = """\
echo "began $1 $CKPT_JOB $(cat state 2>/dev/null)" >> "$HOME_OF_TEST/reports"
[ -e state ] && exit 0
echo "$1" > state; ckpt commit
[ "$1" = quick ] && exit 0
touch "$HOME_OF_TEST/saved-$1"
while :; do sleep 0.1; done
"""
CALL = 'ckpt run --dir "$(mktemp -d)" -- sh "$HOME_OF_TEST/program"'


def script(cluster, body):
    (cluster.home / "program").write_text(PROGRAM)
    return f"#!/bin/sh\nexport HOME_OF_TEST={cluster.home}\n{body}\n"


def wait_until_saved(cluster, *words):
    cluster.wait(lambda: all((cluster.home / f"saved-{word}").exists() for word in words))


def assert_no_variable_seemed_changed(cluster):
    assert "resumed from checkpoint" in cluster.output()
    assert "environment variables" not in cluster.output()


def assert_each_resumed_its_own(cluster, *words):
    cluster.wait(cluster.is_empty)
    for word in words:
        first, second = (report[2:] for report in cluster.reports() if report[1] == word)
        assert second == [*first, word]
    assert len({report[2] for report in cluster.reports()}) == len(cluster.states())
    assert set(cluster.states()) == {"finished"}
    assert_no_variable_seemed_changed(cluster)


def test_calls_in_a_row_and_steps_at_once_resume_their_own_work(slurm):
    step = f"srun --ntasks=1 --exact {CALL}"
    body = f"{CALL} quick\n{step} a &\n{step} b &\nwait"
    job = slurm.submit("--ntasks=2", script=script(slurm, body))
    wait_until_saved(slurm, "a", "b")
    slurm.call("scontrol", "requeue", job, user="alice")
    assert_each_resumed_its_own(slurm, "a", "b")
    assert (len(slurm.reports()), len(slurm.states())) == (5, 3)


def test_a_job_that_an_array_task_submits_has_its_own_name_and_requeue(slurm):
    (slurm.home / "child.sh").write_text(script(slurm, f"exec {CALL} child"))
    parent = f"sbatch --parsable child.sh > child-id\nexec {CALL} quick"
    job = slurm.submit("--array=1", script=script(slurm, parent))
    wait_until_saved(slurm, "child")
    child = (slurm.home / "child-id").read_text().strip()
    slurm.call("scancel", "--batch", "--signal=USR1", child, user="alice")
    slurm.wait(lambda: len(slurm.reports()) == 3)
    assert_each_resumed_its_own(slurm, "child")
    names = {report[1]: report[2] for report in slurm.reports()}
    assert names["child"] == names["quick"].replace(f"-{job}-", f"-{child}-").removesuffix(".task1")
    assert [slurm.show(each)["Restarts"] for each in (job, child)] == ["0", "1"]


def test_grid_engine_is_not_taken_for_the_slurm_whose_variables_it_inherits(grid):
    # The second call leaves twice, since RESTARTED does not count.
    leaving = "echo ran >> $HOME_OF_TEST/ran; echo x >> n; [ $(wc -l < n) = 3 ] && touch done; :"
    second = f"ckpt run --dir \"$(mktemp -d)\" --done-if done -- sh -c '{leaving}'"
    flags = ("-cwd", "-j", "y", "-r", "y", "-v", "SLURM_JOB_ID=5")
    grid.submit(*flags, script=script(grid, f"{CALL} quick\nexec {second}"))
    grid.wait(grid.is_empty)
    ((_, _, name),) = grid.reports()
    assert name.startswith("alice/sge-")
    assert [job.job for job in grid.client.jobs()] == [name, f"{name}-2"]
    assert (grid.home / "ran").read_text().split() == ["ran"] * 3
    assert grid.states() == ["finished"] * 2
    assert_no_variable_seemed_changed(grid)
