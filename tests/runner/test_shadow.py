"""The scripts of the page on shadows and starters."""

import os
import subprocess
import sys

import pytest

from tests.support.commands import succeeded
from tests.support.manual import ROOT, blocks

COUNT = 'echo x >> steps; echo "$(wc -l < steps)" >> "$OUTSIDE/said"; '


@pytest.fixture
def call(runs):
    admin = {"CKPT_TOKEN": runs.server.token("shadow", admin=True), "TMPDIR": str(runs.root)}
    env = os.environ | runs.server.env() | runs.outside | admin
    return lambda *command: succeeded(
        subprocess.run(command, env=env, capture_output=True, text=True)
    )


def test_the_shadow_resumes_a_killed_job_and_does_not_run_a_finished_one(runs, call):
    script = COUNT + 'case $(wc -l < "$OUTSIDE/said") in 1) exit 85;; 2) kill -KILL $$;; esac'
    command = (sys.executable, ROOT / "examples/shadow.py", "alice/sim", "sh", "-c", script)
    assert "run 2 resumes from 1" in call(*command)
    assert "already finished" in call(*command)
    assert (runs.said(), runs.stored()) == (["1", "2", "2"], {"steps": "x\nx\n"})


@pytest.mark.lengthy
def test_the_starter_script_places_an_evicted_job_again(runs, call):
    script = (
        COUNT
        + """[ $(wc -l < steps) = 2 ] && exit
        trap 'exit 85' TERM; kill $PPID; while :; do sleep 0.02; done"""
    )
    call(
        "sh", "-c", *blocks("jobs/own-scheduler", "sh"), "starter", "alice/sim", "sh", "-c", script
    )
    assert (runs.said(), runs.states()) == (["1", "2"], {"alice/sim": "finished"})
