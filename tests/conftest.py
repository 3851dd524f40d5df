import itertools
import os
import signal
import socket
from contextlib import ExitStack

import hypothesis
import pytest

from tests.support.proxy import Proxy
from tests.support.servers import ProcessServer, ThreadServer
from tests.support.trees import make_tree

# These hold the assertions that a fast test shares with a slow one.
pytest.register_assert_rewrite(
    "tests.support.condor_wire",
    "tests.support.crash.disk_faults",
    "tests.support.crash.file_systems",
    "tests.support.crash.pending",
    "tests.support.crash.workload",
    "tests.support.crowds",
    "tests.support.job_model",
    "tests.support.restores",
)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would every program that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def own_environment(tmp_path_factory):
    """No test sees the settings or the token of whoever runs it."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("CKPT_", "CKPTSERVER_"))]:
            patch.delenv(name)
        patch.delenv("NOTIFY_SOCKET", raising=False)
        patch.delenv("XDG_CONFIG_HOME", raising=False)
        patch.setenv("CKPT_CONFIG", os.devnull)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def _spools(tmp_path):
    return (tmp_path / f"spool{index or ''}" for index in itertools.count())


@pytest.fixture
def serve(stack, _spools):
    """Starts a daemon with these flags in a thread."""
    return lambda *flags: stack.enter_context(ThreadServer(next(_spools), *flags))


@pytest.fixture
def spawn(stack, _spools):
    """Starts the real `ckptserver` command with these flags."""
    return lambda *flags, **how: stack.enter_context(ProcessServer(next(_spools), *flags, **how))


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def client(server):
    """Alice's client, over TCP."""
    return server.client()


@pytest.fixture
def tree(tmp_path):
    """Makes a new folder of these files, and gives the path that stores its contents."""
    roots = (tmp_path / f"source{index}" for index in itertools.count())
    return lambda files: make_tree(next(roots), files)


@pytest.fixture
def target(tmp_path):
    """A folder to restore into. It does not exist yet."""
    return tmp_path / "target"


@pytest.fixture
def nowhere():
    """The address of a port that is ours, and on which nothing listens."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{sock.getsockname()[1]}"


@pytest.fixture
def proxy(stack):
    """Starts a Proxy in front of a server."""
    return lambda *arguments, **how: stack.enter_context(Proxy(*arguments, **how))
