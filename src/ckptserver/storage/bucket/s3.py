"""Requests to the bucket. Each blocks, is repeated while that may help, or raises Unavailable."""

import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ...model.blocks import Buffer
from ...model.errors import CheckpointError, Invalid, NoSpace, Unavailable, failure, local_failure
from ...system import backoff
from ...system.disk import durable

try:
    from obstore import exceptions
    from obstore.store import MemoryStore, S3Store
except ModuleNotFoundError:
    raise CheckpointError("--remote needs the S3 client; install ckptserver[s3]") from None

T = TypeVar("T")
Store = S3Store | MemoryStore

THREADS = 12
RACE_PAUSE = 0.01
"""The first pause after another server has won a conditional write."""
_RETRY_SECONDS = 20.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_PAGE = 1000
"""The most keys that S3 lists or deletes in one request."""
# Timeouts, a conflict with a concurrent write, and throttling. So is every status from 500.
_TRANSIENT = {408, 409, 429, "RequestTimeout", "SlowDown", "ExpiredToken"}
_SIGNED_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
)
_FULL = {507, "QuotaExceeded", "XMinioStorageFull"}
_STATUS_OF_TYPE: dict[type, int] = {
    exceptions.UnauthenticatedError: 401,
    exceptions.PermissionDeniedError: 403,
}
_CAUSES = {
    "TimedOut": "it did not answer in time",
    "ConnectionRefused": "the connection was refused",
    "InvalidCertificate": "its certificate is not trusted; see AWS_CA_BUNDLE",
    "dns error": "its host name is not known",
}


class Object(NamedTuple):
    content: bytes
    etag: str


class Listed(NamedTuple):
    name: str
    """The rest of the key, after the folder that was listed."""
    size: int
    etag: str | None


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


def connect(url: str, timeout: float) -> Store:
    """The endpoint, the region and the credentials come from the AWS_* variables."""
    name, _, prefix = url.removeprefix("s3://").partition("/")
    for signed in _SIGNED_VARIABLES:
        if not re.fullmatch("[!-~]*", os.environ.get(signed, "")):
            raise Invalid(f"{signed} holds a space, a line end or a character that is not ASCII")
    config: Any = {}
    options: Any = {"timeout": f"{timeout:.0f}s"}
    variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    if variable := next((each for each in variables if os.environ.get(each)), None):
        endpoint = config["endpoint"] = os.environ[variable]
        if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", endpoint, re.ASCII):
            raise Invalid(f"{variable} must be a URL such as https://HOST:PORT")
        options["allow_http"] = endpoint.startswith("http:")
    if authorities := os.environ.get("AWS_CA_BUNDLE"):
        try:
            options["root_certificate"] = durable.read_file(authorities)
        except OSError as error:
            raise local_failure("read the AWS_CA_BUNDLE", authorities, error) from None
    try:
        # The library's own retries would hide that a conditional write may have been applied.
        once: Any = {"max_retries": 0}
        return S3Store(
            name, prefix=prefix or None, config=config, client_options=options, retry_config=once
        )
    except (exceptions.BaseError, ValueError) as error:
        raise Invalid(f"the AWS_* variables do not suit {url}: {_examine(error).cause}") from None


class Bucket:
    def __init__(self, url: str, store: Store, meters: Meters = UNMETERED) -> None:
        self.url = url
        self.meters = meters
        self.outage: str | None = None
        """While this is set, requests fail at once, so that no thread waits in vain."""
        self.answered = 0.0
        self._store = store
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
        return self._request(lambda: self._get(key))

    def peek_once(self, key: str) -> Object | None:
        """One try, even during an outage."""
        return self._once(lambda: self._get(key))

    def _get(self, key: str) -> Object | None:
        try:
            reply = self._store.get(key)
        except FileNotFoundError as error:
            # A missing bucket gives 404 too, and so may a proxy that has lost its engine.
            if (fault := _examine(error)).status and fault.code != "NoSuchKey":
                raise
            return None
        etag = reply.meta["e_tag"] or ""
        return Object(bytes(memoryview(reply.bytes())), etag)

    def put(self, key: str, content: Buffer) -> None:
        self._request(lambda: self._store.put(key, content, use_multipart=False))

    def swap(self, key: str, content: bytes, etag: str | None) -> bool:
        """Write only over this version, or with None only a new key.

        False does not prove that nothing was written: the reply to an earlier try may have been
        lost, and the next try then met that write. Read the object to find out.
        """
        mode: Any = "create" if etag is None else {"e_tag": etag}

        def write() -> bool:
            try:
                self._store.put(key, content, mode=mode)
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False
            return True

        return self._request(write)

    def delete(self, keys: list[str]) -> None:
        for start in range(0, len(keys), _PAGE):
            self._request(partial(self._store.delete, keys[start : start + _PAGE]))

    def objects(self, folder: str) -> Iterator[Listed]:
        """All below `folder`, a page at a time. A page that fails is asked for again."""
        pages, last = None, None

        def next_page() -> Any:
            nonlocal pages
            if pages is None:
                pages = iter(self._store.list(folder, offset=last, chunk_size=_PAGE))
            reading, pages = pages, None
            page = next(reading, None)
            pages = reading
            return page

        while page := self._request(next_page):
            last = page[-1]["path"]
            for each in page:
                yield Listed(each["path"][len(folder) + 1 :], each["size"], each["e_tag"])
        if last is None:
            self._confirm_absence()

    def folders(self, folder: str) -> list[str]:
        """The names in `folder` that have something below them. Some engines list empty ones."""
        found = self._request(lambda: self._store.list_with_delimiter(folder))["common_prefixes"]
        if not found:
            self._confirm_absence()
        return [each.rpartition("/")[2] for each in found]

    def _request(self, call: Callable[[], T]) -> T:
        pauses = Pauses()
        while True:
            if (outage := self.outage) is not None:
                self.meters.error()
                raise Unavailable(outage)
            try:
                return self._once(call)
            except _Transient as error:
                if not pauses.wait():
                    raise Unavailable(str(error)) from None

    def _once(self, call: Callable[[], T]) -> T:
        try:
            result = call()
        except (exceptions.BaseError, OSError, ValueError) as error:
            self.meters.error()
            raise self._failure(error) from None
        self.answered = time.monotonic()
        return result

    def _failure(self, error: Exception) -> CheckpointError:
        status, code, cause = _examine(error)
        if {status, code} & _FULL:
            return NoSpace(f"the bucket {self.url} is full ({cause}); tell its admin")
        transient = status is None or status >= 500 or {status, code} & _TRANSIENT
        kind = _Transient if transient else Unavailable
        return kind(f"the bucket {self.url} is unavailable ({cause})")


class _Transient(Unavailable):
    """Another try may succeed."""


class _Fault(NamedTuple):
    status: int | None
    code: str | None
    cause: str
    """Clients are told this, so it names no key and no account."""


def _examine(error: Exception) -> _Fault:
    """The only reader of obstore's error text, which alone has S3's code and most statuses."""
    text = str(error)
    found, coded = re.search(r"status code: (\d{3})", text), re.search(r"<Code>([\w.]+)</", text)
    status = _STATUS_OF_TYPE.get(type(error)) or (int(found[1]) if found else None)
    code = coded[1] if coded else None
    if "/latest/api/token" in text:
        cause = "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    elif status:
        cause = f"HTTP {status} {code}" if code else f"HTTP {status}"
    else:
        plain = text.partition("\n")[0].rpartition(" - ")[2][:200]
        cause = next((cause for sign, cause in _CAUSES.items() if sign in text), plain)
    return _Fault(status, code, cause)
