"""A real daemon agrees with the model of a job over many long histories."""

import pytest

from tests.support.job_model import KEEP, explore


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_daemon_agrees_with_the_model_at_length(serve, capsys):
    histories = explore(serve("--keep", KEEP), examples=120, steps=50)
    with capsys.disabled():
        print(f"\n{histories} histories agreed")
