"""The real daemon is killed at random moments. `make crash-test` cuts its power too."""

import pytest

from tests.support.crash.forking import ForkedServer
from tests.support.crash.volumes import Volume
from tests.support.crash.workload import crash_repeatedly


@pytest.mark.lengthy
def test_kill_9_loses_nothing_acknowledged_and_leaves_nothing_partial(tmp_path):
    server = ForkedServer(tmp_path / "spool")
    crash_repeatedly(server, server.kill, lambda: None, 12, tmp_path)


def test_the_power_is_never_cut_on_a_file_system_that_is_not_ours(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.ioctl", lambda *_: pytest.fail("the guard let it through"))
    with pytest.raises(RuntimeError, match="is not a mount of"):
        Volume(tmp_path, size=0).cut_power(lambda: None)
