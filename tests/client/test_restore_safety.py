"""A restore that is killed, that meets a strange target, or that is given a wrong manifest."""

import itertools
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptserver import CheckpointError, Damaged
from ckptserver.model.blocks import digest_of
from ckptserver.model.summary import decode_summary, encode_summary
from tests.support.crash.calls import intercepted
from tests.support.crash.forking import restore_killed_at
from tests.support.restores import MARKER
from tests.support.trees import contents, make_tree, snapshot

OLD = {"state": b"old 1", "a/deep": b"old 2", "was-file": b"old 3", "mine": b"old 4"}
KEY = digest_of(b"alice/sim").hex()[:16]
STAGING = f".ckpt-staging-{KEY}"


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.lengthy
def test_a_client_killed_at_any_step_leaves_old_files_or_a_marker_and_the_next_mends_it(
    server, client, stored, target, exact
):
    def visible():
        return {path: facts for path, facts in snapshot(target).items() if path[:1] != b"."}

    outcomes = []
    for step in itertools.count():
        make_tree(target, OLD)
        old = visible()
        new = stored if exact else stored | {b"mine": old[b"mine"]}
        killed = restore_killed_at(step, server, "sim", target, exact=exact)
        if (target / MARKER).exists():
            outcomes.append("marked")
            for path in [f"{target}/.", target] + [target / "a"] * (visible() not in (old, new)):
                with pytest.raises(CheckpointError, match="holds an unfinished restore"):
                    client.store("other", path)
        else:
            assert visible() in (old, new)
            outcomes.append("old" if visible() == old else "new")
        client.restore("sim", target, exact=exact)
        assert snapshot(target) == new
        shutil.rmtree(target)
        if not killed:
            break
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == ["old", "marked", "new"]


PLANTS = {
    "link to a folder": lambda path, outside: path.symlink_to(outside),
    "link to a file": lambda path, outside: path.symlink_to(outside / "file"),
    "dangling link": lambda path, outside: path.symlink_to(outside / "absent"),
    "hard link": lambda path, outside: path.hardlink_to(outside / "file"),
    "fifo": lambda path, outside: os.mkfifo(path),
    "locked folder": lambda path, outside: path.mkdir(0),
}
PLACES = ["state", "link", "a", "a/deep", MARKER, STAGING, f"{STAGING}/0", f"{STAGING}/1"]
PLACES += [f"{MARKER}/{KEY}", f"{MARKER}/{KEY}.new"]


@pytest.mark.parametrize("plant", PLANTS)
def test_nothing_in_the_target_leads_a_restore_outside_it(client, stored, target, outside, plant):
    for place, exact in itertools.product(PLACES, (False, True)):
        (target / place).parent.mkdir(parents=True)
        PLANTS[plant](target / place, outside)
        client.restore("sim", target, exact=exact)
        assert snapshot(target) == stored, place
        shutil.rmtree(target)


def test_exact_deletes_strays_without_following_them(client, stored, target, outside):
    make_tree(target, {"stray/locked/file": "x", "a/stray": "x", "state/in-the-way": "x"})
    for index, plant in enumerate(PLANTS.values()):
        for folder in (target, target / "stray", target / "state"):
            plant(folder / str(index), outside)
    (target / "stray/locked").chmod(0o500)
    client.restore("sim", target, exact=True)
    assert snapshot(target) == stored


def test_a_folder_of_other_files_is_not_given_up_for_a_file(client, stored, target):
    make_tree(target, {"a/deep/mine": "x", "state": "old"})
    before = snapshot(target)
    with pytest.raises(CheckpointError, match="a/deep is a folder with files in it"):
        client.restore("sim", target)
    assert snapshot(target) == before


def folder(path):
    return {"type": "folder", "path": path, "mode": 0o777, "mtime_ns": 0}


def file(path):
    return folder(path) | {"type": "file", "size": 0, "digests": ""}


def link(path, to):
    return folder(path) | {"type": "link", "target": str(to)}


def rewrite_manifest(server, entries):
    path = server.job_folder("alice/sim") / "000001/manifest.jsonl"
    lines = b"".join(json.dumps(entry).encode() + b"\n" for entry in entries)
    summary = decode_summary(path.read_bytes())._replace(
        entries_bytes=len(lines), entries_digest=digest_of(lines).hex()
    )
    path.write_bytes(lines + encode_summary(summary))


