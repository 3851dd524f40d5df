"""Real file systems that are full, or that refuse O_DIRECT."""

import itertools
import os
from contextlib import ExitStack, suppress

import pytest

from ckptserver import NoSpace
from tests.support.crash.file_systems import FILES, check_store_delta_and_restore
from tests.support.crash.volumes import Volume, run
from tests.support.servers import ThreadServer, eventually
from tests.support.trees import MIB, contents, make_tree, noise


def fill(folder):
    """To the last block, or to the last inode."""
    folder.mkdir()
    names = itertools.count()
    for size in (MIB, 4096, 4096):
        with suppress(OSError):
            while True:
                with open(folder / str(next(names)), "wb") as file:
                    os.posix_fallocate(file.fileno(), 0, size)
        os.sync()
    with pytest.raises(OSError, match="No space"):
        (folder / "more").write_bytes(bytes(MIB))


@pytest.fixture
def mounted(tmp_path):
    def mount(kind, *options):
        if kind in ("ext4", "xfs"):
            size = (24 if kind == "ext4" else 320) * MIB
            return stack.enter_context(Volume(tmp_path, kind, size)).path
        (path := tmp_path / "mounted").mkdir()
        run("mount", "-t", kind, *options, kind, path)
        stack.callback(run, "umount", path)
        return path

    with ExitStack() as stack:
        yield mount


@pytest.mark.slow
@pytest.mark.parametrize(
    "volume",
    [os.environ.get("FILE_SYSTEM", "ext4"), "tmpfs -osize=24m", "tmpfs -onr_inodes=80,size=1g"],
)
def test_restore_ls_and_rm_work_on_a_really_full_disk(mounted, tree, target, volume):
    disk = mounted(*volume.split())
    with ThreadServer(disk / "spool") as server:
        client = server.client()
        for job in ("sim", "other", "other"):
            client.store(job, tree(FILES))
        client.pin("other", "best", number=1)
        fill(disk / "filler")
        for _ in range(2):
            with pytest.raises(NoSpace):
                client.store("sim", tree({"model": noise(3 * MIB, 1)}))
            client.restore("sim", target)
            assert contents(target) == FILES
            assert [each.number for each in client.list("other")] == [1, 2]
            server.restart()
        assert [each["kind"] for each in server.transfers(7)[3:]].count("R F") == 2
        client.unpin("other", "best")
        client.remove("other", number=1)
        client.remove("other")
        eventually(lambda: not os.listdir(server.spool / "trash"))
        assert [each.job for each in client.jobs()] == ["alice/sim"]
        eventually(lambda: client.status()["free_bytes"] > 4 * MIB)
        assert client.store("sim", tree({"small": "fits"})).number == 2


@pytest.mark.slow
def test_a_restore_onto_a_full_disk_says_so_and_leaves_the_old_files(mounted, client, tree):
    disk = mounted("tmpfs", "-osize=2m")
    make_tree(disk, {"model": "old"})
    client.store("sim", tree(FILES))
    with pytest.raises(NoSpace, match=str(disk)):
        client.restore("sim", disk)
    assert os.listdir(disk) == ["model"]
    assert contents(disk) == {"model": b"old"}


@pytest.mark.slow
def test_spool_and_target_work_on_ramfs_which_has_no_o_direct(mounted, tree):
    disk = mounted("ramfs")
    with pytest.raises(OSError, match="Invalid argument"):
        os.open(disk / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT)
    with ThreadServer(disk / "spool") as server:
        check_store_delta_and_restore(server.client(), tree, disk / "target")
