import pytest

from tests.integrations.htcondor.calls import Starter


@pytest.fixture
def starter(server, tmp_path):
    """Makes a new sandbox, whose job stores on the server as Alice."""
    return lambda via=server, **how: Starter(tmp_path, via.address, server.token(), **how)
