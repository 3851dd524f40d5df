"""What storage/interface.py promises, held against each of its implementations."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from ckptserver.model import job as rules
from ckptserver.model.blocks import BLOCK_SIZE as MIB
from ckptserver.model.blocks import digest_of
from ckptserver.model.errors import CheckpointError, NotFound, Superseded
from ckptserver.model.manifest import read_digests
from ckptserver.model.names import Job
from ckptserver.service.transfer.verify import verify_checkpoint
from tests.support.storage import JOB, contents, fill, open_upload, start, store
from tests.support.trees import noise


@pytest.fixture
def storage(place):
    return place.storage


def test_a_job_that_nobody_wrote_is_unknown_and_stays_so(storage):
    assert storage.update(JOB, lambda same: same) == rules.JobState(JOB)
    storage.append_history(JOB, {"event": "restore"})
    assert not storage.load(JOB).known
    assert (storage.owners(), list(storage.jobs("alice")), storage.history(JOB)) == ([], [], [])
    with pytest.raises(NotFound):
        storage.open_checkpoint(JOB, 1)


TREES = {
    "nothing": {},
    "no data": {b"empty": b"", b"folder": None, b"hole": bytes(2 * MIB), b"zeros": bytes(9)},
    "odd names": {b"\xff \n": None, b"\xff \n/%2F?": b"a", b"x" * 255: b"b"},
    "a full pack": {b"a": noise(8 * MIB)},
    "packs that end within files": {
        b"a": bytes(MIB) + noise(7 * MIB + 5),
        b"b": noise(MIB) + bytes(MIB) + noise(7 * MIB + 1, 1),
        **{b"c%d" % index: noise(300_000, index) for index in range(6)},
    },
}


@pytest.mark.parametrize("name", TREES)
def test_what_was_committed_comes_back_here_and_elsewhere(place, name):
    assert store(place.storage, TREES[name]) == 1
    assert contents(place.storage.open_checkpoint(JOB, 1)) == TREES[name]
    store_id, other = place.storage.store_id, place.elsewhere()
    assert other.store_id == store_id
    assert contents(other.open_checkpoint(JOB, 1)) == TREES[name]
    assert sum(verify_checkpoint(other, JOB, 1)) == other.load(JOB).summaries[1].bytes


def test_a_manifest_may_be_longer_than_a_pack(place, monkeypatch):
    for module in ("uploader", "reader", "packs"):
        monkeypatch.setattr(f"ckptserver.storage.bucket.data.{module}.PACK_BYTES", 1000)
    store(place.storage, files := {b"%d" % index: noise(300, index) for index in range(20)})
    assert contents((other := place.elsewhere()).open_checkpoint(JOB, 1)) == files
    assert sum(verify_checkpoint(other, JOB, 1)) == 6000


def test_a_range_can_be_read_without_what_comes_before_it(place):
    store(place.storage, {b"a": (content := noise(9 * MIB))})
    with closing(place.elsewhere().open_checkpoint(JOB, 1)) as reader:
        assert reader.fetch(b"a", 8 * MIB + 3, 100) == 100
        with open(reader.open_file(b"a"), "rb") as file:
            assert os.pread(file.fileno(), 100, 8 * MIB + 3) == content[8 * MIB + 3 :][:100]


def test_a_transition_that_raises_changes_nothing(storage):
    before = start(storage)
    with pytest.raises(Superseded):
        store(storage, {b"a": b"late"}, run=0)
    assert storage.load(JOB) == before


def test_numbers_rise_through_pruning_and_removal(place):
    assert [store(place.storage, {b"a": b"x"}) for _ in range(3)] == [1, 2, 3]
    place.storage.update(JOB, partial(rules.remove, number=3, removal="r", now=1.0))
    other = place.elsewhere()
    assert list(other.load(JOB).checkpoints) == [2]
    assert store(other, {b"a": b"x"}) == 4
    with pytest.raises(NotFound):
        other.open_checkpoint(JOB, 3)


def test_racing_updates_are_each_applied_once(storage):
    with ThreadPoolExecutor(4) as threads:
        states = list(threads.map(lambda key: start(storage, key=str(key)), range(12)))
    assert sorted(state.record.run for state in states) == list(range(1, 13))


def test_marks_last_as_long_as_their_checkpoint(place):
    store(place.storage, {b"a": b"x"})
    place.storage.update(JOB, partial(rules.reject, number=1, undo=False, now=1.0))
    place.storage.update(JOB, partial(rules.set_damage, number=1, damage="bad"))
    record = (other := place.elsewhere()).load(JOB).record
    assert (record.rejected, record.damaged) == ({1}, {1: "bad"})
    store(other, {b"a": b"y"}, keep=1)
    assert (other.load(JOB).record.rejected, other.load(JOB).record.damaged) == (set(), {})


def test_a_reader_outlasts_the_removal_of_its_checkpoint(place):
    store(place.storage, {b"a": b"first"})
    reader = (other := place.elsewhere()).open_checkpoint(JOB, 1)
    store(other, {b"a": b"second"}, keep=1)
    other.reclaim()
    assert contents(reader) == {b"a": b"first"}


def test_blocks_are_reused_from_a_base_and_checked(place):
    store(place.storage, files := {b"a": noise(MIB + 9)})
    with closing((other := place.elsewhere()).open_checkpoint(JOB, 1)) as base:
        assert store(other, files, reuse=True, base=base) == 2
        with pytest.raises(CheckpointError, match="no longer holds"):
            store(other, {b"a": b"other"}, reuse=True, base=base)
    assert contents(place.elsewhere().open_checkpoint(JOB, 2)) == files


def test_a_kept_upload_is_resumed(place):
    upload = open_upload(storage := place.storage, JOB, "id")
    upload.begin_file(b"a", None)
    upload.write(0, content := noise(MIB), digest_of(content))
    upload.flush()
    upload.close(keep=True)
    assert storage.kept_uploads("alice").data == MIB
    upload = open_upload(storage, JOB, "id")
    assert read_digests(upload.resume()) == {"a": digest_of(content)}
    summary = fill(upload, {b"a": content}, reuse=True)
    storage.update(JOB, partial(rules.commit, summary=summary, keep=2), upload)
    upload.close(keep=True)
    assert storage.drop_uploads(0) == 0
    assert contents(place.elsewhere().open_checkpoint(JOB, 1)) == {b"a": content}


def test_any_names_are_listed_as_they_were_given(place):
    names = ["sim", "sim/x", "..", "a b?%2F+&", "ü" * 500, "a=b,c+d@e"]
    jobs = {Job(owner, name) for owner in ("alice", "b ö") for name in names}
    for job in jobs:
        start(place.storage, job)
    other = place.elsewhere()
    assert other.owners() == ["alice", "b ö"]
    assert {state.job for owner in other.owners() for state in other.jobs(owner)} == jobs


def test_a_history_keeps_its_order_and_its_bound(place):
    start(place.storage)
    place.storage.append_history(JOB, {"event": "start"})
    for index in range(40):
        place.storage.append_history(JOB, {"event": "store", "n": index, "detail": "x" * 10_000})
    first, *rest = place.elsewhere().history(JOB)
    assert first == {"event": "start"}
    assert 5 < len(rest) < 30
    assert [each["n"] for each in rest] == list(range(40 - len(rest), 40))


def test_a_tombstone_is_listed_until_it_is_forgotten(storage):
    store(storage, {b"a": b"x"})
    storage.append_history(JOB, {"event": "store"})
    storage.update(JOB, partial(rules.remove, number=None, removal="r", now=1.0))
    assert [(state.exists, state.highest) for state in storage.jobs("alice")] == [(False, 1)]
    storage.update(JOB, partial(rules.forget, removed_before=2.0))
    assert (list(storage.jobs("alice")), storage.history(JOB)) == ([], [])
    assert store(storage, {b"a": b"x"}) == 1
