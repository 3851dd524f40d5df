"""MUNGE where there is no munged. `make munge-test` has a real one."""

import pytest

from ckptserver import CheckpointError
from ckptserver.system import munge


def test_ckpt_loads_nothing_of_it_unless_the_server_offers_it(server, proxy):
    result = server.ckpt("ls", owner=None, via=proxy(server), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 5
    assert "client.net.dial" in result.stderr
    assert "munge" not in result.stderr


def test_without_the_library_the_daemon_refuses_the_flag(serve, monkeypatch):
    monkeypatch.setattr(munge, "_LIBRARY", "libmunge-absent.so")
    munge.library.cache_clear()
    with pytest.raises(CheckpointError, match="--munge cannot work"):
        serve("--munge")
