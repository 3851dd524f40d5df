"""Whatever happens to a job under `ckpt run`, it loses no work in silence."""

import os
import subprocess
import sys

import pytest

from tests.support.manual import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]


def play(histories, seed, *flags, **options):
    command = [sys.executable, "-m", "tests.system.histories", "--histories", str(histories)]
    return subprocess.run([*command, "--seed", str(seed), *flags], cwd=ROOT, text=True, **options)


def test_no_history_loses_an_edit_a_good_checkpoint_or_a_save():
    assert play(os.environ.get("HISTORIES", 20), os.environ.get("SEED", 1)).returncode == 0


@pytest.mark.parametrize(
    ("fault", "words"),
    [("edits", "lost an edit"), ("pruning", "pushed out"), ("silence", "dropped a save")],
)
def test_each_check_of_a_history_catches_a_planted_fault(fault, words):
    result = play(30 if fault == "silence" else 10, 1, "--plant", fault, capture_output=True)
    assert result.returncode == 1
    assert f"FAILED: {words}" in result.stdout, result.stdout + result.stderr
