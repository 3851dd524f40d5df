"""A fleet of the release's servers is upgraded in service, as docs/admin/operations.md says."""

import shutil
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import eventually
from tests.support.trees import make_tree
from tests.system.compat.fleets import Fleet
from tests.system.compat.versions import CHECKOUT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture
def fleet(tmp_path, stack, new_bucket, monkeypatch):
    return Fleet(tmp_path, stack, new_bucket(), monkeypatch)


def store(user, job, label, rank, of=2):
    make_tree(user.folder, {(name := f"{job}-{rank}"): f"{label} {rank}"})
    return user.json(f"store {job} {name} --part {rank}/{of} --label {label}")["number"]


def assert_holds(user, job, label, of=2):
    parts = [user.ckpt(f"cat {job} --part {rank} --label {label}") for rank in range(of)]
    assert parts == [f"{label} {rank}" for rank in range(of)]


def test_the_documented_steps_lose_no_part_while_the_releases_clients_go_on(release, fleet):
    a, b, c = old = [fleet.start(release, name) for name in "abc"]
    user, on = fleet.user(release, *old), {each: fleet.user(release, each) for each in old}
    for daemon, name in zip(old, "abc", strict=True):
        assert store(on[daemon], f"waits-on-{name}", "s", 0) is None
    # Under the release, parts on different servers never join.
    assert [store(on[a], "split", "s", 0), store(on[b], "split", "s", 1)] == [None, None]
    assert [store(on[a], "passed", "s1", 0), store(on[b], "passed", "s1", 1)] == [None, None]
    assert [store(on[c], "passed", "s2", rank) for rank in (0, 1)] == [None, 1]
    # One rank is a step ahead, so s2 began before s1 became a checkpoint.
    ahead = [store(on[a], "ahead", *each) for each in (("s1", 0), ("s2", 0), ("s1", 1))]
    assert ahead == [None, None, 1]
    upgraded, steps = threading.Event(), []

    def job():
        while not upgraded.is_set():
            steps.append(max(store(user, "live", f"s{len(steps)}", rank) or 0 for rank in (0, 1)))

    def after_a_step():
        done = len(steps)
        eventually(lambda: len(steps) > done + 1 or running.done(), 300)

    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(job)
        try:
            after_a_step()
            a.stop(), b.stop()
            after_a_step()
            c.stop()
            new = [fleet.start(CHECKOUT, name) for name in "ab"]
            after_a_step()
            new.append(fleet.start(CHECKOUT, "c"))
            after_a_step()
        finally:
            upgraded.set()
        running.result()

    numbers = [number for number in steps if number]
    assert numbers == sorted(set(numbers))
    # A step that two servers shared before they could join it has given way to the next.
    assert len(numbers) >= len(steps) - 2
    assert_holds(user, "live", f"s{len(steps) - 1}")
    assert [each["label"] for each in user.json("ls passed")] == ["s2"]
    for each in new:
        each.stop()
        assert not [*each.spool.glob("aside/*"), *each.events("internal-error")]
        shutil.rmtree(each.spool)
    user = fleet.user(release, fleet.start(CHECKOUT, "d"))
    assert_holds(user, "split", "s")
    assert store(user, "ahead", "s2", 1) == 2
    assert_holds(user, "ahead", "s2")
    for name in "abc":
        assert store(user, f"waits-on-{name}", "s", 1) == 1
        assert_holds(user, f"waits-on-{name}", "s")
    eventually(lambda: len(fleet.data_ids("waits-on-a")) == 1 + 2, 120)


def test_the_first_part_stops_a_server_of_the_release_for_good(release, fleet):
    old, new = fleet.start(release, "a"), fleet.start(CHECKOUT, "b")
    assert store(fleet.user(release, old), "sim", "s", 0) is None
    user = fleet.user(CHECKOUT, old, new)
    assert store(fleet.user(release, new), "sim", "s", 1) is None
    assert len(new.events("format-raised")) == 1
    assert "upgrade ckptserver" in eventually(lambda: old.events("bucket-lost"), 60)[0]["error"]
    with pytest.raises(urllib.error.HTTPError, match="503") as unhealthy:
        old.get("/healthz")
    unhealthy.value.close()
    fleet.user(release, old).ckpt("ls sim", env={"CKPT_TIMEOUT": "1s"}, status=4)
    assert [store(user, "third", "s", rank) for rank in (0, 1)] == [None, 1]
    old.stop()
    with pytest.raises(AssertionError, match="has format 2"):
        fleet.start(release, "a")
    fleet.start(CHECKOUT, "a")
    assert_holds(user, "sim", "s")


def test_a_server_that_has_not_noticed_the_new_format_does_no_harm(release, fleet):
    """The old FORMAT is put back, so that its collector and its commits go on."""
    old, new = fleet.start(release, "a"), fleet.start(CHECKOUT, "b")
    user, lagging = fleet.user(CHECKOUT, new), fleet.user(release, old)
    before = fleet.bucket.get("FORMAT").content
    assert [store(user, "sim", "s1", rank) for rank in (0, 1)] == [None, 1]
    assert [store(user, job, "s2", 0) for job in ("sim", "waiting")] == [None, None]
    new.stop()
    fleet.bucket.put("FORMAT", before)
    lagging.ckpt("store control sim-0")
    for job in ("sim", "waiting"):
        assert lagging.ckpt(f"store {job} sim-0", status=None) != 0
    for _ in range(2):  # so that a whole sweep has passed the other jobs too
        fleet.bucket.put(f"data/alice/control/{'0' * 24}/pack-00000000", b"garbage")
        eventually(lambda: len(fleet.data_ids("control")) == 1, 120)
    old.stop()
    fleet.start(CHECKOUT, "b")
    assert [store(user, job, "s2", 1) for job in ("sim", "waiting")] == [2, 1]
    for job, label in (("sim", "s1"), ("sim", "s2"), ("waiting", "s2")):
        assert_holds(user, job, label)
