"""What storage/interface.py promises of pending groups, held against each implementation."""

import pytest

from ckptserver.model.errors import NotFound, Superseded
from tests.support.groups import add, commit, labels, parts_of
from tests.support.storage import JOB, contents, start


def test_a_whole_upload_waits_through_a_restart(place):
    for content in (b"replaced", b"kept"):
        group = add(place.storage, "tmp", 0, None, content)
    storage = place.elsewhere()
    state = storage.load(JOB)
    assert (state.checkpoints, storage.pending.find(state, group.name).bytes) == ({}, 4)
    assert contents(storage.pending.open(state, group.name)) == {b"f": b"kept"}
    commit(storage, group)
    assert labels(storage) == []
    assert contents(place.elsewhere().open_checkpoint(JOB, 1)) == {b"f": b"kept"}
    with pytest.raises(NotFound):
        place.storage.pending.open(place.storage.load(JOB), group.name)


def test_a_group_commits_once_when_whole_and_never_after_a_later_one(place):
    first, second = (add(place.storage, label, 0) for label in "ab")
    storage = place.elsewhere()
    assert not storage.pending.is_whole(JOB, second)
    assert commit(storage, second).checkpoints == {}
    assert storage.pending.arrivals(JOB, second, 0).missing() == [1]
    for label in "abc":
        add(storage, label, 1)
    assert storage.pending.is_whole(JOB, second)
    for group in (second, second, first):
        assert [each.label for each in commit(storage, group).summaries.values()] == ["b"]
    assert (labels(storage), parts_of(place.elsewhere(), 1)) == (["c"], [b"b 0", b"b 1"])


def test_a_group_is_dropped_once_and_a_fenced_run_adds_none(place):
    storage = place.storage
    group = add(storage, "a", 0)
    assert [storage.pending.drop(JOB, group) for _ in range(2)] == [True, False]
    start(storage)
    with pytest.raises(Superseded):
        add(storage, "a", 1)
    assert labels(storage) == []
