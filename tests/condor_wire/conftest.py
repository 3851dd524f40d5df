import pytest

from tests.support.shadow import Shadow, own_host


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
