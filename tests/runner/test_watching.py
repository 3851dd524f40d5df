"""What --watch takes for a save, and what it then holds."""

import mmap
import os
import resource
import subprocess
import time
from contextlib import contextmanager

import pytest

from ckptserver import CheckpointError
from ckptserver.runner.workdir import held
from ckptserver.runner.workdir.folder import Folder
from ckptserver.runner.workdir.patterns import Patterns
from ckptserver.runner.workdir.snapshot import Snapshot
from ckptserver.runner.workdir.watching import inotify
from ckptserver.runner.workdir.watching.watcher import Watcher
from ckptserver.system.disk import mounts
from tests.support.servers import eventually

BIG = 2000000


class Watched:
    """A watcher that looks only when it is asked, and so is as late as the test wants."""

    def __init__(self, root, pattern):
        self.root, self.warnings = root, []
        self.folder = Folder(str(root), Patterns([], "."))
        self.watcher = Watcher(
            self.folder, Patterns([pattern], "."), self.warnings.append, self.paused
        )
        self.pauses, self.is_paused = 0, False

    @contextmanager
    def paused(self):
        self.pauses, self.is_paused = self.pauses + 1, True
        yield
        self.is_paused = False

    def save(self, text="1", name="state"):
        self.write("new", text)
        self.rename("new", name)

    def on_reaching(self, name, action):
        """When the walk through the whole folder comes to `name`, unless the program is paused."""
        walk = Folder.walk

        def walking(top=b""):
            for path, is_folder in walk(self.folder, top):
                if path == name.encode() and not self.is_paused:
                    action()
                yield path, is_folder

        self.folder.walk = walking

    def contents(self):
        if (snapshot := self.watcher.look(self.take, hurry=True)) is None:
            return None
        return read(snapshot.steady())

    def write(self, name, text="1"):
        """Later than the last rename, even by a coarse clock."""
        newest = max((path.lstat().st_ctime_ns for path in self.root.rglob("*")), default=0)
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        eventually(lambda: path.write_text(text) and path.stat().st_ctime_ns > newest)

    def rename(self, old, new):
        os.rename(self.root / old, self.root / new)

    def take(self, moment):
        return Snapshot(self.folder, Patterns(["log"], "."), self.warnings.append, moment)

    def look(self):
        if (snapshot := self.watcher.look(self.take)) is None:
            return None
        found = sorted(each.entry.path for each in snapshot.sources), snapshot.unsteady
        snapshot.close()
        return found


def read(snapshot):
    buffer = memoryview(bytearray(1 << 20))
    try:
        return {
            each.entry.path.decode(): "".join(
                str(block[0], "ascii") for block in each.blocks(buffer)
            )
            for each in snapshot.sources
            if each.entry.kind == "file"
        }
    finally:
        snapshot.close()


def next_tick():
    time.sleep(0.02)


@pytest.fixture
def watching(tmp_path, stack):
    def watching(pattern, **there):
        for name, text in there.items():
            (tmp_path / name).write_text(text)
        watched = Watched(tmp_path, pattern)
        stack.callback(watched.watcher.close)
        return watched

    return watching


@pytest.fixture
def watched(watching):
    return watching("state")


def test_what_is_created_after_the_rename_is_left_out(watched):
    for name in ("log", "new"):
        watched.write(name)
    watched.rename("new", "state")
    for name in ("log", "new", "later/file"):
        watched.write(name, "12")
    assert watched.look() == ([b"log", b"state"], [])
    assert watched.look() is None


@pytest.mark.parametrize("how", ["in place", "renamed", "deleted first"])
def test_a_file_that_is_ahead_of_the_rename_spoils_the_checkpoint(watched, how):
    for name in ("data", "new"):
        watched.write(name)
    watched.rename("new", "state")
    if how == "deleted first":
        (watched.root / "data").unlink()
    watched.write("next" if how == "renamed" else "data", "2")
    if how == "renamed":
        watched.rename("next", "data")
    assert set(watched.look()[1]) == {b"data"}


@pytest.mark.parametrize("name", ["data", "state"])
def test_a_write_in_the_renames_own_clock_tick_spoils_the_checkpoint(watched, name):
    watched.write("data")
    watched.write("new")
    watched.rename("new", "state")
    watched.write(name, "2")
    snapshot = watched.watcher.look(lambda moment: watched.take(1 << 63))
    assert snapshot.unsteady == [name.encode()]
    snapshot.close()


def test_a_deletion_after_the_rename_is_warned_of_unless_it_is_of_the_older_checkpoint(watched):
    for name in ("item", "state", "new"):
        watched.write(name)
    watched.rename("state", "old")
    watched.rename("new", "state")
    (watched.root / "old").unlink()
    assert (watched.look(), watched.warnings) == (([b"item", b"state"], []), [])
    watched.write("new")
    watched.rename("new", "state")
    (watched.root / "item").unlink()
    watched.look()
    assert watched.warnings[0].startswith("item was deleted")


