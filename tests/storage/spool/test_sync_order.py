"""The real calls of daemon and client, held against POSIX's rules of what is durable.

ext4 makes much durable that nobody synced, so power cuts alone would miss a forgotten fsync.
"""

import errno
import itertools
import math
import os
import shutil
from functools import partial

import pytest

from ckptserver import CheckpointError
from ckptserver.client.restore.marker import check_no_marker_above
from ckptserver.model import job as rules
from ckptserver.model.names import Job
from ckptserver.system.disk import syncfs
from ckptserver.system.disk.syncbatch import SyncBatch
from tests.support.crash import oracle
from tests.support.crash.calls import SYNCING, intercepted, open_files_in, os_error
from tests.support.crash.posix import FOLDER, Disk, materialize, never_offered
from tests.support.servers import ThreadServer
from tests.support.trees import MIB, make_tree, noise
from tests.support.wire import logged_in

JOB = "alice/sim"


class Rig:
    """A daemon on a watched disk. Each image must suit every moment at which it was possible."""

    def __init__(self, folder, *flags):
        self.expected = oracle.Expectation(JOB)
        self._folder = folder
        (folder / "disk").mkdir(parents=True)
        self.disk = Disk(
            folder / "disk", lambda path: not never_offered(path), lambda: self.expected.possible
        )
        self.server = ThreadServer(folder / "disk/var/spool", *flags)

    def perform(self, operation, argument=None, do=None):
        with self.server.client(None) as client:
            scratch = self._folder / "source"
            do = do or partial(oracle.call, client, JOB, operation, argument, scratch)
            self.expected.perform(operation, argument, do)
        self.disk.look()
        self.server.daemon.spool.reclaim()

    def check_images(self):
        with intercepted(SYNCING, lambda name, call: None):  # only to save time
            for image, moments in self.disk.images.items():
                root = materialize(image, self._folder / "image")
                (seen,) = oracle.observe(root / "var/spool", [JOB])
                for possible in moments:
                    oracle.check(possible, seen)
                shutil.rmtree(root)


def test_every_operation_is_durable_when_answered_and_atomic_before(tmp_path):
    rig = Rig(tmp_path)
    with rig.disk.watching(), rig.server:
        for label in ("one", "two", "three"):
            rig.perform("store", label)
        rig.perform("start", "key")
        rig.perform("remove", 3)
        rig.perform("store", "four")
        rig.perform("finish")
        rig.perform("remove")
        rig.perform("store", "five")
        rig.perform("remove")
        forget = partial(rules.forget, removed_before=math.inf)
        update = rig.server.daemon.spool.update
        rig.expected.possible |= {oracle.Facts()}
        update(Job("alice", "sim"), forget)
    rig.check_images()


@pytest.mark.lengthy
@pytest.mark.parametrize("suits", [True, False], ids=["syncfs", "fsync"])
def test_many_files_are_durable_when_answered(tmp_path, monkeypatch, suits):
    monkeypatch.setattr(syncfs, "suits", lambda fd: suits)
    monkeypatch.setattr("ckptserver.system.disk.syncbatch._BATCH_FILES", 16)
    rig, calls = Rig(tmp_path), []
    label = next(f"{n} many" for n in range(9) if len(oracle.files_of(f"{n} many")) < 50)
    watched = intercepted(SYNCING, lambda name, call: calls.append(name) or call())
    with rig.disk.watching(), watched, rig.server:
        rig.perform("store", label)
    assert ("syncfs" in calls) == suits
    rig.check_images()


@pytest.mark.lengthy
@pytest.mark.parametrize("first", [("store", "pinned"), ("store", "more"), ("pin", 1)])
def test_a_pin_or_a_count_comes_with_its_commit_and_after_the_format(tmp_path, first):
    rig = Rig(tmp_path)
    with rig.disk.watching(), rig.server:
        rig.perform("store", "one")
        rig.perform(*first)
        for label in ("two", "pinned anew", "three"):
            rig.perform("store", label)
        rig.perform("pin", None)
        rig.perform("store", "four")
    rig.check_images()


@pytest.mark.lengthy
def test_a_format_whose_sync_has_failed_is_synced_before_a_pin_relies_on_it(tmp_path):
    rig = Rig(tmp_path)

    def refuse_the_spools_folder(_, call):
        if os.readlink(f"/proc/self/fd/{call.args[0]}") == str(rig.server.spool):
            raise os_error(errno.EIO)
        return call()

    with rig.disk.watching(), rig.server:
        rig.perform("store", "one")
        with intercepted(SYNCING, refuse_the_spools_folder), pytest.raises(CheckpointError):
            rig.perform("pin", 1)
        rig.perform("pin", 1)
    rig.check_images()


