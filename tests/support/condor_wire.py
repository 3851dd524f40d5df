import pytest
from structlog.testing import capture_logs

from tests.support.shadow import Shadow, own_host


@pytest.fixture(autouse=True)
def no_bug_is_logged():
    """On this wire a bug would look like an ordinary refusal."""
    with capture_logs() as events:
        yield
    assert [each for each in events if each["event"] == "internal-error"] == []


@pytest.fixture
def host():
    return own_host()


@pytest.fixture
def old(serve, host):
    """Starts a daemon that speaks the old wire."""
    return lambda *flags: serve("--condor", host, *flags)


@pytest.fixture
def server(old):
    return old()


@pytest.fixture
def shadow(host):
    return Shadow(host)


@pytest.fixture
def root(server):
    return server.client(token=server.token("root", admin=True))
