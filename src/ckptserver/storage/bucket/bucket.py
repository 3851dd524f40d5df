"""Requests to the bucket. Each blocks, is repeated while that may help, or raises Unavailable."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

from ...model.blocks import Buffer
from ...model.errors import NoSpace, Unavailable, failure
from ...system import backoff
from .backend import (
    Backend,
    Declined,
    Fault,
    Full,
    Listed,
    Object,
    Throttled,
    Transient,
    Unreadable,
)

T = TypeVar("T")

THREADS = 8
"""Each holds one pack in memory while it works."""
RACE_PAUSE = 0.01
"""The first pause after another server has won a conditional write."""
_RETRY_SECONDS = 20.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_PAGE = 1000
"""The most keys that S3 lists in one request."""
_DELETED_PER_REQUEST = 100
"""S3 allows 1,000, but Ceph deletes them one by one, and under load that outlasts the timeout."""


class Meters(NamedTuple):
    """Counts for the metrics: a request that failed, and the file data of a store or a restore."""

    error: Callable[[], None] = lambda: None
    data: Callable[[str, int], None] = lambda direction, size: None


UNMETERED = Meters()


class Pauses:
    """Back-off for a limited time. S3 asks for jitter of a client that it throttles."""

    def __init__(self, first: float = _FIRST_PAUSE) -> None:
        self._pauses = backoff.pauses(first, _LONGEST_PAUSE, jitter=True)
        self._until = time.monotonic() + _RETRY_SECONDS

    def wait(self) -> bool:
        """Whether there is time for another try."""
        if time.monotonic() >= self._until:
            return False
        time.sleep(next(self._pauses))
        return True


class Undelivered(Unavailable):
    """Every try to read one object failed, and not for lack of an answer."""


class NotWritten(NoSpace):
    """The bucket is full, and no try of this write was done or can still be done."""


class Bucket:
    def __init__(self, url: str, backend: Backend, meters: Meters = UNMETERED) -> None:
        self.url = url
        self.meters = meters
        self.outage: str | None = None
        """While this is set, requests fail at once, so that no thread waits in vain."""
        self.answered = 0.0
        self._backend = backend
        self._threads = ThreadPoolExecutor(THREADS, "ckpt-bucket")

    def begin(self, work: Callable[..., T], *arguments: object) -> "Future[T]":
        """Do a transfer on one of the bucket's threads."""
        try:
            return self._threads.submit(work, *arguments)
        except RuntimeError:
            raise failure("busy", "no thread can be started for the bucket; try again") from None

    def get(self, key: str) -> Object | None:
        if (found := self.peek(key)) is None:
            self._confirm_absence()
        return found

    def _confirm_absence(self) -> None:
        """A bucket that knows its store raises if that has gone, so that "none" is true."""

    def peek(self, key: str) -> Object | None:
        """Like `get`, where a wrong None does no harm."""
        return self._request(lambda: self._backend.get(key))

    def peek_once(self, key: str) -> Object | None:
        """One try, unless the engine only asks us to slow down."""
        return self._request(lambda: self._backend.get(key), repeated=Throttled)

    def put(self, key: str, content: Buffer) -> None:
        self._request(lambda: self._backend.put(key, content))

    def swap(self, key: str, content: bytes, etag: str | None) -> bool:
        """Write only over this version, or with None only a new key.

        False does not prove that nothing was written: the reply to an earlier try may have been
        lost, and the next try then met that write. Read the object to find out.
        """
        return self._request(lambda: self._backend.swap(key, content, etag))

    def delete(self, keys: list[str]) -> None:
        for start in range(0, len(keys), _DELETED_PER_REQUEST):
            self._request(partial(self._backend.delete, keys[start : start + _DELETED_PER_REQUEST]))

    def objects(self, folder: str) -> Iterator[Listed]:
        """All below `folder`, a page at a time. A page that fails is asked for again."""
        rest: Iterator[Listed] | None = None
        last: str | None = None

        def next_page() -> list[Listed]:
            nonlocal rest
            reading, rest = rest or self._backend.objects(folder, last), None
            page = list(islice(reading, _PAGE))
            rest = reading
            return page

        while page := self._request(next_page):
            last = page[-1].name
            yield from page
        if last is None:
            self._confirm_absence()

    def names(self, folder: str) -> list[str]:
        """Of the objects in a folder that has no folders."""
        if not (found := self._request(lambda: self._backend.names(folder))):
            self._confirm_absence()
        return found

    def folders(self, folder: str) -> list[str]:
        """The names in `folder` that have something below them. Some engines list empty ones."""
        if not (found := self._request(lambda: self._backend.folders(folder))):
            self._confirm_absence()
        return found

    def _request(self, call: Callable[[], T], repeated: type[Fault] = Transient) -> T:
        pauses, unreadable, declined = Pauses(), True, True
        while True:
            if (outage := self.outage) is not None:
                self.meters.error()
                raise Unavailable(outage)
            try:
                return self._once(call)
            except Fault as fault:
                self.meters.error()
                declined &= isinstance(fault, Declined | Throttled)
                if isinstance(fault, Full):
                    full = f"the bucket {self.url} is full ({fault})"
                    raise (NotWritten if declined else NoSpace)(
                        f"{full}; remove jobs with `ckpt rm`, or tell its admin"
                    ) from None
                unreadable &= isinstance(fault, Unreadable)
                if not (isinstance(fault, repeated) and pauses.wait()):
                    kind = Undelivered if unreadable else Unavailable
                    raise kind(f"the bucket {self.url} is unavailable ({fault})") from None

    def _once(self, call: Callable[[], T]) -> T:
        result = call()
        self.answered = time.monotonic()
        return result
