"""What the tests of deploy/ share."""

import os
import subprocess

import pytest

from tests.support.commands import program
from tests.support.manual import ROOT

DEPLOY = ROOT / "deploy"
PREPARED = ROOT / "build" / "deploy"

needs_containers = pytest.mark.skipif(
    not os.environ.get("CI") and (os.geteuid() != 0 or not (PREPARED / "ready").exists()),
    reason="run `make deploy-test` as root",
)


def run(name, *arguments, check=True, **options):
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **{"timeout": 300} | options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
