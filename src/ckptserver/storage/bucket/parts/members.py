"""A group's members: one small object for each, which names the member's data."""

import random
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from attrs import define, field

from ....model.errors import CheckpointError
from ....model.fields import count, required
from ....model.parts import Group
from ....model.summary import Summary, checksummed, load_checksummed, parse_summary
from ...arrivals import Arrivals, lean
from ..bucket import Bucket
from ..jobs.records import JobObject, parse_ids
from ..layout import data_folder, member_name, rank_in

T = TypeVar("T")
R = TypeVar("R")

_READ_AT_ONCE = 8
_READ_FOR_AN_ESTIMATE = 64


class Member(NamedTuple):
    data_id: str
    objects: int
    size: int
    """The count and the total size of its data's objects."""
    collections: int
    """The record's count when those were last seen to be there."""
    summary: Summary

    def encode(self) -> bytes:
        return checksummed(self._asdict() | {"summary": self.summary._asdict()})


def _decode(content: bytes) -> Member | None:
    with suppress(CheckpointError):
        fields = load_checksummed(content)
        [data_id] = parse_ids([required(fields, "data_id", str)])
        counts = (count(fields, name) for name in ("objects", "size", "collections"))
        objects, size, collections = counts
        summary = parse_summary(required(fields, "summary", dict))
        return Member(data_id, objects, size, collections, summary)
    return None


def several_at_once(work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    for start in range(0, len(items), batch := 32 * _READ_AT_ONCE):
        with ThreadPoolExecutor(_READ_AT_ONCE, "ckpt-parts") as threads:
            yield from threads.map(work, items[start : start + batch])


@define
class _Seen:
    """What this server knows of one group."""

    arrivals: Arrivals
    read: dict[int, tuple[str, Member]] = field(factory=dict)
    """Lean, and with the ETag that it had."""
    listed_at: float = float("-inf")
    absent: int | None = None
    """A rank that was missing at the last look."""


class Members:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._seen: dict[str, dict[str, _Seen]] = {}
        self._lock = threading.Lock()

    def _of(self, job_key: str, group: Group) -> _Seen:
        with self._lock:
            groups = self._seen.setdefault(job_key, {})
            return groups.get(group.id) or groups.setdefault(group.id, _Seen(Arrivals(group)))

    def forget_others(self, job_key: str, groups: Collection[Group]) -> None:
        with self._lock:
            seen = self._seen.pop(job_key, {})
            if kept := {each.id: seen[each.id] for each in groups if each.id in seen}:
                self._seen[job_key] = kept

    def _key(self, job_key: str, group: Group, rank: int) -> str:
        return f"{data_folder(job_key, group.id)}/{member_name(rank)}"

    def get(self, job_key: str, group: Group, rank: int) -> tuple[Member | None, str | None]:
        """With its ETag. A damaged one counts as missing."""
        found = self._bucket.peek(self._key(job_key, group, rank))
        return (_decode(found.content), found.etag) if found else (None, None)

    def swap(self, job_key: str, group: Group, rank: int, new: Member, etag: str | None) -> bool:
        if swapped := self._bucket.swap(self._key(job_key, group, rank), new.encode(), etag):
            seen = self._of(job_key, group)
            with self._lock:
                seen.arrivals.add(rank, new.summary)
        return swapped

    def has_data(self, job_key: str, member: Member, stored: JobObject) -> bool:
        """Whether its data was there and not doomed at a record that has just been read."""
        if member.data_id in stored.doomed:
            return False
        if member.collections == stored.collections:
            return True
        sizes = [each.size for each in self._bucket.objects(data_folder(job_key, member.data_id))]
        return (len(sizes), sum(sizes)) == (member.objects, member.size)

    def _list(self, job_key: str, group: Group) -> dict[int, str | None]:
        listed = self._bucket.objects(data_folder(job_key, group.id))
        ranks = ((rank_in(each.name), each.etag) for each in listed)
        return {rank: etag for rank, etag in ranks if rank is not None}

    def is_whole(self, job_key: str, group: Group) -> bool:
        """The rank to probe for is drawn at random, so N parts need about ln N listings in all."""
        seen, ranks = self._of(job_key, group), range(group.parts or 1)
        if seen.absent is not None and not self._bucket.peek(
            self._key(job_key, group, seen.absent)
        ):
            return False
        there = set(map(rank_in, self._bucket.names(data_folder(job_key, group.id))))
        missing = [rank for rank in ranks if rank not in there]
        seen.absent = random.choice(missing) if missing else None
        return not missing

    def _refresh(self, job_key: str, group: Group, most: int | None) -> dict[int, Member]:
        """Lists the group, and reads so many of the members that are new or have changed."""
        seen = self._of(job_key, group)
        seen.listed_at = time.monotonic()
        there, known = self._list(job_key, group), seen.read.copy()
        read = {rank: each for rank, each in known.items() if each[0] == there.get(rank)}
        unread = [rank for rank in there if rank not in read]
        wanted = unread if most is None else random.sample(unread, min(most, len(unread)))
        found = several_at_once(partial(self.get, job_key, group), wanted)
        for rank, (member, etag) in zip(wanted, found, strict=True):
            if member and etag:
                read[rank] = etag, member._replace(summary=lean(member.summary))
            else:
                del there[rank]
        with self._lock:
            seen.read = read
            for rank in read.keys() & wanted:
                seen.arrivals.add(rank, read[rank][1].summary)
            seen.arrivals.unread |= there.keys() - seen.arrivals.members.keys()
        return {rank: member for rank, (_, member) in read.items()}

    def read_all(self, job_key: str, group: Group) -> dict[int, Member]:
        """By rank, and lean."""
        return self._refresh(job_key, group, None)

    def arrivals(self, job_key: str, group: Group, max_age: float, exact: bool) -> Arrivals:
        seen = self._of(job_key, group)
        if exact or time.monotonic() - seen.listed_at > max_age:
            self._refresh(job_key, group, None if exact else _READ_FOR_AN_ESTIMATE)
        return seen.arrivals
