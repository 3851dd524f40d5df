"""A job that reads and rewrites a file, killed at random moments."""

import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.commands import running_ckpt

pytestmark = pytest.mark.slow

KILLS = 100
JOB = (sys.executable, Path(__file__).with_name("rewriter.py"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("how", ["commit", "watch", "exit"])
def test_a_job_killed_100_times_always_ends_with_the_undisturbed_result(server, tmp_path, how):
    def attempt(job, folder, seconds):
        """Whether the job finished before its time was up."""
        flags = ["--dir", tmp_path / folder, "--append-only", "trace"]
        flags += ["--watch", "step"] * (how == "watch")
        with running_ckpt(server, "run", job, *flags, "--", *JOB, how) as process:
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                return False
            assert status == 0, process.stderr.read()
            return True

    (plain := tmp_path / "plain").mkdir()
    subprocess.run([*JOB, "plain"], cwd=plain, check=True)
    dice, client, kills, jobs = random.Random(how), server.client(), 0, 0
    began = time.monotonic()
    assert attempt("timed", "timed", None)
    span = time.monotonic() - began

    while kills < KILLS:
        jobs += 1
        job, tries = f"job{jobs}", 0
        # Two folders, so that it resumes both in a fresh one and among its own leavings.
        while not attempt(
            job, f"{job}-{dice.randrange(2)}", dice.uniform(0, span * 0.7 * 1.1**tries)
        ):
            kills, tries = kills + 1, tries + 1
        span *= 1.05 if tries > 4 else 0.8
        client.restore(job, tmp_path / job)
        assert contents(tmp_path / job) == contents(plain), f"{job} differs, after {tries} kills"
    print(f"{how}: {kills} kills of {jobs} jobs")
