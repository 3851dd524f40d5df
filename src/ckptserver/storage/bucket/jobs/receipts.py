"""Each commit leaves a receipt beside its data, from which a job's lost record is guessed."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ....model.errors import CheckpointError, Damaged
from ....model.fields import Fields, count, required
from ....model.names import Job, plural
from ....model.record import guess_state
from ....model.summary import Summary, checksummed, load_checksummed, parse_summary
from ..bucket import Bucket
from ..layout import DATA, RECEIPT, data_folder, is_id, key_of, manifest_name
from . import index
from .records import JobObject, parse_ids


class _Receipt(NamedTuple):
    number: int
    ids: tuple[str, ...]
    summary: Summary
    removed: bool


def write(bucket: Bucket, before: JobObject, after: JobObject, added: Iterable[int]) -> None:
    """The receipts of what a change has added, and then the notes of what it has removed."""
    gone = [number for number, ids in before.data.items() if after.data.get(number) != ids]
    for key, content in (*_encode(after, added), *_encode(before, gone, removed=True)):
        bucket.put(key, content)


def write_missing(bucket: Bucket, stored: JobObject, numbers: Iterable[int]) -> None:
    """For a server that died just after its commit. Never undoes the note of a removal."""
    for key, content in _encode(stored, numbers):
        if bucket.peek(key) is None:
            bucket.swap(key, content, None)


def _encode(
    stored: JobObject, numbers: Iterable[int], removed: bool = False
) -> Iterator[tuple[str, bytes]]:
    for number in numbers:
        state, ids = stored.state, stored.data[number]
        if state and ids and (summary := state.checkpoints[number]):
            fields = {
                "number": number,
                "data": ids,
                "summary": summary._asdict(),
                "removed": removed,
            }
            yield f"{data_folder(key_of(state.job), ids[0])}/{RECEIPT}", checksummed(fields)


def _read_all(bucket: Bucket, job_key: str) -> list[_Receipt]:
    receipts = []
    for data_id in filter(is_id, bucket.folders(f"{DATA}/{job_key}")):
        if found := bucket.get(f"{data_folder(job_key, data_id)}/{RECEIPT}"):
            with suppress(CheckpointError):
                fields = load_checksummed(found.content)
                ids = parse_ids(required(fields, "data", list))
                summary = parse_summary(required(fields, "summary", dict))
                removed = fields.get("removed") is True
                receipts.append(_Receipt(count(fields, "number"), ids, summary, removed))
    return sorted(receipts, key=lambda each: each.number)


def _count_unclaimed(bucket: Bucket, job_key: str, receipts: list[_Receipt]) -> int:
    """Uploads that arrived whole, and so may have been given a number, but have no receipt."""
    keys = (each.name.partition("/") for each in bucket.objects(f"{DATA}/{job_key}"))
    whole = {data_id for data_id, _, name in keys if name == manifest_name(0)}
    for each in receipts:
        whole.difference_update(each.ids)
        with suppress(Damaged):
            whole.difference_update(index.read(bucket, job_key, each.ids[0]))
    return len(whole)


def job_at(bucket: Bucket, job_key: str) -> Job | None:
    """Whose key this is, where its record cannot tell."""
    names = [job_key] if "~" not in job_key else [r.summary.job for r in _read_all(bucket, job_key)]
    return next((Job(*name.split("/", 1)) for name in names), None)


def guess(bucket: Bucket, job: Job, history: list[Fields], why: str) -> JobObject:
    receipts = _read_all(bucket, key_of(job))
    traces = history + [{"run": each.summary.run, "number": each.number} for each in receipts]
    if unclaimed := _count_unclaimed(bucket, key_of(job), receipts):
        why += f"; a repair leaves out {plural(unclaimed, 'upload')} without a receipt"
    kept = [each for each in receipts if not each.removed]
    summaries = {each.number: each.summary for each in kept}
    return JobObject(
        state=guess_state(job, summaries, traces, why, unclaimed),
        data={each.number: each.ids for each in kept},
    )
