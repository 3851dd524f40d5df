"""`make demo`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import succeeded

DEMO = Path(__file__).parents[2] / "examples/demo.py"


@pytest.mark.lengthy
def test_the_killed_job_resumes_and_ends_with_the_undisturbed_result(tmp_path, nowhere):
    env = os.environ | {"TMPDIR": str(tmp_path), "CKPT_SERVER": nowhere, "CKPT_RUN": "99"}
    command = [sys.executable, DEMO, "8000"]
    shown = succeeded(subprocess.run(command, env=env, capture_output=True, text=True))
    assert 3000 <= int(re.search(r"kill -9.*run 2 resumes at step (\d+)", shown, re.S)[1]) < 8000
    undisturbed, resumed = re.findall("the first star ends at (.+)", shown)
    assert resumed == undisturbed
    assert os.listdir(tmp_path) == []