def test_a_folder_can_be_renamed_into_place_in_a_folder_made_later(watched):
    (watched.root / "out").mkdir()
    assert watched.look() is None
    watched.write("out/new/a")
    watched.rename("out/new", "out/state")
    assert watched.look() == ([b"out", b"out/state", b"out/state/a"], [])


@pytest.mark.parametrize(
    ("name", "text"), [("big", "b" * 2000000), ("log", "")], ids=["big", "log"]
)
def test_a_held_file_that_is_rewritten_or_cut_is_not_read(watched, name, text):
    watched.write(name, "a" * 2000000)
    os.utime(watched.root / name, (1, 1))
    snapshot = watched.take(None)
    (watched.root / name).write_text(text)
    with pytest.raises(CheckpointError, match=f"{name} changed"):
        list(snapshot.sources[0].blocks(memoryview(bytearray(1 << 20))))
    snapshot.close()


def test_saves_during_a_long_look_neither_end_it_nor_get_into_it(watching):
    watched = watching("state", input="0")
    steps = iter("23456")

    def step():
        watched.write("data", number := next(steps))
        watched.write(f"out-{number}")
        watched.save(number)

    watched.write("data")
    watched.save()
    watched.on_reaching("input", step)
    assert watched.contents() == {"data": "1", "input": "0", "state": "1"}
    assert watched.contents() == {"data": "2", "input": "0", "out-2": "1", "state": "2"}
    assert (watched.warnings, watched.pauses) == ([], 0)


def test_older_saves_may_be_deleted_during_a_long_look(watching):
    watched = watching("step*/state", input="0")

    def step(number):
        watched.write(f"step{number}/data")
        watched.save(name=f"step{number}/state")
        subprocess.run(["rm", "-rf", watched.root / f"step{number - 1}"], check=True)

    step(1)
    watched.on_reaching("input", lambda: step(2))
    assert watched.contents() == {"input": "0", "step1/data": "1", "step1/state": "1"}
    assert watched.warnings == []


def test_large_files_that_were_rewritten_too_soon_are_copied_from_then_on(watched):
    def step(text):
        for name in ("one", "two"):
            watched.write(name, text * BIG)
        watched.save(text)
        return watched.watcher.look(watched.take)

    first, second = step("a"), step("b")
    second.close()
    with pytest.raises(CheckpointError, match="one changed"):
        read(first)
    third = step("c")
    step("d").close()
    assert read(third) == {"one": "c" * BIG, "two": "c" * BIG, "state": "c"}
    assert (watched.pauses, "is paused at each save" in watched.warnings[0]) == (2, True)
    assert sorted(os.listdir(watched.root)) == ["one", "state", "two"]


@pytest.mark.parametrize("how", ["rewrites", "deletes"])
def test_a_program_that_reaches_any_file_first_is_paused_for_the_whole_look(watching, how):
    watched = watching("state", a="0", b="0", c="0", d="0", e="0")
    names = iter("bcde")

    def step():
        name = next(names)
        watched.write(name) if how == "rewrites" else (watched.root / name).unlink()
        watched.save(name)

    watched.save()
    watched.on_reaching("a", step)
    assert [watched.contents() for _ in "bcd"] == [None] * 3
    done = dict.fromkeys("bcd", "1") if how == "rewrites" else {}
    assert watched.contents() == {"a": "0", "e": "0", "state": "d", **done}


@pytest.mark.parametrize("folder", ["step1", "runs/a/b/step1"])
def test_a_rename_in_a_folder_that_was_not_yet_watched_is_a_save(watching, folder):
    watched = watching("**/step*/state")
    watched.write(f"{folder}/new")
    watched.write("data")
    next_tick()
    watched.rename(f"{folder}/new", f"{folder}/state")
    next_tick()
    watched.write("step2/new")
    assert watched.contents() == {"data": "1", f"{folder}/state": "1"}
    assert (watched.contents(), watched.warnings) == (None, [])


def test_a_file_that_is_still_being_written_in_a_new_folder_is_no_save(watched):
    (watched.root / "step1").mkdir()
    with (watched.root / "step1/state").open("w"):
        assert watched.contents() is None


def test_a_renamed_folder_is_a_save_unless_it_holds_an_old_one(watched):
    watched.write("new/data")
    with (watched.root / "new/state").open("w"):
        assert watched.contents() is None
    watched.rename("new", "step1")
    assert watched.contents() == {"step1/data": "1", "step1/state": ""}
    watched.rename("step1", "old")
    assert watched.contents() is None


def test_a_rename_whose_event_was_lost_is_found(watching, monkeypatch):
    watched = watching("state*", state0="0")
    events = inotify.Inotify.events

    def overflowing(self):
        return [(inotify.OVERFLOW, b"")] if list(events(self)) else []

    monkeypatch.setattr(inotify.Inotify, "events", overflowing)
    watched.write("data")
    assert watched.contents() is None
    watched.save(name="state1")
    assert watched.contents() == {"data": "1", "state0": "0", "state1": "1"}


