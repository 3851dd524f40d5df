"""The data ids of a checkpoint's parts. In the record, every rank would have to read them all."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from ....model.errors import CheckpointError, Damaged
from ....model.fields import required
from ....model.summary import checksummed, load_checksummed
from ..bucket import Bucket
from ..layout import ID_LENGTH, INDEX, data_folder
from .records import parse_ids


class Index:
    """By rank. One string takes a third of the memory of many."""

    def __init__(self, ids: Sequence[str]) -> None:
        self._text = "".join(ids)

    def __len__(self) -> int:
        return len(self._text) // ID_LENGTH

    def __getitem__(self, rank: int) -> str:
        return self._text[rank * ID_LENGTH : (rank + 1) * ID_LENGTH]

    def __iter__(self) -> Iterator[str]:
        return (self[rank] for rank in range(len(self)))


def encode(ids: Sequence[str]) -> bytes:
    return checksummed({"data": ids})


def read(bucket: Bucket, job_key: str, data_id: str) -> Index:
    if (found := bucket.get(f"{data_folder(job_key, data_id)}/{INDEX}")) is None:
        raise Damaged(f"its object {INDEX} is missing from the bucket")
    try:
        return Index(parse_ids(required(load_checksummed(found.content), "data", list)))
    except CheckpointError as error:
        raise Damaged(f"its object {INDEX} is broken: {error}") from None


remembered = lru_cache(32)(read)
"""For those who open one part after another. An index never changes."""
