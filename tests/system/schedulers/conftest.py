import itertools
import os
import tempfile
from pathlib import Path

import pytest

from tests.system.schedulers.clusters import GridEngine, Slurm

_clusters = itertools.count()


@pytest.fixture
def start_cluster(stack, server):
    if not os.environ.get("IN_TEST_NAMESPACES"):
        pytest.skip("`make scheduler-test` runs this, in namespaces of its own")

    def start(kind):
        # Not tmp_path, which other users cannot enter. This /run goes with the namespaces.
        root = Path(tempfile.mkdtemp(dir="/run"))
        root.chmod(0o755)
        worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
        cluster = stack.enter_context(kind(root, worker * 20 + next(_clusters), server))
        cluster.start()
        return cluster

    return start


@pytest.fixture
def slurm(start_cluster):
    return start_cluster(Slurm)


@pytest.fixture
def grid(start_cluster):
    return start_cluster(GridEngine)
