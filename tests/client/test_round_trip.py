"""What a checkpoint keeps."""

import os
import socket
import stat
import sysconfig

import pytest

from ckptserver import CheckpointError, Invalid
from tests.support.trees import MIB, contents, make_tree, noise, snapshot


@pytest.mark.parametrize("size", [0, 1, 4096, MIB - 1, MIB, MIB + 1, 5 * MIB + 12345])
@pytest.mark.parametrize("compress", [False, True])
def test_a_file_of_any_size_comes_back(client, tree, target, size, compress):
    files = {"noise": noise(size), "text": (b"checkpoint" * size)[:size]}
    stored = client.store("sim", tree(files), compress=compress)
    restored = client.restore("sim", target, compress=compress)
    assert contents(target) == files
    assert (stored.number, stored.files, stored.bytes) == (1, 2, 2 * size)
    assert (restored.number, restored.files, restored.bytes) == (1, 2, 2 * size)
    for moved in (stored.bytes_transferred, restored.bytes_transferred):
        assert moved < 1.1 * size if compress and size >= 4096 else moved == 2 * size


def test_a_package_of_the_standard_library_comes_back(client, target):
    source = os.path.join(sysconfig.get_path("stdlib"), "email")
    client.store("sim", source)
    client.restore("sim", target)
    assert snapshot(target / "email") == snapshot(source)


def test_links_modes_times_and_odd_names_come_back(client, tmp_path, target):
    source = tmp_path / "odd"
    names = ["new\nline", "sp ace", "%41", "-rf", "\\", "ünï", os.fsdecode(b"\xff\xfe"), "x" * 255]
    make_tree(source, {**dict.fromkeys(names, "data"), "locked/inner": "a", "run.sh": "b"})
    (source / "empty/deeper").mkdir(parents=True)
    (source / "dangling").symlink_to(os.fsdecode(b"no/\xffwhere"))
    (source / "to-folder").symlink_to("locked")
    (source / "absolute").symlink_to("/etc/passwd")
    (source / "run.sh").chmod(0o751)
    (source / "locked/inner").chmod(0o400)
    (source / "locked").chmod(0o500)
    os.utime(source / "run.sh", ns=(0, 1_234_567_890_123_456_789))
    os.utime(source / "empty", ns=(0, -1_000_000_001))
    os.utime(source / "dangling", ns=(0, 42), follow_symlinks=False)
    client.store("sim", f"{source}/.")
    for _ in range(2):  # the second goes over read-only files and folders
        client.restore("sim", target)
        assert snapshot(target) == snapshot(source)


def test_a_sparse_file_beyond_4_gib_stays_sparse(server, client, tmp_path, target):
    size, places = 5 * 1024 * MIB + 7, (0, 4097 * MIB + 5)
    with open(tmp_path / "sparse", "wb") as file:
        for place in places:
            file.seek(place)
            file.write(b"island")
        file.truncate(size)
    assert client.store("sim", tmp_path / "sparse").bytes_transferred == 2 * MIB
    assert client.restore("sim", target).bytes_transferred == 2 * MIB
    for copy in (target / "sparse", server.job_folder("alice/sim") / "000001/files/sparse"):
        assert copy.stat().st_size == size
        assert copy.stat().st_blocks * 512 < 3 * MIB
        with open(copy, "rb") as file:
            assert [os.pread(file.fileno(), 7, place) for place in places] == [b"island\0"] * 2


def test_a_path_as_long_as_linux_allows_comes_back(client, target):
    name = "/".join(["d" * 200] * 20) + "/" + "f" * 75
    assert len(name) == 4095
    with client.upload("sim") as upload, upload.open(name) as file:
        file.write(b"deep")
    client.restore("sim", target)
    client.restore("sim", target, exact=True)
    with client.checkpoint("sim") as saved:
        assert saved.open(name).read() == b"deep"
    root = os.open(target, os.O_RDONLY)
    assert os.stat(name, dir_fd=root).st_size == 4
    os.close(root)


def test_setuid_and_setgid_are_never_restored(client, tmp_path, target):
    source = make_tree(tmp_path / "source", {"folder/tool": "x"})
    os.chmod(f"{source}/folder/tool", 0o6755)
    os.chmod(f"{source}/folder", 0o3775)
    client.store("sim", source)
    client.restore("sim", target)
    assert stat.S_IMODE((target / "folder/tool").stat().st_mode) == 0o755
    assert stat.S_IMODE((target / "folder").stat().st_mode) == 0o1775


def test_fifos_and_sockets_are_skipped_with_a_warning(server, tree, target, monkeypatch):
    source, warnings = tree({"data": "kept"}), []
    monkeypatch.chdir(source)
    os.mkfifo("pipe")
    with socket.socket(socket.AF_UNIX) as sock:
        sock.bind("socket")
    client = server.client(on_warning=warnings.append)
    client.store("sim", ".")
    client.restore("sim", target)
    assert os.listdir(target) == ["data"]
    assert [warning.partition(":")[0] for warning in warnings] == [
        "skipped ./pipe",
        "skipped ./socket",
    ]
    with pytest.raises(Invalid, match="nothing is left"):
        client.store("sim", "pipe")


@pytest.mark.parametrize(
    ("given", "names"),
    [
        (["state"], {"state/a", "state/sub/b"}),
        (["state/"], {"state/a", "state/sub/b"}),
        (["state/."], {"a", "sub/b"}),
        (["state/sub/.."], {"a", "sub/b"}),
        (["state/sub/b", "state/a"], {"a", "b"}),
        (["state", "other/state"], {"state/a", "state/sub/b", "state/c"}),
        (["state/a", "./state/a"], {"a"}),
    ],
)
def test_things_are_named_as_cp_names_them(client, tree, target, monkeypatch, given, names):
    monkeypatch.chdir(tree({"state/a": "a", "state/sub/b": "b", "other/state/c": "c"}))
    client.store("sim", given)
    client.restore("sim", target)
    assert set(contents(target)) == names


def test_two_files_under_one_name_are_refused(client, tree):
    source = tree({"one/data": "1", "two/data": "2"})
    with pytest.raises(Invalid, match="would both be stored as data"):
        client.store("sim", [f"{source}/one/data", f"{source}/two/data"])


@pytest.mark.parametrize("change", ["rewrite", "grow", "shrink", "replace a later one"])
def test_a_file_that_changes_fails_the_store_by_name(server, client, tree, change):
    source = tree({"busy": noise(4 * MIB), "later": "1"})
    client.store("sim", source)

    def meddle(progress):
        if change == "replace a later one":
            os.rename(tree({"later": "2"}) + "/later", f"{source}/later")
            return
        with open(f"{source}/busy", "r+b") as file:
            file.write(b"new")
            file.truncate({"rewrite": 4, "grow": 5, "shrink": 2}[change] * MIB)
        os.utime(f"{source}/busy", ns=(0, 1))  # a coarse clock might not have ticked yet

    name = "later" if "later" in change else "busy"
    with pytest.raises(CheckpointError, match=f"{name} changed while it was being stored"):
        client.store("sim", source, progress=meddle)
    assert [each.number for each in client.list("sim")] == [1]
    assert server.transfers(2)[1]["cause"] == "aborted"
    assert not os.listdir(server.spool / "uploads")
