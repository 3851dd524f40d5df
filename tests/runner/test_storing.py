"""The three ways in which a program says that its folder is whole."""

import os
import resource
import signal
import sys

import pytest

from ckptserver import CheckpointError
from ckptserver.runner.workdir.folder import Folder
from ckptserver.runner.workdir.patterns import Patterns
from ckptserver.runner.workdir.snapshot import Snapshot
from ckptserver.runner.workdir.watch import Watcher
from tests.support.programs import ends_with, hear_line, is_alive
from tests.support.servers import eventually


def test_commit_returns_the_checkpoint_once_the_server_has_it(runs):
    code = "import ckptserver as c; print(c.commit(label='é', meta={'a': 'b'}).number)"
    runs.run(
        f'echo 1 > step; say $({sys.executable} -c "{code}") $(ckpt cat sim); exit 1', status=1
    )
    (saved,) = runs.client.list("sim")
    assert (runs.said(), saved.label, saved.meta["a"]) == (["1 1"], "é", "b")


def test_exit_85_stores_and_starts_the_program_again(runs):
    runs.run(
        "echo x >> count; say $(ckpt cat sim 2>/dev/null); [ $(wc -l < count) = 3 ] || exit 85"
    )
    assert runs.said() == ["", "x", "x x"]
    assert runs.stored() == {"count": "x\nx\nx\n"}


def test_a_watched_rename_is_stored_as_it_was_once_the_server_is_back(runs):
    script = """say up; await down; head -c 2000000 /dev/zero | tr '\\0' a > big; echo 1 > log
        echo 1 > small; echo 1 > new; mv new state; await taken
        echo 2 >> log; echo 2 > small; rm big; echo 2 > state; idle"""
    process = runs.start(script, "--watch", "state", "--append-only", "log", "--timeout", "0")
    runs.hear("up")
    runs.server.stop()
    runs.allow("down")
    hear_line(process, "it is tried again")
    runs.allow("taken")
    runs.hear("idle")
    runs.server.start()
    hear_line(process, "stored checkpoint 1")
    assert runs.stored() == {"big": "a" * 2000000, "log": "1\n", "small": "1\n", "state": "1\n"}
    process.terminate()
    assert ends_with(process, 99)
    assert runs.numbers() == [1]


def test_a_commit_that_fails_says_so_and_the_job_goes_on(runs):
    process = runs.start("say up; await down; ckpt commit; say $?; await back", "--timeout", "0")
    runs.hear("up")
    runs.server.stop()
    runs.allow("down")
    runs.hear("4")
    runs.server.start()
    runs.allow("back")
    assert "was not stored" in ends_with(process, 0)


def test_results_that_cannot_be_stored_do_not_finish_the_job(serve, runs):
    runs.server = serve("--quota", "1M")
    said = runs.run("head -c 3000000 /dev/urandom > result", status=6)
    assert "its results are only in" in said
    assert [job.state for job in runs.server.client().jobs()] == ["open"]


def test_a_watched_file_written_in_place_and_a_run_without_checkpoint_are_warned_of(runs):
    said = runs.run("echo 1 > state; exit 1", "--watch", "state", status=1)
    assert "state was written in place" in said
    assert "stored no checkpoint" in said
    assert runs.numbers() == []


def test_a_temporary_file_may_match_the_pattern_and_the_last_rename_is_not_missed(runs):
    said = runs.run("echo 1 > new.cpt; mv new.cpt a.cpt; exit 1", "--watch", "*.cpt", status=1)
    assert "warning" not in said
    assert runs.stored() == {"a.cpt": "1\n"}


def test_nothing_is_stored_after_a_kill_and_repeated_crashes_suggest_a_rejection(runs):
    crash = "echo torn > step; kill -KILL $$"
    assert "reject" not in runs.run(f"echo 1 > step; ckpt commit; {crash}", status=137)
    assert "reject" not in runs.run(crash, status=137)
    assert "`ckpt reject alice/sim --number 1`" in runs.run(crash, status=137)
    assert "--number 2`" in runs.run(f"ckpt commit; {crash}", status=137)
    assert runs.stored() == {"step": "1\n"}


def test_a_superseded_run_stops_its_program(runs):
    process = runs.start("say $$; say up; await replaced; ckpt commit; idle")
    runs.hear("up")
    runs.client.start("sim")
    runs.allow("replaced")
    assert "run 2 has replaced it" in ends_with(process, 8)
    assert not is_alive(runs.said()[0])
    assert runs.numbers() == []


def test_a_process_left_by_an_earlier_run_cannot_commit(runs):
    runs.run("say $CKPT_RUN_SOCKET; exit 1", status=1)
    runs.run(f"CKPT_RUN_SOCKET={runs.said()[0]} ckpt commit", status=8)
    assert runs.numbers() == []


def test_nothing_of_the_program_outlives_a_killed_run(runs):
    process = runs.start("sleep 100 & say $!; say $$; idle")
    runs.hear("idle")
    process.send_signal(signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, runs.said()[:2])))


@pytest.mark.parametrize("most", [100, 2000])
def test_a_folder_may_have_more_files_than_the_program_may_open(runs, most):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, most))

    runs.run("say $(ulimit -n); touch $(seq 300)", preexec_fn=limit)
    assert (runs.said(), runs.client.list("sim")[0].files) == (["100"], 300)


class Watched:
    """A watcher that looks only when it is asked, and so is as late as the test wants."""

    def __init__(self, root, pattern):
        self.root, self.warnings = root, []
        self.folder = Folder(str(root), Patterns([], "."))
        self.watcher = Watcher(self.folder, Patterns([pattern], "."), self.warnings.append)

    def write(self, name, text="1"):
        """Later than the last rename, even by a coarse clock."""
        newest = max((path.lstat().st_ctime_ns for path in self.root.rglob("*")), default=0)
        path = self.root / name
        path.parent.mkdir(exist_ok=True)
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


@pytest.fixture
def watched(tmp_path, stack):
    watched = Watched(tmp_path, "state")
    stack.callback(watched.watcher.close)
    return watched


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
