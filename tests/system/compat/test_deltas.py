"""Blocks under a new name stay home only if both sides can do that, and arrive in any case."""

import json

import pytest

from tests.support.trees import MIB, contents, noise
from tests.system.compat.versions import CHECKOUT, Daemon

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("client", "server", "travels"), [("old", "new", 2), ("new", "old", 2), ("new", "new", 0)]
)
def test_a_renamed_file_is_stored_whole(release, tmp_path, tree, target, client, server, travels):
    client, server = ({"old": release, "new": CHECKOUT}[each] for each in (client, server))
    same, model = noise(MIB), noise(2 * MIB, 1)
    with Daemon(server, tmp_path / "spool") as daemon:
        env = {"CKPT_SERVER": daemon.address}
        for step in (100, 200):
            files = {f"checkpoint-{step}/model": model, "same": same}
            stored = json.loads(client.run("ckpt", "store", "sim", tree(files), "--json", env=env))
        release.run("ckpt", "restore", "sim", "--to", target, env=env)
    assert stored["bytes_transferred"] == travels * MIB
    assert contents(target) == files
