"""The release's server can be read through fsspec, and says that it cannot copy."""

import fsspec
import pytest

from ckptserver import Client
from tests.support.commands import assert_fails
from tests.support.servers import run_ckpt
from tests.support.spools import put
from tests.system.compat.versions import CHECKOUT, Daemon

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_the_releases_server_is_read_through_fsspec_and_refuses_to_copy(release, tmp_path):
    with Daemon(release, tmp_path / "spool") as daemon:
        token = daemon.admin("token", "alice")
        with Client(daemon.address, token=token) as client:
            put(client, content=b"whole")
            for part in range(2):
                put(client, "ranks", b"%d" % part, part=(part, 2), label="step")
        fs = fsspec.filesystem("ckpt", server=daemon.address, token=token)
        assert fs.cat_file("sim/-/latest/data", 1, 3) == b"ho"
        assert [fs.cat(f"ranks/-/latest:{part}/data") for part in (1, 0)] == [b"1", b"0"]
        assert fs.ls("alice", detail=False) == ["alice/ranks", "alice/sim"]
        assert not fs.exists("sim/-/2")
        fs.invalidate_cache()

        env = {"CKPT_SERVER": daemon.address, "CKPT_TOKEN": token}
        begin = ["run", "fork", "--from", "sim", "--dir", tmp_path / "work", "--", "true"]
        for command in (["cp", "sim", "fork"], begin):
            assert_fails(run_ckpt(*command, env=env), 1, "too old to copy")


def test_the_release_serves_a_copy_and_its_client_runs_on_one(release, tmp_path):
    with Daemon(CHECKOUT, tmp_path / "spool") as daemon:
        token = daemon.admin("token", "alice")
        with Client(daemon.address, token=token) as client:
            put(client, content=b"whole")
            client.copy("sim", "fork")
    with Daemon(release, tmp_path / "spool") as daemon:
        env = {"CKPT_SERVER": daemon.address, "CKPT_TOKEN": token}
        command = ["run", "fork", "--dir", tmp_path / "work", "--", "cat", "data"]
        assert release.run("ckpt", *command, env=env) == "whole"
        assert "run 1" in release.run("ckpt", "history", "fork", env=env)