WRONG_MANIFESTS = {
    "dots": lambda out: [file("../beside/outside/file")],
    "escaped dots": lambda out: [file("%2E%2E%2Fbeside%2Foutside%2Ffile")],
    "dots as a folder": lambda out: [folder(".."), folder("../beside")],
    "absolute": lambda out: [file(f"{out}/file")],
    "no name": lambda out: [folder("")],
    "nul": lambda out: [file("a%00b")],
    "through a link": lambda out: [link("a", out), file("a/file")],
    "link, then folder": lambda out: [link("a", out), folder("a"), file("a/file")],
    "folder, then link": lambda out: [folder("a"), link("a", out), file("a/file")],
    "link, then file": lambda out: [link("a", out / "file"), file("%61")],
    "the marker": lambda out: [link(MARKER, out)],
    "the staging": lambda out: [link(STAGING, out)],
}


@pytest.mark.parametrize("wrong", WRONG_MANIFESTS)
def test_no_manifest_leads_a_restore_outside_its_target(
    server, client, stored, target, outside, wrong
):
    rewrite_manifest(server, [folder("a"), file("a/sound")])
    client.restore("sim", target)
    before = snapshot(target)
    assert list(before) == [b"a", b"a/sound"]
    rewrite_manifest(server, WRONG_MANIFESTS[wrong](outside))
    with pytest.raises(Damaged):
        client.restore("sim", target, exact=True)
    assert snapshot(target) == before


def test_two_restores_of_one_job_take_turns(server, client, stored, target):
    target.mkdir()
    second_waits, staged = threading.Event(), threading.Event()

    def hold_the_first(name, call):
        if not staged.is_set():
            staged.set()
            assert second_waits.wait(20)
        return call()

    def progress(news):
        if news.phase == "retrying":
            second_waits.set()

    with ThreadPoolExecutor() as threads, intercepted(["utime"], hold_the_first):
        first = threads.submit(client.restore, "sim", target)
        assert staged.wait(20)
        server.client().restore("sim", target, progress=progress)
        first.result()
    assert snapshot(target) == stored


def test_a_restore_survives_another_that_ends_just_as_it_begins(client, stored, target):
    (target / STAGING).mkdir(parents=True)
    ended = []

    def other_one_ends(name, call):
        if call.args[0] == STAGING.encode() and not ended:
            ended.append((target / STAGING).rmdir())
        return call()

    with intercepted(["open"], other_one_ends):
        client.restore("sim", target)
    assert ended
    assert snapshot(target) == stored


def test_a_planted_staging_folder_is_not_used(client, stored, target):
    (target / STAGING).mkdir(parents=True)
    (target / STAGING).chmod(0o777)
    modes = set()
    client.restore("sim", target, progress=lambda _: modes.add((target / STAGING).stat().st_mode))
    assert {mode & 0o077 for mode in modes} == {0}


def test_restores_of_several_jobs_share_one_target(server, client, tree, target):
    ranks = {f"rank{n}": {f"shared/{n}": b"%d" % n, f"{n}": b"top"} for n in range(4)}
    for job, files in ranks.items():
        client.store(job, tree(files))
    with ThreadPoolExecutor(len(ranks)) as threads:
        for _ in range(5):
            list(threads.map(lambda job: client.restore(job, target), ranks))
            assert sorted(os.listdir(target)) == ["0", "1", "2", "3", "shared"]
            assert contents(target) == {k: v for files in ranks.values() for k, v in files.items()}
            shutil.rmtree(target)


@pytest.mark.timeout(30)
def test_junk_in_a_marker_neither_hangs_a_store_nor_hides_the_mark(client, target):
    make_tree(target, {"state": "x", "other": "x"})
    (target / MARKER / "folder").mkdir(parents=True)
    os.mkfifo(target / MARKER / "fifo")
    (target / MARKER / KEY).write_bytes(b"state\0")
    assert client.store("sim", target / "other").files == 1
    with pytest.raises(CheckpointError, match="unfinished restore"):
        client.store("sim", target / "state")


def test_a_target_that_does_not_exist_may_end_in_a_dot(client, tree, target):
    client.store("sim", tree({"a": "a"}))
    client.restore("sim", f"{target}/.")
    assert contents(target) == {"a": b"a"}
