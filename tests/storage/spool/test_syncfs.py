"""One `syncfs` in place of many fsyncs."""

import errno
import os
from contextlib import ExitStack

import pytest

from ckptserver import CheckpointError
from ckptserver.system.disk import durable, syncfs
from tests.support.crash.calls import SYNCING, intercepted, os_error
from tests.support.trees import contents

FILES = {f"{index:02}": b"%d" % index for index in range(40)}


@pytest.fixture
def suited(monkeypatch):
    monkeypatch.setattr(syncfs, "suits", lambda fd: True)


def test_it_then_asks_each_file_for_errors_and_flushes_last(tmp_path):
    calls = []
    with ExitStack() as stack:
        flags = os.O_CREAT | os.O_WRONLY
        one, two = (stack.enter_context(durable.opened(f"{tmp_path}/{n}", flags)) for n in "12")

        def note(name, call):
            calls.append((name, call.args[0]))
            return call()

        with intercepted([*SYNCING, "sync_file_range"], note):
            syncfs.sync_all([one, two])
    asked = [("sync_file_range", one), ("sync_file_range", two)]
    assert calls == [("syncfs", one), *asked, ("fsync", one)]


@pytest.mark.parametrize("call", [syncfs._sync_file_system, syncfs._raise_write_error])
def test_the_kernels_refusal_is_raised(call):
    with pytest.raises(OSError, match="Bad file descriptor"):
        call(1 << 20)


@pytest.mark.parametrize("failing", ["syncfs", "sync_file_range"])
@pytest.mark.usefixtures("suited")
def test_a_write_error_fails_a_store_and_a_restore(server, tree, target, failing):
    def fail(name, call):
        raise os_error(errno.EIO)

    client = server.client(timeout=0)
    client.store("sim", source := tree(FILES))
    with intercepted([failing], fail):
        with pytest.raises(CheckpointError, match="Input/output error"):
            client.store("sim", source)
        with pytest.raises(CheckpointError, match="Input/output error"):
            client.restore("sim", target)
    assert client.restore("sim", target).number == 1
    assert contents(target) == FILES


@pytest.mark.parametrize(
    ("refused", "number"), [("syncfs", errno.ENOSYS), ("sync_file_range", errno.EPERM)]
)
@pytest.mark.usefixtures("suited")
def test_where_a_sandbox_forbids_it_each_file_is_synced(server, tree, target, refused, number):
    client, synced = server.client(), set()

    def refuse(name, call):
        if name == refused:
            raise os_error(number)
        synced.add(os.fstat(call.args[0]).st_ino)
        return call()

    with intercepted([refused, "fsync"], refuse):
        client.store("sim", tree(FILES))
        client.restore("sim", target)
    assert contents(target) == FILES
    for folder in (server.job_folder("alice/sim") / "000001/files", target):
        assert {(folder / name).stat().st_ino for name in FILES} <= synced


@pytest.mark.parametrize(
    ("dirty", "writeback", "kind", "suits"),
    [
        (1000, 1000, syncfs.EXT4, True),
        (0, 0, syncfs.XFS, True),
        (20_000, 0, syncfs.EXT4, False),
        (10_000, 10_000, syncfs.EXT4, False),
        (0, 0, 0x65735546, False),  # FUSE
    ],
)
def test_it_is_not_used_beside_a_busy_neighbour_or_where_it_may_lie(
    monkeypatch, dirty, writeback, kind, suits
):
    memory = b"Cached:  900000 kB\nDirty:  %d kB\nWriteback:  %d kB\n" % (dirty, writeback)
    monkeypatch.setattr(syncfs, "read_file", lambda path: memory)
    monkeypatch.setattr(syncfs, "kind_of", lambda fd: kind)
    assert syncfs.suits(0) == suits
