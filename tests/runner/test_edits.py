"""A resume overwrites nothing that the user wrote without a copy, and the copies stay bounded."""

import os
import re
import shlex
import subprocess
import time

import pytest

from ckptserver import CheckpointError
from ckptserver.runner import resume
from ckptserver.runner.options import RunOptions
from ckptserver.runner.progress import JobProgress
from ckptserver.runner.workdir import stamp, strays
from ckptserver.runner.workdir.folder import Folder
from ckptserver.runner.workdir.patterns import Patterns
from tests.support.programs import files_in
from tests.support.trees import make_tree, snapshot


class Job:
    """Resumes in this process. What happens inside `with job.run()` is the program's doing."""

    def __init__(self, client, folder):
        self.client, self.folder = client, folder

    def _prepare(self, prefer=()):
        self.told, self.warned = [], []
        none = Patterns([], ".")
        given = dict.fromkeys(("watch", "append_only", "exclude"), none) | {
            "job": "sim",
            "folder": str(self.folder),
            "require": [],
            "prefer_local": Patterns(prefer, "."),
            "tell": self.told.append,
            "warn": self.warned.append,
        }
        options = RunOptions(**dict.fromkeys(RunOptions._fields, False) | given)
        time.sleep(0.011)  # a tick of the clock that dates files
        return JobProgress(self.client._ops, options, None), Folder(str(self.folder), none)

    def run(self, prefer=()):
        progress, folder = self._prepare(prefer)
        progress.run = self.client.start("sim")
        self.folder.mkdir(exist_ok=True)
        return resume.resumed(progress, folder)

    def resume(self, prefer=()):
        with self.run(prefer):
            pass

    def fetch_results(self):
        resume.restore_results(*self._prepare())

    def write(self, files):
        make_tree(self.folder, files)

    def edit(self, files):
        time.sleep(0.011)
        self.write(files)

    def commit(self):
        names = [path for path in self.folder.iterdir() if not path.name.startswith(".ckpt")]
        self.client.store("sim", names)

    def kept(self):
        return files_in(self.folder / ".ckpt-strays")


@pytest.fixture
def job(client, target):
    return Job(client, target)


def follow(advice):
    """Runs the command in it, and returns its flags."""
    command, flags = re.findall(r"`((?:mv|--)[^`]*)`", advice)
    subprocess.run(command, shell=True, check=True, cwd="/")
    return shlex.split(flags)


def test_an_edit_is_kept_and_named_and_the_advice_makes_it_run(runs, tmp_path):
    name = "my job[1]'s.sh"
    make_tree(runs.folder, {name: "say v1; echo 1 > step; ckpt commit; echo torn > step; exit 1"})
    script = f". {shlex.quote('./' + name)}"
    runs.run(script, status=1)
    make_tree(runs.folder, {name: (mended := "say v2 $(cat step)")})
    (warning,) = [line for line in runs.run(script, "-q", status=1).splitlines() if "`mv" in line]
    assert f"{runs.folder}/{name} differed from the checkpoint" in warning
    assert files_in(runs.folder)[f".ckpt-strays/run-2/{name}"] == mended
    assert "warning" not in runs.run(script, *follow(warning))
    assert runs.said() == ["v1", "v1", "v2 1"]
    assert runs.stored() == {name: mended, "step": "1\n"}


def make(path, kind, text):
    if kind == "folder":
        make_tree(path, {"inner": text})
    elif kind == "link":
        path.symlink_to(text)
    else:
        path.write_text(text)


@pytest.mark.parametrize("case", ["own folder", "other folder", "finished"])
def test_any_kind_is_kept_from_any_other_and_the_advice_brings_it_back(job, tmp_path, case):
    kinds = ("file", "link", "folder")
    pairs = {f"{old}-{new}": (old, new) for old in kinds for new in kinds}
    # A link may lead to just what the checkpoint holds.
    make_tree(tmp_path / "mine", {"inner": "stored"})
    with job.run():
        for name, (old, _) in pairs.items():
            make(job.folder / name, old, "stored")
        job.commit()
    stored = snapshot(job.folder)
    if case == "other folder":
        (job.folder.parent / "other").mkdir()
        job.folder = job.folder.parent / "other"
    time.sleep(0.011)
    for name, (_, new) in pairs.items():
        subprocess.run(["rm", "-rf", job.folder / name], check=True)
        make(job.folder / name, new, str(tmp_path / "mine"))
    mine = {path: facts[2] for path, facts in snapshot(job.folder).items()}
    if case == "finished":
        job.client.finish("sim")
    job.fetch_results() if case == "finished" else job.resume()
    assert {
        path: facts for path, facts in snapshot(job.folder).items() if path[:1] != b"."
    } == stored
    assert len(job.warned) == len(pairs)
    patterns = [follow(warning)[1] for warning in job.warned]
    if case != "finished":
        job.resume(patterns)
    found = snapshot(job.folder)
    assert {path: found[path][2] for path in mine} == mine
    assert files_in(tmp_path / "mine") == {"inner": "stored"}


