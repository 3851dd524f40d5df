import os
import subprocess
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def start_cluster(stack, server):
    if not os.environ.get("IN_TEST_NAMESPACES"):
        pytest.skip("`make recipe-test` runs this, in namespaces of its own")

    def start(kind):
        # Not tmp_path, which other users cannot enter. This /run goes with the namespaces.
        root = Path(tempfile.mkdtemp(dir="/run"))
        root.chmod(0o755)
        stack.callback(subprocess.run, ["rm", "-rf", root])
        cluster = stack.enter_context(kind(root, 0, server))
        cluster.start()
        return cluster

    return start
