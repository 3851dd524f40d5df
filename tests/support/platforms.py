"""Clients that seem to be on other hosts."""

from contextlib import contextmanager

import pytest

from ckptserver.client.net import dial
from ckptserver.system.platform import this_platform


@contextmanager
def elsewhere(server, owner="alice", source="127.0.0.1", timeout=20, **platform):
    """A client with this platform, which connects from this loopback address."""
    connect = dial._connect

    def connect_from_source(connection, address):
        connection.socket.bind((source, 0))
        connect(connection, address)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dial, "_connect", connect_from_source)
        for key, value in platform.items():
            patch.setitem(this_platform(), key, value)
        with server.client(owner, timeout=timeout) as client:
            yield client