def test_what_the_job_left_is_no_warning_and_every_kind_of_edit_is(job):
    job.write(dict.fromkeys(("during", "same size", "mode", "touched", "untouched"), "old"))
    with job.run():
        job.write({"state": "1"})
        job.commit()
        job.write({"state": "torn", "half": "x", "during": "new"})
    mtime = (job.folder / "same size").stat().st_mtime_ns
    job.edit({"same size": "new", "touched": "old", "added/file": "new"})
    os.utime(job.folder / "same size", ns=(mtime, mtime))
    (job.folder / "mode").chmod(0o755)
    (job.folder / "added").chmod(0o500)
    job.resume()
    named = {re.match(f"{job.folder}/(.*?) (differed|is not)", text)[1] for text in job.warned}
    assert named == {"during", "same size", "mode", "added"}
    edits = {"during": "new", "same size": "new", "mode": "old", "added/file": "new"}
    left = {"state": "torn", "half": "x"}
    assert job.kept() == {f"run-2/{name}": text for name, text in (edits | left).items()}
    assert (job.folder / ".ckpt-strays/run-2/added").stat().st_mode & 0o077 == 0


def test_an_edit_made_while_the_checkpoint_is_fetched_is_kept(job, monkeypatch):
    job.write({"script": "old"})
    job.commit()
    os.utime(job.folder / "script", (1, 1))
    monkeypatch.setattr(
        "ckptserver.client.restore.install.set_marker", lambda *_: job.edit({"script": "new"})
    )
    monkeypatch.setattr("ckptserver.client.restore.install.clear_marker", lambda *_: None)
    job.resume()
    assert job.kept() == {"run-1/script": "new"}


def test_after_a_kill_all_is_in_doubt_and_the_latest_change_is_named_first(job, monkeypatch):
    monkeypatch.setattr(stamp.Stamp, "_refresh", lambda *_: None)
    names = [f"state{index}" for index in range(30)]
    with job.run():
        job.write(dict.fromkeys([*names, "script"], "1"))
        job.commit()
        job.write(dict.fromkeys(names, "torn"))
    job.edit({"script": "mended"})
    job.resume()
    assert len(job.kept()) == 31
    assert job.warned[0].startswith(f"{job.folder}/script differed")
    assert len(job.warned) == 21


def test_copies_are_bounded_and_the_users_newest_stay(job, monkeypatch):
    for module, name, most in [
        (strays, "MOST_VERSIONS", 2),
        (strays, "MOST_FILES", 4),
        (strays, "MOST_BYTES", 100),
        (resume, "MOST_BYTES", 100),
        (resume, "SMALL", 10),
    ]:
        monkeypatch.setattr(module, name, most)
    with job.run():
        job.write({"state": "0", "script": "0", "big": "0"})
        job.commit()
    job.edit({"state": "by hand", "input": "x" * 1000, ".ckpt-strays/run-1/unlisted": "x"})
    warned = []
    for number in range(2, 9):
        with job.run():
            warned += job.warned
            job.write({"state": "torn", "big": "x" * 101, f"tmp{number}": "x" * 60})
        job.edit({"script": f"edit {number}"})
        if number == 3:
            job.write({".ckpt-strays/run-3/tmp2": "worked on there"})
    kept = job.kept()
    assert {name: kept.pop(name) for name in ("run-2/state", "run-2/input", "run-3/tmp2")} == {
        "run-2/state": "by hand",
        "run-2/input": "x" * 1000,
        "run-3/tmp2": "worked on there",
    }
    assert sorted(name for name in kept if not name.startswith("run-8")) == [
        "run-1/unlisted",
        "run-6/script",
        "run-6/state",
        "run-7/script",
        "run-7/state",
        "run-7/tmp6",
    ]
    deleted = " ".join(text for text in warned if text.startswith("deleted"))
    assert all(f"run-{number}/script" in deleted for number in (3, 4, 5))
    assert any(f"{job.folder}/big" in text and "no copy" in text for text in warned)
    assert not (job.folder / ".ckpt-strays/run-4").exists()


def test_a_preferred_file_is_restored_only_where_it_is_missing(job):
    with job.run():
        job.write({"a.py": "old", "b.py": "old"})
        job.commit()
    job.edit({"a.py": "new", "lib/c.py": "new"})
    (job.folder / "b.py").unlink()
    job.resume(["*.py"])
    assert files_in(job.folder) == {"a.py": "new", "b.py": "old", "lib/c.py": "new"}
    assert job.warned == []


def test_nothing_is_replaced_if_its_copy_cannot_be_kept(job):
    job.write({"script": "old"})
    job.commit()
    job.edit({"script": "new", ".ckpt-strays": "a file"})
    with pytest.raises(CheckpointError, match=r"script differs .*--prefer-local"):
        job.resume()
    assert (job.folder / "script").read_text() == "new"
