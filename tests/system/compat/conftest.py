import os
import shutil

import pytest

from tests.support.commands import program
from tests.support.fleet.engine import BUCKET
from tests.support.fleet.seaweedfs import SeaweedFS
from tests.system.compat.versions import RELEASES


@pytest.fixture(scope="session", params=RELEASES, ids=lambda release: release.name)
def release(request):
    assert request.param.bin.exists(), "the release is not installed; run `make compat-test`"
    return request.param


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    with SeaweedFS(tmp_path_factory.mktemp("engine"), program("weed")) as engine:
        yield engine
    shutil.rmtree(engine.folder)


@pytest.fixture(scope="session")
def new_bucket(engine):
    """Gives the variables that put a daemon on an empty prefix of the engine's bucket."""
    return lambda: engine.env() | {"CKPTSERVER_REMOTE": f"s3://{BUCKET}/{os.urandom(8).hex()}"}