def warnings_after(root, pattern, *scripts):
    watched = Watched(root, pattern)
    for script in scripts:
        subprocess.run(["sh", "-ec", script], cwd=root, check=True)
        watched.look()
    watched.watcher.close()
    return watched.warnings


@pytest.mark.parametrize(
    ("pattern", "scripts", "words"),
    [
        ("out/c-*", ["mkdir -p out/c-1; echo > out/c-1/a"], "out/c-1 was filled in place"),
        ("c-*", ["mkdir c-1", "mkdir c-1/d; echo > c-1/d/a"], "c-1 was filled in place"),
        ("c", ["mkdir c", "echo > new; mv new c/a"], "c was filled in place"),
        ("s*/a.pt", ["mkdir s1; (sleep 0.02; echo) > s1/a.pt"], "s1/a.pt was written in place"),
        ("latest", ["ln -s a latest"], "latest was written in place"),
        ("last.ckpt", ["echo > a; mv a last-v1.ckpt"], "written last-v1.ckpt, which"),
        ("last.ckpt", ["echo > Last.ckpt"], "written Last.ckpt, which"),
        ("*.ckpt", ["echo > a.cpt"], "written a.cpt, which"),
        ("state.pt", ["echo > state.pth"], "written state.pth, which"),
        ("./state.pt", ["mkdir out; echo > out/state.pt"], "written out/state.pt, which"),
        ("ckpt_*.pt", ["echo > ckpt-000100.pt"], "written ckpt-000100.pt, which"),
    ],
)
def test_a_save_that_cannot_be_taken_for_one_is_warned_of(tmp_path, pattern, scripts, words):
    (warning,) = warnings_after(tmp_path, pattern, *scripts)
    assert words in warning
    assert "`ckpt commit`" in warning


@pytest.mark.parametrize(
    ("pattern", "scripts"),
    [
        ("c-*", ["mkdir c-1.tmp; echo > c-1.tmp/a", "mv c-1.tmp c-1"]),
        ("state.cpt", ["echo > state.log; echo > state.cpt.tmp; echo > energy.edr"]),
        ("state.cpt", ["echo > state_step5.cpt", "mv state_step5.cpt state.cpt"]),
        ("state.cpt", ["echo > a; mv a state.cpt", "cp state.cpt state_prev.cpt"]),
    ],
)
def test_temporary_files_logs_and_backups_are_not_warned_of(tmp_path, pattern, scripts):
    assert warnings_after(tmp_path, pattern, *scripts) == []


def test_a_held_file_that_changes_through_a_mapping_is_not_read(watched):
    watched.write("big", "a" * BIG)
    with (watched.root / "big").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:] = b"b" * BIG
        snapshot = watched.take(None)
        mapping[:] = b"c" * BIG
    with pytest.raises(CheckpointError, match="big changed"):
        read(snapshot)


def test_a_held_file_whose_mtime_is_put_back_is_not_read(watched):
    watched.write("big", "a" * BIG)
    os.utime(watched.root / "big", (1, 1))
    snapshot = watched.take(None)
    watched.write("big", "b" * BIG)
    os.utime(watched.root / "big", (1, 1))
    with pytest.raises(CheckpointError, match="big changed"):
        read(snapshot)


@pytest.mark.parametrize("kind", ["ext4", "nfs"])
@pytest.mark.parametrize("script", ["mv big b", "ln big b", "rm big", "chmod 600 big"])
def test_a_held_file_may_be_renamed_linked_or_deleted(watched, monkeypatch, script, kind):
    monkeypatch.setattr(mounts, "_type_of", lambda _: kind)
    watched.write("big", "a" * BIG)
    snapshot = watched.take(None)
    subprocess.run(["sh", "-ec", script], cwd=watched.root, check=True)
    assert read(snapshot) == {"big": "a" * BIG}
    assert set(os.listdir(watched.root)) <= {"big", "b"}


def test_a_save_that_inotify_cannot_see_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr(mounts, "_type_of", lambda _: "lustre")
    monkeypatch.setattr(inotify.Inotify, "events", lambda _: [])
    (warning,) = warnings_after(tmp_path, "state", "echo > new; mv new state")
    assert warning.startswith("state was changed from another host")


def test_many_other_files_keep_neither_an_older_save_nor_a_large_file_unheld(watching, monkeypatch):
    watched = watching("step*", **{f"input{n}": "0" for n in range(20)}, large="a" * BIG)
    monkeypatch.setattr(held, "_AT_ONCE", resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 10)
    for number in "1234":
        watched.write("new/data", number)
        watched.rename("new", f"step{number}")
        snapshot = watched.watcher.look(watched.take, hurry=True)
        if number != "4":
            snapshot.close()
    subprocess.run(["rm", "-r", "step1", "large"], cwd=watched.root, check=True)
    assert read(snapshot).items() >= {("step1/data", "1"), ("large", "a" * BIG)}
