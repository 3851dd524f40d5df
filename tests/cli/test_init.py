import os

import pytest

from tests.support.commands import assert_fails, run_daemon_command, succeeded
from tests.support.servers import ThreadServer


@pytest.mark.lengthy
def test_init_makes_a_spool_that_a_daemon_with_no_create_serves(tmp_path, tree):
    (tmp_path / "server.toml").write_text('spool = "spool"\nno_create = true\n')
    config = ("--config", tmp_path / "server.toml")
    assert "made the spool" in succeeded(run_daemon_command("init", *config))
    token = succeeded(run_daemon_command("token", "alice", *config)).strip()
    assert "already" in succeeded(run_daemon_command("init", *config))
    with ThreadServer(tmp_path / "spool", "--no-create") as server:
        assert server.client(token=token).store("sim", [tree({"a": b"1"})]).number == 1
        assert_fails(run_daemon_command("init", *config), 1, "in use")


def test_init_names_a_path_that_cannot_be_a_spool(tmp_path):
    (path := tmp_path / "file").touch()
    assert_fails(run_daemon_command("init", "--spool", path), 1, "make the spool", path)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write in another user's folder")
def test_root_makes_no_spool_that_the_folders_owner_could_not_read(tmp_path):
    (spool := tmp_path / "spool").mkdir()
    os.chown(spool, 5650, 5650)
    assert_fails(run_daemon_command("init", "--spool", spool), 2, "as the owner")
    assert list(spool.iterdir()) == []
