"""The manual's PyTorch example. `make training-test` runs it."""

import re
import subprocess

import pytest

from tests.support.commands import running
from tests.support.manual import ROOT, blocks
from tests.support.programs import ends_with, hear_line
from tests.support.servers import BIN

pytestmark = pytest.mark.slow
STEPS = 4000


@pytest.mark.timeout(600)
def test_evicted_training_ends_with_the_weights_of_undisturbed_training(server, tmp_path):
    def start(job, node):
        env = {"PATH": f"{BIN}:/usr/bin:/bin", "OMP_NUM_THREADS": "1"}
        env |= server.env() | {"SCRATCH": str(tmp_path / node)}
        script = blocks("jobs/run", "sh")[1].replace("run train", f"run {job}")
        return running(
            ["sh", "-c", script, "job", str(STEPS)], env, cwd=ROOT, stdout=subprocess.PIPE
        )

    with start("calm", "calm") as job:
        ends_with(job, 0)
    with start("train", "first") as job:
        hear_line(job, "stored checkpoint")
        job.terminate()
        ends_with(job, 99)
    with start("train", "second") as job:
        ends_with(job, 0)
        assert 0 < int(*re.findall(r"from step (\d+)", job.stdout.read())) < STEPS
    assert (tmp_path / "second/model.pt").read_bytes() == (tmp_path / "calm/model.pt").read_bytes()
