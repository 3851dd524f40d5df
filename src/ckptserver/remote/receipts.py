"""Each commit leaves a receipt beside its data, from which a job's lost record is guessed."""

from contextlib import suppress

from ..model.errors import CheckpointError
from ..model.fields import Fields, count, required
from ..model.job import with_guessed_record
from ..model.names import Job
from ..model.summary import Summary, checksummed, load_checksummed, parse_summary
from .bucket import Bucket
from .layout import DATA, RECEIPT, data_folder, is_id, place_of
from .records import Docket, parse_ids


def write(bucket: Bucket, job: Job, number: int, ids: tuple[str, ...], summary: Summary) -> None:
    fields = {"number": number, "data": ids, "summary": summary._asdict()}
    bucket.put(f"{data_folder(place_of(job), ids[0])}/{RECEIPT}", checksummed(fields))


def _read_all(bucket: Bucket, place: str) -> dict[int, tuple[tuple[str, ...], Summary]]:
    receipts = {}
    for data_id in filter(is_id, bucket.folders(f"{DATA}/{place}")):
        if found := bucket.get(f"{data_folder(place, data_id)}/{RECEIPT}"):
            with suppress(CheckpointError):
                fields = load_checksummed(found.content)
                ids = parse_ids(required(fields, "data", list))
                summary = parse_summary(required(fields, "summary", dict))
                receipts[count(fields, "number")] = ids, summary
    return dict(sorted(receipts.items()))


def job_at(bucket: Bucket, place: str) -> Job | None:
    """Whose place this is, where its record cannot tell."""
    names = [place] if "~" not in place else [s.job for _, s in _read_all(bucket, place).values()]
    return next((Job(*name.split("/", 1)) for name in names), None)


def guess(bucket: Bucket, job: Job, history: list[Fields], why: str) -> Docket:
    receipts = _read_all(bucket, place_of(job))
    runs = [run for event in history if type(run := event.get("run")) is int]
    floor = max([0, *(n for event in history if type(n := event.get("number")) is int)])
    summaries = {number: summary for number, (_, summary) in receipts.items()}
    return Docket(
        state=with_guessed_record(job, summaries, runs, why, floor),
        data={number: ids for number, (ids, _) in receipts.items()},
    )
