import pytest

from tests.support.programs import Runs


@pytest.fixture
def runs(server, tmp_path):
    with Runs(server, tmp_path) as runs:
        yield runs
