"""A real daemon agrees with a small model of the rules of a job, whatever is done to it."""

import pytest

from tests.support.job_model import KEEP, explore


@pytest.mark.lengthy
def test_the_daemon_agrees_with_the_model(serve):
    explore(serve("--keep", KEEP), examples=10, steps=30)
