"""Stores and restores where the file system refuses a call, lies, or descriptors are few."""

import errno
import os
import resource
import time

import pytest

from ckptserver import CheckpointError
from ckptserver.system.disk import blockfile
from tests.support.commands import succeeded
from tests.support.crash.calls import intercepted, os_error
from tests.support.trees import MIB, contents, make_tree, snapshot

FILES = {"a": b"1", "sub/b": b"2", "sub/c": b"3"}


def refusing(target, call_name, number, only=lambda location: True):
    """As the target's file system would: the server's spool is not affected."""

    def hook(name, call):
        place = call.keywords.get("dir_fd", call.keywords.get("dst_dir_fd", call.args[0]))
        location = os.readlink(f"/proc/self/fd/{place}") if isinstance(place, int) else ""
        if location.startswith(str(target)) and only(location):
            raise os_error(number)
        return call()

    return intercepted([call_name], hook)


@pytest.mark.parametrize(
    ("call", "number", "words"),
    [
        ("fchmod", errno.EPERM, ["set the mode"]),
        ("fchmod", errno.EOPNOTSUPP, ["set the mode"]),
        ("utime", errno.EPERM, ["set the mtime"]),
        ("fsync", errno.EINVAL, ["sync the folders"]),
        ("posix_fadvise", errno.ENOSYS, []),
    ],
)
def test_what_is_only_metadata_warns_once(client, tree, target, caplog, call, number, words):
    source = tree(FILES)
    for name in FILES:
        os.chmod(f"{source}/{name}", 0o555)
    os.symlink("a", f"{source}/link")
    client.store("sim", source)
    with refusing(target, call, number, os.path.isdir if call == "fsync" else bool):
        client.restore("sim", target)
    assert contents(target) == FILES
    assert os.access(target / "a", os.X_OK)
    assert len(caplog.messages) == len(words)
    assert all(word in caplog.text and str(target) in caplog.text for word in words)


@pytest.mark.parametrize(
    ("call", "number", "name"),
    [
        ("symlink", errno.EPERM, "link"),
        ("write", errno.EIO, "a"),
        ("pwritev", errno.EIO, "large"),
        ("fchmod", errno.EIO, "a"),
    ],
)
def test_an_error_names_its_file(client, tree, target, call, number, name):
    source = tree({"a": b"1", "large": b"2" * MIB})
    os.chmod(f"{source}/a", 0o400)
    os.symlink("a", f"{source}/link")
    client.store("sim", source)
    with refusing(target, call, number), pytest.raises(CheckpointError, match=f"{target}/{name}: "):
        client.restore("sim", target)


def test_what_is_right_is_synced_and_left_alone_but_a_hard_link_is_broken(client, tree, target):
    client.store("sim", source := tree(FILES))
    client.restore("sim", target)
    os.link(target / "sub/b", target.parent / "backup")
    status = (target / "sub/c").stat()
    (target / "sub/c").write_text("x")
    os.utime(target / "sub/c", ns=(0, status.st_mtime_ns))
    before, synced = (target / "a").stat(), []

    def fsync(name, call):
        synced.append(os.readlink(f"/proc/self/fd/{call.args[0]}"))
        return call()

    with intercepted(["fsync"], fsync):
        client.restore("sim", target)
    assert snapshot(target) == snapshot(source)
    assert (target / "a").stat().st_ctime_ns == before.st_ctime_ns
    assert (target / "sub/b").stat().st_nlink == 1
    assert str(target / "a") in synced


def test_the_access_time_is_that_of_the_restore(client, tree, target):
    source = tree(FILES)
    os.symlink("a", f"{source}/link")
    for name in ("a", "sub", "link"):
        os.utime(f"{source}/{name}", (1000, 1000), follow_symlinks=False)
    client.store("sim", source)
    began = time.time() - 1
    client.restore("sim", target)
    for name in ("a", "sub", "link"):
        status = (target / name).lstat()
        assert (status.st_mtime, status.st_atime > began) == (1000, True)


def test_a_writer_that_still_has_a_right_file_open_is_cut_off(client, tree, target):
    client.store("sim", tree(FILES))
    client.restore("sim", target)
    with open(target / "a", "r+b") as stale:
        client.restore("sim", target)
        stale.write(b"stale")
    assert contents(target) == FILES


def test_what_is_left_of_deleted_files_is_neither_stored_nor_deleted(client, tree, target):
    hidden = {".nfs000000000012abcd00000001": b"x", "sub/.fuse_hidden0000000200000001": b"x"}
    similar = {".nfsrc": b"mine", "sub/lost+found/found": b"mine"}
    assert client.store("sim", tree(FILES | hidden | similar)).files == 5
    make_tree(target, hidden)
    client.restore("sim", target, exact=True)
    assert contents(target) == FILES | hidden | similar


@pytest.mark.parametrize("size", [4 * MIB, 20 * MIB])
def test_holes_are_read_where_seek_data_may_lie(client, target, tmp_path, monkeypatch, size):
    with open(tmp_path / "sparse", "wb") as file:
        file.write(b"data")
        file.truncate(size)

    def all_holes(name, call):
        if call.args[2] == os.SEEK_DATA:
            raise os_error(errno.ENXIO)
        return call()

    monkeypatch.setattr(blockfile, "knows_its_holes", lambda fd: False)
    with intercepted(["lseek"], all_holes):
        client.store("sim", tmp_path / "sparse")
    client.restore("sim", target)
    assert (target / "sparse").read_bytes() == b"data".ljust(size, b"\0")


@pytest.mark.lengthy
def test_64_descriptors_are_enough_for_any_number_of_files(spawn, tree, target):
    def few():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    server = spawn()
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (64, 64))
    files = {f"{index % 70}/{index}": b"%d" % index for index in range(210)}
    files["deep/" * 60 + "file"] = b"deep"
    source = tree(files)
    for _ in range(2):  # the second time, all is there already
        succeeded(server.ckpt("store", "sim", source, preexec_fn=few))
        succeeded(server.ckpt("restore", "sim", "--to", target, preexec_fn=few))
        assert contents(target) == files