def test_a_removed_job_never_brings_back_what_was_pruned_just_before(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptserver.storage.spool.storage.Spool.reclaim", lambda spool: None)
    rig = Rig(tmp_path)
    with rig.disk.watching(), rig.server:
        for label in ("one", "two", "three"):
            rig.perform("store", label)
        rig.perform("remove")
    rig.check_images()


def test_a_resumed_store_syncs_what_the_earlier_connection_wrote(tmp_path):
    files = oracle.files_of("large")
    rig = Rig(tmp_path)
    with rig.disk.watching(), rig.server, pytest.MonkeyPatch.context() as patch:
        with logged_in(rig.server) as peer:
            peer.begin_store(JOB, upload="u" * 32)
            peer.send_file("state", files["state"])
            peer.send("folder", path="a", mode=0o755, mtime_ns=0)
            peer.send_file("a/model", files["a/model"])
        rig.server.transfers(1)
        patch.setattr("ckptserver.client.operations._new_id", lambda: "u" * 32)
        rig.perform("store", "large")
        assert rig.server.transfers(2)[1]["bytes"] < MIB
    rig.check_images()


@pytest.mark.lengthy
def test_what_a_killed_daemon_left_unsynced_is_synced_before_it_is_relied_on(tmp_path):
    for syncs in itertools.count():
        # With the key elsewhere, its fsyncs cannot stand in for the spool's.
        rig = Rig(tmp_path / str(syncs), "--key-file", tmp_path / "key")
        (rig.server.spool.parent).mkdir()
        rig.disk.syncs_left = syncs
        with rig.disk.watching():
            try:
                for step in (("start", "key"), ("store", "one")):
                    _perform_despite_a_kill(rig, step)
            finally:
                rig.server.stop()
        rig.check_images()
        if rig.disk.syncs_left is not None:
            break
    assert syncs > 10


def _perform_despite_a_kill(rig, step):
    try:
        if rig.server._thread is None:
            rig.server.start()
        rig.perform(*step)
    except (CheckpointError, OSError):
        rig.server.stop()
        assert rig.disk.syncs_left < 0
        rig.disk.syncs_left = None
        rig.server.start()
        rig.perform(*step)


@pytest.mark.parametrize("threads", [True, False])
@pytest.mark.parametrize("failing", [None, "0", "199"])
def test_a_batch_syncs_each_of_many_files_once_or_raises(tmp_path, monkeypatch, threads, failing):
    names, synced, batch = [*map(str, range(200))], [], SyncBatch()

    def no_thread(thread):
        raise RuntimeError("can't start new thread")

    def fsync(_, call):
        synced.append(name := os.path.basename(os.readlink(f"/proc/self/fd/{call.args[0]}")))
        if name == failing:
            raise os_error(errno.EIO)

    def sync_all():
        for name in names:
            batch.add(os.open(tmp_path / name, os.O_CREAT | os.O_WRONLY))
        batch.sync()

    monkeypatch.setattr(syncfs, "suits", lambda fd: False)
    if not threads:
        monkeypatch.setattr("threading.Thread.start", no_thread)
    with intercepted(SYNCING, fsync):
        if failing:
            with pytest.raises(OSError, match="Input/output error"):
                sync_all()
            batch.abandon()
            assert synced.count(failing) == 1
        else:
            sync_all()
            assert sorted(synced) == sorted(names)
    assert open_files_in(tmp_path) == []


OLD = {"same": b"old 1", "a/b/deep": b"old 2", "stray": b"old 3"}
NEW = {"same": b"new 1", "a/b/deep": b"new 2", "c/added": noise(100)}


def as_image(files):
    parents = {path.rsplit("/", up)[0] for path in files for up in (1, 2) if "/" in path}
    return files | dict.fromkeys(parents, FOLDER)


@pytest.mark.parametrize("case", ["new folder", "over old files", "exact", "other file system"])
def test_a_restore_is_durable_when_done_and_old_or_marked_before(client, tree, tmp_path, case):
    client.store("sim", tree(NEW))
    old = {} if case == "new folder" else OLD
    new = NEW if case == "exact" else old | NEW
    (tmp_path / "disk").mkdir()
    target = tmp_path / "disk/work/target"
    if old:
        make_tree(target, old)

    def across_file_systems(name, call):
        if case == "other file system" and call.args[1] == b"deep" and call.args[0].isdigit():
            crossed.append(call)
            raise os_error(errno.EXDEV)
        return call()

    done, crossed = False, []
    disk = Disk(tmp_path / "disk", lambda path: "staging" not in path, lambda: done)
    with disk.watching(), intercepted(["rename"], across_file_systems):
        client.restore("sim", target, exact=case == "exact")
        done = True
        disk.look()
    assert bool(crossed) == (case == "other file system")
    for index, (image, moments) in enumerate(disk.images.items()):
        inside = {path[12:]: content for path, content in image if path[12:]}
        files = {path: content for path, content in inside.items() if path[0] != "."}
        if True in moments:
            assert inside == as_image(new)
        elif files not in (as_image(old), as_image(new)):
            root = materialize(image, tmp_path / f"image{index}")
            for name in {*NEW, *old} - ({"stray"} if case != "exact" else set()):
                with pytest.raises(CheckpointError, match="unfinished restore"):
                    check_no_marker_above(os.fsencode(root / "work/target" / name))
