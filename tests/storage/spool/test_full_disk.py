"""A full disk and a refusal of O_DIRECT, as injected faults. `make crash-test` has real ones."""

import errno
import fcntl
import os

import pytest

from tests.support.crash.calls import intercepted, os_error
from tests.support.crash.file_systems import FILES, check_store_delta_and_restore
from tests.support.servers import eventually


def test_rm_gets_its_room_from_the_ballast(server, client, tree):
    client.store("sim", tree(FILES))
    pieces = len(os.listdir(server.spool / "ballast"))
    room = False

    def full_disk(name, call):
        nonlocal room
        path = os.readlink(f"/proc/self/fd/{call.args[0]}")
        # A journal lends freed blocks again only after its next commit.
        if name == "fsync" and path.endswith("/ballast"):
            room = len(os.listdir(path)) < pieces
        if name == "write" and path.startswith(str(server.spool)) and not room:
            raise os_error(errno.ENOSPC)
        return call()

    with pytest.MonkeyPatch.context() as patch, intercepted(["write", "fsync"], full_disk):
        patch.setattr(server.daemon.spool.ballast, "refill", lambda: None)
        client.remove("sim")
    assert client.jobs() == []
    eventually(lambda: len(os.listdir(server.spool / "ballast")) == pieces)


@pytest.mark.parametrize("refused", ["when asked for", "when used"])
def test_a_refusal_of_o_direct_is_no_error(client, tree, target, monkeypatch, refused):
    real, direct, refusals = fcntl.fcntl, set(), []

    def set_flags(fd, command, flags=0):
        if command != fcntl.F_SETFL:
            return real(fd, command, flags)
        if flags & os.O_DIRECT and refused == "when asked for":
            refusals.append(fd)
            raise os_error(errno.EINVAL)
        (direct.add if flags & os.O_DIRECT else direct.discard)(fd)
        return real(fd, command, flags & ~os.O_DIRECT)

    def transfer(name, call):
        if call.args[0] in direct:
            refusals.append(call.args[0])
            raise os_error(errno.EINVAL)
        return call()

    monkeypatch.setattr(fcntl, "fcntl", set_flags)
    with intercepted(["pwritev", "pwrite", "preadv"], transfer):
        check_store_delta_and_restore(client, tree, target)
    assert refusals
