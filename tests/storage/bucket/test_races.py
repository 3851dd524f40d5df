"""Lost replies, other writers and the collector, each at the worst moment."""

from functools import partial

import pytest
from attrs import evolve

from ckptserver.model import job as rules
from ckptserver.model.errors import Unavailable
from ckptserver.storage.bucket.backend import Transient
from tests.support.races import JOB_KEY, at_first, collect
from tests.support.storage import JOB, contents, fill, open_upload, start, store


def lose_reply(meanwhile=lambda: None):
    def act(call):
        call()
        meanwhile()
        raise Transient("the connection was reset")

    return act


def bump(state):
    """A transition that shows if it is applied twice."""
    return evolve(state, record=evolve(state.record, run=state.record.run + 1), known=True)


@pytest.mark.parametrize("others", [0, 3])
def test_a_write_whose_reply_is_lost_counts_once(storages, bucket, others):
    a, b = storages
    meanwhile = lose_reply(lambda: [b.update(JOB, bump) for _ in range(others)])
    at_first(bucket, "put", "jobs/", meanwhile)
    assert a.update(JOB, bump).record.run == 1
    assert b.load(JOB).record.run == 1 + others


def test_a_write_whose_fate_cannot_be_told_is_not_repeated(storages, bucket):
    a, b = storages
    at_first(bucket, "put", "jobs/", lose_reply(lambda: [b.update(JOB, bump) for _ in range(40)]))
    with pytest.raises(Unavailable):
        a.update(JOB, bump)
    assert b.load(JOB).record.run == 41


def test_a_commit_that_loses_a_race_takes_the_next_number(storages, bucket):
    a, b = storages
    at_first(bucket, "put", "jobs/", lambda call: (store(b, {b"f": b"b"}), call()))
    assert store(a, {b"f": b"a"}) == 2
    assert [contents(b.open_checkpoint(JOB, n)) for n in (1, 2)] == [{b"f": b"b"}, {b"f": b"a"}]


def test_an_event_enters_the_history_once_despite_a_lost_reply_and_a_rival(storages, bucket):
    a, b = storages
    start(a)
    at_first(bucket, "put", "history/", lose_reply(lambda: b.append_history(JOB, {"n": 2})))
    a.append_history(JOB, {"n": 1})
    at_first(bucket, "put", "history/", lambda call: (b.append_history(JOB, {"n": 3}), call()))
    a.append_history(JOB, {"n": 4})
    assert [each["n"] for each in b.history(JOB)] == [1, 2, 3, 4]


def test_the_collector_takes_what_was_pruned_or_abandoned_and_nothing_else(storages, bucket):
    a, b = storages
    bucket.store.put(foreign := f"data/{JOB_KEY}/notes/x", b"not ours")
    for text in (b"1", b"2", b"3"):
        store(a, {b"f": text})
    fill(abandoned := open_upload(a, JOB, "abandoned"), {b"f": b"x"})
    abandoned.close(keep=False)
    assert len(bucket.data_ids()) == 5
    collect(b)
    assert len(bucket.data_ids()) == 3
    assert foreign in bucket.names()
    assert [contents(b.open_checkpoint(JOB, n)) for n in (2, 3)] == [{b"f": b"2"}, {b"f": b"3"}]


def test_a_lease_spares_an_upload_and_a_pruned_checkpoint_that_is_being_read(storages, bucket):
    a, b = storages
    a.leases._lifetime = 600
    store(b, {b"f": b"old"})
    reader = a.open_checkpoint(JOB, 1)
    store(b, {b"f": b"new"}, keep=1)
    summary = fill(upload := open_upload(a, JOB, "slow"), {b"f": b"slow"})
    collect(b, a.leases.renew)
    assert contents(reader) == {b"f": b"old"}
    assert a.update(JOB, partial(rules.commit, summary=summary, keep=2), upload).highest == 3
    upload.close(keep=False)
    collect(b, a.leases.renew)
    assert (len(bucket.data_ids()), bucket.names("servers")) == (2, [])


def test_a_reader_whose_data_was_collected_is_not_told_of_damage(storages):
    a, b = storages
    store(b, {b"f": b"old"})
    reader = a.open_checkpoint(JOB, 1)
    store(b, {b"f": b"new"}, keep=1)
    collect(b)
    with pytest.raises(Unavailable, match="removed while"):
        contents(reader)


@pytest.mark.parametrize("moment", ["before", "while marked", "after its check"])
@pytest.mark.parametrize("known", [False, True])
def test_no_commit_names_data_that_a_collector_took(storages, bucket, moment, known):
    a, b = storages
    if known:
        a.update(JOB, partial(rules.revive, now=1.0))
    summary = fill(upload := open_upload(a, JOB, "stalled"), {b"f": b"x"})
    a.leases.renew()

    def commit():
        with pytest.raises(Unavailable, match="try again"):
            a.update(JOB, partial(rules.commit, summary=summary, keep=2), upload)

    if moment == "before":
        collect(b)
        commit()
    elif moment == "while marked":
        at_first(bucket, "delete", "data/", lambda call: (commit(), call()))
        collect(b)
    else:
        at_first(bucket, "put", "jobs/", lambda call: (collect(b), call()))
        commit()
    upload.close(keep=False)
    assert (b.load(JOB).checkpoints, bucket.names("data"), bucket.names("servers")) == ({}, [], [])


def test_a_commit_that_comes_just_before_the_mark_keeps_its_data(storages, bucket):
    a, b = storages
    summary = fill(upload := open_upload(a, JOB, "stalled"), {b"f": b"x"})
    commit = partial(a.update, JOB, partial(rules.commit, summary=summary, keep=2), upload)
    at_first(bucket, "put", "jobs/", lambda call: (commit(), call()))
    collect(b)
    upload.close(keep=False)
    assert contents(b.open_checkpoint(JOB, 1)) == {b"f": b"x"}


def test_a_dead_collectors_work_is_finished_by_the_next(storages, bucket):
    a, b = storages
    for text in (b"1", b"2"):
        store(a, {b"f": text}, keep=1)
    at_first(bucket, "delete", "data/", lambda call: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        collect(a)
    assert b"doomed" in bucket.read(f"jobs/{JOB_KEY}")
    b.collector.visit(JOB_KEY)
    assert len(bucket.data_ids()) == 1
    assert b"doomed" not in bucket.read(f"jobs/{JOB_KEY}")


def test_the_data_of_an_unreadable_record_is_never_collected(storages, bucket):
    a, b = storages
    store(a, {b"f": b"1"})
    bucket.store.put(f"jobs/{JOB_KEY}", b"rubbish")
    collect(b)
    assert len(bucket.data_ids()) == 1
