"""Pending parts against the collector and other servers, each at the worst moment."""

from contextlib import closing

import pytest

from ckptserver.model.errors import Damaged, Unavailable
from tests.support.groups import add, commit, labels, parts_of
from tests.support.races import at_first, collect
from tests.support.storage import JOB, contents, fill, open_upload, start, store


def at_member(bucket, act):
    """`act` takes the place of the next write of a member."""

    def around(call, method, key, _):
        if method != "put" or "/part-" not in key:
            return call()
        bucket.faults.mend()
        return act(call)

    bucket.faults.around = around


@pytest.mark.parametrize("listed_one_by_one", [0, 32])
def test_the_collector_spares_a_live_runs_parts_and_leaves_nothing_else(
    storages, bucket, monkeypatch, listed_one_by_one
):
    monkeypatch.setattr("ckptserver.storage.bucket.collector._LISTED_ONE_BY_ONE", listed_one_by_one)
    a, b = storages
    add(a, "missed", 0), add(a, "a", 0, content=b"replaced"), add(a, "a", 0)
    collect(b)
    assert len(bucket.data_ids()) == 2 + 2
    commit(b, add(b, "a", 1))
    add(a, "next", 0)
    start(b)
    collect(b)
    assert (len(bucket.data_ids()), parts_of(b, 1)) == (1 + 2, [b"a 0", b"a 1"])


@pytest.mark.parametrize("stalls", ["when sealed", "before its member"])
def test_a_part_that_was_collected_is_refused_and_replaces_nothing(storages, bucket, stalls):
    a, b = storages
    add(a, "a", 0)
    if stalls == "before its member":
        at_member(bucket, lambda write: (collect(b), write()))
    with pytest.raises(Unavailable, match="gone from the bucket"):
        add(a, "a", 0, content=b"new", sealed=lambda: stalls == "when sealed" and collect(b))
    commit(b, add(b, "a", 1))
    assert parts_of(b, 1) == [b"a 0", b"a 1"]


def test_a_member_whose_data_has_gone_is_neither_committed_nor_vouched_for(storages, bucket):
    a, b = storages
    group = add(b, "a", 0)
    at_member(bucket, lambda write: (collect(b), write()))
    with pytest.raises(Unavailable):
        add(a, "a", 1, upload="retried")
    assert commit(b, group).checkpoints == {}
    assert b.pending.find(b.load(JOB), group.name, 1) is None
    commit(b, add(b, "a", 1, upload="retried"))
    assert parts_of(a, 1) == [b"a 0", b"a 1"]


@pytest.mark.parametrize("write", [1, 2], ids=["before it is suspected", "before it is doomed"])
def test_a_collector_that_has_missed_a_member_loses_no_acknowledged_part(storages, bucket, write):
    """The part arrives after the collector has chosen its data, just before one of its marks."""
    a, b = storages
    group, outcome = add(a, "a", 0), []

    def arrive(mark):
        try:
            outcome.append(a.pending.add(JOB, group, 1, summary, upload))
        except Unavailable:
            outcome.append(None)
        return mark()

    def second(mark):
        mark()
        at_first(bucket, "put", "jobs/", arrive)

    summary = fill(upload := open_upload(a, JOB, "late"), {b"f": b"a 1"}, label="a", parts=2)
    at_first(bucket, "put", "jobs/", arrive if write == 1 else second)
    collect(b)
    upload.close(keep=False)
    assert [bool(each) for each in outcome] == [write == 1]
    commit(b, group if write == 1 else add(b, "a", 1))
    assert parts_of(b, 1) == [b"a 0", b"a 1"]


@pytest.mark.parametrize("meanwhile", ["the same group", "a later group"])
def test_a_stalled_commit_adds_nothing_after_another(storages, bucket, meanwhile):
    a, b = storages
    groups = [add(a, label, rank) for label in "ab" for rank in range(2)]
    other = groups[0 if meanwhile == "the same group" else -1]
    at_first(bucket, "put", "jobs/", lambda write: (commit(b, other), write()))
    assert [each.label for each in commit(a, groups[0]).summaries.values()] == [other.label]


def test_a_step_that_a_stalled_server_stores_again_does_not_commit_again(storages):
    a, b = storages
    for storage, label in ((a, "a"), (a, "b"), (a, "c"), (b, "a")):
        groups = [add(storage, label, rank, upload=f"{label}{rank}") for rank in range(2)]
        state = commit(storage, groups[0])
    assert ([each.label for each in state.summaries.values()], labels(a)) == (["b", "c"], [])


def test_an_open_part_keeps_the_others_from_the_collector(storages, bucket):
    a, b = storages
    add(a, "a", 0), commit(a, add(a, "a", 1))
    with closing(b.open_checkpoint(JOB, 1, 0)) as reader:
        store(a, {b"f": b"newer"}, keep=1)
        collect(a, between=b.leases.renew)
        assert contents(reader.sibling(1)) == {b"f": b"a 1"}
    collect(a, between=b.leases.renew)
    assert len(bucket.data_ids()) == 1


def test_with_a_lost_index_the_parts_are_damaged_but_not_collected(storages, bucket):
    a, b = storages
    add(a, "a", 0), commit(a, add(a, "a", 1))
    parts_of(a, 1)
    bucket.store.delete([key for key in bucket.names("data") if key.endswith("/parts")])
    for call in (lambda: a.open_checkpoint(JOB, 1), lambda: parts_of(b, 1), lambda: collect(b)):
        with pytest.raises(Damaged, match="parts is missing"):
            call()
    assert len([key for key in bucket.names("data") if "/pack-" in key]) == 2
