"""A bucket's operations in a shared folder, under the faults that such folders have."""

import errno
import os
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest

from ckptserver.config.folder_url import folder_of, folder_url
from ckptserver.model.errors import CheckpointError, Invalid, Unavailable
from ckptserver.storage.bucket.bucket import Pauses, Undelivered
from ckptserver.storage.bucket.objects import safety, tidying, versioned
from ckptserver.storage.bucket.objects.root import Root
from ckptserver.storage.bucket.objects.start import prepare
from ckptserver.storage.bucket.objects.tree import Tree
from ckptserver.system.disk import mounts
from tests.support.fleet import calls
from tests.support.fleet.objects import PACK, PART, RECORD, WRITES, chores_on, content, on, replace
from tests.support.logs import logged_by


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """Whether the syncs are the right ones has a test of its own."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    monkeypatch.setattr(versioned, "SETTLE_SECONDS", 0.01)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "shared").mkdir(0o700)
    prepare(Root(str(folder)), create=True)
    return folder


@pytest.mark.parametrize(("key", "old", "write", "new"), WRITES.values(), ids=WRITES)
def test_nothing_is_named_or_acknowledged_before_it_is_synced(folder, key, old, write, new):
    if old:
        on(folder).put(key, old)
    dirty = set()

    def watch(call, name, paths, changes):
        if name in ("rename", "link") and ".tmp" not in os.path.basename(paths[1]):
            assert not any(f"{each}/".startswith(f"{paths[0]}/") for each in dirty)
            assert "/head-" not in paths[1] or not dirty
        result = call()
        if name == "fsync":
            dirty.discard(paths[0])
        elif name == "write":
            dirty.add(paths[0])
        elif changes and (name != "unlink" or new is None) and "reserve" not in paths[0]:
            dirty.update(map(os.path.dirname, paths))
        return result

    with calls.intercepted(folder, watch):
        write(on(folder), key)
    assert not list(filter(os.path.exists, dirty))
    assert content(on(folder), key) == new


def test_a_reader_syncs_what_a_dead_writer_may_not_have(folder):
    on(folder).put(RECORD, b"old")
    synced = []

    def watch(call, name, paths, changes):
        synced.extend(paths * (name == "fsync"))
        return call()

    with calls.intercepted(folder, watch):
        on(folder).get(RECORD)
    assert {f"{folder}/{RECORD}#", f"{folder}/jobs/alice", f"{folder}/jobs"} <= set(synced)


def test_names_are_listed_with_no_call_for_each_object(folder):
    def listed():
        made = []
        with calls.intercepted(folder, lambda call, name, *_: made.append(name) or call()):
            return sorted(on(folder).names(os.path.dirname(PART))), made

    on(folder).put(PACK, b"")
    _, for_one = listed()
    on(folder).put(PART, b"")
    assert listed() == (["pack-0", "part-0"], for_one)
    assert for_one


@pytest.mark.parametrize("key", [RECORD, PACK, PART])
def test_what_another_host_has_written_is_seen_through_the_caches_of_nfs(folder, key):
    def seen(bucket, caches):
        with calls.intercepted(folder, caches), suppress(Unavailable):
            top = key.partition("/")[0]
            return content(bucket, key), len(list(bucket.objects(top))), bucket.folders(top)

    ours = on(folder, cached=True), calls.Caches()
    careless = on(folder, cached=False), calls.Caches()
    assert seen(*ours) == seen(*careless) == (None, 0, [])
    for written in (b"first", b"second"):
        on(folder).put(key, written)
        assert seen(*ours) == (written, 1, ["alice"]) != seen(*careless)
    on(folder).delete([key])
    assert seen(*ours) == (None, 0, [])


@pytest.mark.parametrize(("code", "kind"), [(errno.EIO, Undelivered), (errno.ESTALE, Unavailable)])
def test_only_a_pack_that_cannot_be_read_counts_as_lost(folder, monkeypatch, code, kind):
    def fail(call, name, paths, changes):
        if paths[0].endswith(PACK):
            raise OSError(code, os.strerror(code))
        return call()

    monkeypatch.setattr(Pauses, "wait", lambda _: False)
    with calls.intercepted(folder, fail), pytest.raises(Unavailable) as raised:
        on(folder).get(PACK)
    assert raised.type is kind


def test_a_host_that_goes_on_seeing_an_old_token_stops(folder):
    on(folder).put(RECORD, b"old")
    bucket, caches = on(folder), calls.Caches()

    def never_fresh(call, name, *rest):
        return caches(call, name, *rest) if name == "scandir" else call()

    with calls.intercepted(folder, never_fresh):
        etag = bucket.get(RECORD).etag
    assert replace(on(folder), RECORD)
    with calls.intercepted(folder, never_fresh), pytest.raises(Unavailable, match="goes on seeing"):
        bucket.swap(RECORD, b"late", etag)
    with pytest.raises(Unavailable, match="has stopped using it"):
        bucket.get(PACK)
    assert content(on(folder), RECORD) == b"new"


def test_an_object_with_two_tokens_or_none_is_never_called_absent(folder):
    (bucket := on(folder)).put(RECORD, b"old")
    [token] = folder.glob(f"{RECORD}#/head-*")
    token.unlink()
    with pytest.raises(Unavailable, match="lost its current version"):
        bucket.get(RECORD)
    assert bucket.get(PACK) is None
    token.touch()
    token.with_name("head-2-" + "0" * 24).touch()
    for key in (RECORD, PACK):
        with pytest.raises(Unavailable, match="two current versions"):
            bucket.get(key)


def test_a_stalled_writer_loses_once_its_version_has_been_tidied_away(folder):
    (other := on(folder)).put(RECORD, b"old")

    def stall(call, name, paths, changes):
        if name == "rename" and not stalled:
            stalled.append(True)
            chores_on(folder).tidy(grace=-60)
        return call()

    stalled = []
    with calls.intercepted(folder, stall):
        assert not replace(on(folder), RECORD)
    assert content(other, RECORD) == b"old"


def test_tidying_spares_what_is_young_by_the_files_own_clock_and_what_is_not_ours(
    folder, monkeypatch
):
    spared = [folder / "data/alice/.tmp-young", folder / "notes/empty/.tmp-old"]
    for each in (*spared, old := folder / "data/alice/.tmp-old"):
        each.mkdir(parents=True)
    for each in (old, spared[1]):
        os.utime(each, (0, 0))
    monkeypatch.setattr("time.time", lambda: 4e9)
    chores_on(folder).tidy(grace=600)
    assert [each.exists() for each in (*spared, old)] == [True, True, False]


def test_no_swap_is_lost_or_doubled_among_racing_hosts(folder, monkeypatch):
    monkeypatch.setattr(versioned, "SETTLE_SECONDS", 60)

    def count(bucket):
        for _ in range(10):
            while not bucket.swap(RECORD, *add_one(bucket.get(RECORD))):
                pass

    def add_one(found):
        return (found.content + b"1", found.etag) if found else (b"1", None)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, [on(folder, cached=each % 2) for each in range(4)]))
    assert content(on(folder), RECORD) == b"1" * 40


def test_one_server_takes_each_turn_and_a_wrong_clock_keeps_nobody_from_one(folder, monkeypatch):
    def takers(now):
        monkeypatch.setattr("time.time", lambda: now)
        return sum(chores_on(folder).takes_turn("collecting", 100) for _ in range(5))

    assert [takers(now) for now in (1000, 1099, 1100, 9e9, 1200)] == [1, 0, 1, 1, 1]
    assert len(os.listdir(folder / tidying.TURNS)) == 1


@pytest.mark.parametrize("key", ["jobs/../../x", "/etc/x", "jobs//x", "jobs/.tmp-1", "jobs/x#"])
def test_a_key_cannot_leave_the_folder_or_take_the_name_of_another(folder, key):
    with pytest.raises(ValueError, match="is no key"):
        on(folder).put(key, b"")


def test_only_the_servers_user_can_read_anything(folder):
    before = os.umask(0)
    try:
        for key in (RECORD, PACK, PART):
            on(folder).put(key, b"secret")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(each.stat().st_mode) for each in folder.rglob("*")} == {0o600, 0o700}


@pytest.mark.parametrize("bare", [True, False], ids=["a bare mount point", "no folder"])
def test_a_folder_that_has_gone_is_an_outage_and_nothing_is_written_in_its_place(folder, bare):
    (bucket := on(folder)).put(RECORD, b"old")
    away = folder.rename(folder.with_name("away"))
    if bare:
        folder.mkdir()
    for call in (
        lambda: bucket.get("FORMAT"),
        lambda: bucket.peek(RECORD),
        lambda: bucket.folders("jobs"),
        lambda: bucket.put(PACK, b"new"),
        lambda: bucket.swap(RECORD, b"new", None),
        lambda: bucket.delete([PACK]),
    ):
        with pytest.raises(Unavailable, match="is the file system mounted"):
            call()
    with pytest.raises(CheckpointError, match="mount its file system"):
        prepare(Root(str(folder)), create=False)
    assert (os.listdir(folder) == []) if bare else not folder.exists()
    away.rename(folder)
    assert content(bucket, RECORD) == b"old"


def test_no_store_is_made_where_a_mount_seems_to_be_missing(tmp_path, monkeypatch):
    (point := tmp_path / "a b").mkdir()
    for path in (point / "ckpt", point / "site/ckpt"):
        with pytest.raises(CheckpointError, match="does not exist; mount its file system"):
            prepare(Root(str(path)), create=True)
    (fstab := tmp_path / "fstab").write_text(f"# x /\n\nnas:/x {tmp_path}/a\\040b/ nfs hard\n")
    monkeypatch.setattr(mounts, "FSTAB", str(fstab))
    with pytest.raises(CheckpointError, match="a b, and nothing is mounted there"):
        prepare(Root(str(point)), create=True)
    assert os.listdir(point) == []
    prepare(Root(str(tmp_path / "new")), create=True)
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o700


def test_a_folder_with_somebody_elses_data_is_refused(tmp_path):
    (tmp_path / "data").mkdir()
    with pytest.raises(CheckpointError, match="data/ that is not a bucket's"):
        prepare(Root(str(tmp_path)), create=True)
    assert os.listdir(tmp_path) == ["data"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"st_uid": 65534}, "root squash"),
        ({"st_uid": 0, "st_mode": 0o100777}, "ignores a file's mode"),
    ],
)
def test_a_file_system_that_gives_our_files_to_others_is_refused(
    folder, monkeypatch, changes, words
):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(Tree, "stat", lambda *_: SimpleNamespace(**{"st_mode": 0o600} | changes))
    with pytest.raises(CheckpointError, match=words):
        prepare(Root(str(folder)), create=False)


def test_a_file_system_that_ignores_case_is_refused(folder):
    (folder / ".CKPTSERVER").symlink_to(".ckptserver")
    with pytest.raises(CheckpointError, match="two jobs could become one"):
        prepare(Root(str(folder)), create=False)


@pytest.mark.parametrize(("kind", "lost"), [("tmpfs", True), ("overlay", True), ("xfs", False)])
def test_a_file_system_that_does_not_last_is_warned_of(folder, monkeypatch, kind, lost):
    mounted_as(monkeypatch, kind, "rw")
    with logged_by(sys.modules[prepare.__module__]) as events:
        prepare(Root(str(folder)), create=True)
    [detail] = (each["detail"] for each in events if each["event"] == "folder-local")
    assert ("its checkpoints are lost" in detail) == lost


def mounted_as(monkeypatch, kind, options):
    """Lets the parser of mountinfo see every mount as this one."""
    real = mounts.durable.read_file

    def read(path, *rest):
        if path != "/proc/self/mountinfo":
            return real(path, *rest)
        lines = (line.partition(b" - ")[0] for line in real(path).splitlines())
        return b"".join(line + f" - {kind} nas:/a\\040b {options}\n".encode() for line in lines)

    monkeypatch.setattr(mounts.durable, "read_file", read)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("nfs4", "rw,vers=4.2,soft,proto=tcp", "`soft`.*mount it with `hard`"),
        ("nfs", "rw,vers=3,softerr", "`softerr`.*mount it with `hard`"),
        ("nfs", "rw,hard,nocto", "`nocto`.*mount it with `cto`"),
        ("ext4", "rw,nobarrier", "`nobarrier`"),
        ("lustre", "ro,flock", "`ro`.*ReadWritePaths="),
        ("fuse.sshfs", "rw", "the type fuse.sshfs.*use NFS"),
        ("cifs", "rw,hard", "the type cifs"),
        ("beegfs", "rw", "the type beegfs.*use S3, or one server without --remote"),
    ],
)
def test_an_unsafe_mount_is_refused_at_the_start_and_later(
    folder, monkeypatch, kind, options, words
):
    mounted_as(monkeypatch, kind, options)
    with pytest.raises(CheckpointError, match=words):
        prepare(Root(str(folder)), create=True)
    with pytest.raises(Unavailable, match=words):
        on(folder).get("FORMAT")


@pytest.mark.parametrize(
    ("kind", "options"),
    [("nfs4", "rw,hard,local_lock=all"), ("nfs", "rw,hard,nolock"), ("lustre", "rw,localflock")],
)
def test_locks_do_not_matter_and_only_nfs_is_refreshed(folder, monkeypatch, kind, options):
    mounted_as(monkeypatch, kind, options)
    prepare(root := Root(str(folder)), create=False)
    assert root.cached == kind.startswith("nfs")


def test_a_second_host_on_a_local_file_system_is_noticed(folder, monkeypatch):
    def start_on(**facts):
        monkeypatch.setattr(safety, "_this_host", lambda: facts)
        prepare(Root(str(folder)), create=False)

    ours = safety._this_host()
    start_on(name="a container", boot=ours["boot"], machine="")
    with pytest.raises(CheckpointError, match=r"only one host.*delete \.ckptserver/host"):
        start_on(name="another", boot="its own", machine="its own")
    start_on(**ours | {"boot": "after a reboot, or a clone's"})
    assert on(folder).get("FORMAT") is None
    monkeypatch.setattr(safety, "_this_host", lambda: ours)
    with pytest.raises(Unavailable, match="only one host"):
        on(folder).get("FORMAT")


def test_a_copy_without_the_hidden_folder_is_served(folder, serve, tree):
    serve("--remote", folder).client().store("alice/../Sim/.#", [tree({"f": "1"})])
    shutil.copytree(folder, copy := folder.with_name("a b"), ignore=lambda *_: [".ckptserver"])
    [job] = serve("--remote", f"file://{copy}/").client().jobs()
    assert job.job == "alice/../Sim/.#"


@pytest.mark.parametrize(
    ("typed", "path"),
    [
        ("file:///a b", "/a b"),
        ("file:///a%20b/", "/a b"),
        ("FILE://LocalHost//a/./b//", "/a/b"),
        ("file:/é#1?", "/é#1?"),
        ("file:///100%", "/100%"),
        ("/a%20b/", "/a%20b"),
    ],
)
def test_a_url_as_people_type_it(typed, path):
    assert folder_of(url := folder_url(typed)) == path
    assert folder_url(url) == url


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("file://nas/ckpt", "names the host 'nas'; write file:///PATH"),
        ("file://~/ckpt", "three slashes"),
        ("file:ckpt", "absolute path"),
        ("file:///", "absolute path"),
        ("file:///a%00", "absolute path"),
    ],
)
def test_a_url_that_names_no_folder_of_this_host(typed, words):
    with pytest.raises(Invalid, match=words):
        folder_url(typed)
