"""Fsyncs whose loss the tests of whole operations would not notice."""

import os
from types import SimpleNamespace

from ckptserver.daemon.condor_wire.marks import Marks
from tests.support.crash.calls import intercepted, open_files_in
from tests.support.crash.posix import Disk, materialize
from tests.support.servers import eventually
from tests.support.trees import MIB, noise
from tests.support.wire import logged_in


def test_the_first_mark_outlives_a_power_cut_before_any_later_grant(tmp_path):
    (spool := tmp_path / "spool").mkdir()
    added = False
    disk = Disk(spool, lambda path: True, lambda: added)
    with disk.watching():
        Marks(str(spool), "marks").add(("key",))
        added = True
        disk.look()
    after = [image for image, moments in disk.images.items() if True in moments]
    assert after
    for index, image in enumerate(after):
        assert ("key",) in Marks(str(materialize(image, tmp_path / str(index))), "marks")


def test_a_restore_syncs_a_right_file_on_another_file_system(client, tree, target):
    client.store("sim", tree({"mounted/f": b"right"}))
    client.restore("sim", target)
    file, synced = str(target / "mounted/f"), []

    def elsewhere(name, call):
        result = call()
        if os.readlink(f"/proc/self/fd/{call.args[0]}") != file:
            return result
        if name == "fsync":
            return synced.append(os.stat(file).st_ino)
        fields = {each: getattr(result, each) for each in dir(result) if each.startswith("st_")}
        return SimpleNamespace(**fields | {"st_dev": result.st_dev + 1})

    kept = os.stat(file).st_ino
    with intercepted(["fstat", "fsync"], elsewhere):
        client.restore("sim", target)
    assert synced == [kept]


def test_a_restore_syncs_a_file_that_it_writes_in_blocks(client, tree, tmp_path):
    client.store("sim", tree({"large": (content := noise(MIB + 1))}))
    (root := tmp_path / "disk").mkdir()
    done = False
    disk = Disk(root, lambda path: "staging" not in path, lambda: done)
    with disk.watching():
        client.restore("sim", root / "target")
        done = True
        disk.look()
    after = [dict(image) for image, moments in disk.images.items() if True in moments]
    assert {image["target/large"] for image in after} == {content}


def test_one_of_many_idle_stores_syncs_its_files_and_closes_them(serve, monkeypatch):
    monkeypatch.setattr("ckptserver.daemon.native.idle._MOST_WITH_OPEN_FILES", 0)
    server, synced = serve(), []

    def noting(name, call):
        synced.append(os.path.basename(os.readlink(f"/proc/self/fd/{call.args[0]}")))
        return call()

    with intercepted(["fsync"], noting), logged_in(server) as peer:
        peer.begin_store("sim")
        peer.send_file("early", noise(MIB))
        eventually(lambda: "early" in synced)
        eventually(lambda: not any("early" in str(each) for each in open_files_in(server.spool)))
        assert peer.call("commit", files=1, bytes=MIB)["type"] == "ok"
