"""The back end for S3 and the engines that speak its protocol."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import permutations
from typing import Any, NamedTuple

import structlog

from ...model.blocks import Buffer
from ...model.errors import CheckpointError, Invalid, local_failure
from ...system.disk import durable
from .backend import Declined, Fault, Listed, Object, Throttled, Transient, Unreadable

try:
    from obstore import exceptions
    from obstore.store import MemoryStore, S3Store
except ModuleNotFoundError:
    raise CheckpointError("--remote needs the S3 client; install ckptserver[s3]") from None

log = structlog.get_logger()

_CHUNK = 256 << 10
_THROTTLED = {429, "SlowDown"}
# Timeouts, and a conflict with a concurrent write. So is every status from 500.
_TRANSIENT = {408, 409, "RequestTimeout", "ExpiredToken"}
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_SIGNED_VARIABLES = (*_KEYS, "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION")
_CREDENTIALS = (
    *_KEYS,
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_FULL = {507, "QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded"}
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


def connect(url: str, timeout: float) -> "S3":
    """The endpoint, the region and the credentials come from the AWS_* variables."""
    name, _, prefix = url.removeprefix("s3://").partition("/")
    _check_variables()
    config: Any = {}
    options: Any = {"timeout": f"{timeout:.0f}s"}
    variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    if variable := next((each for each in variables if os.environ.get(each)), None):
        endpoint = config["endpoint"] = os.environ[variable]
        if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", endpoint, re.ASCII):
            raise Invalid(f"{variable} must be a URL such as https://HOST:PORT")
        options["allow_http"] = endpoint.startswith("http:")
        if not any(each in os.environ for each in _CREDENTIALS):
            _warn_of_no_keys(endpoint)
    if authorities := os.environ.get("AWS_CA_BUNDLE"):
        try:
            options["root_certificate"] = durable.read_file(authorities)
        except OSError as error:
            raise local_failure("read the AWS_CA_BUNDLE", authorities, error) from None
    try:
        # The library's own retries would hide that a conditional write may have been applied.
        once: Any = {"max_retries": 0}
        store = S3Store(
            name, prefix=prefix or None, config=config, client_options=options, retry_config=once
        )
    except (exceptions.BaseError, ValueError) as error:
        raise Invalid(f"the AWS_* variables do not suit {url}: {_examine(error).cause}") from None
    return S3(store)


def _check_variables() -> None:
    # Compose and env files set what is left blank, and the library would take that for a value.
    for name, value in list(os.environ.items()):
        if name.startswith("AWS_") and not value:
            del os.environ[name]
    for signed in _SIGNED_VARIABLES:
        if not re.fullmatch("[!-~]*", os.environ.get(signed, "")):
            raise Invalid(f"{signed} holds a space, a line end or a character that is not ASCII")
    for one, other in permutations(_KEYS):
        if one in os.environ and other not in os.environ:
            raise Invalid(f"{one} is set, but {other} is not")


@cache
def _warn_of_no_keys(endpoint: str) -> None:
    advice = f"this machine's cloud role will be asked for; set {' and '.join(_KEYS)}"
    log.warning("bucket-without-keys", endpoint=endpoint, detail=advice)


class S3:
    def __init__(self, store: S3Store | MemoryStore) -> None:
        self._store = store
        self._quotes: bool | None = None
        """Whether If-Match needs an ETag's quotes. The first one that succeeds tells."""

    def get(self, key: str) -> Object | None:
        # Without the right to list, AWS refuses a key that is merely missing.
        with _faults("s3:GetObject and s3:ListBucket", reading=True):
            try:
                reply = self._store.get(key)
            except FileNotFoundError as error:
                # A missing bucket gives 404 too, and so may a proxy that has lost its engine.
                if (reason := _examine(error)).status and reason.code != "NoSuchKey":
                    raise
                return None
            etag, content = reply.meta["e_tag"] or "", io.BytesIO()
            content.writelines(reply.stream(_CHUNK))  # so that a pack is never in memory twice
            return Object(content.getvalue(), etag)

    def put(self, key: str, content: Buffer) -> None:
        with _faults("s3:PutObject"):
            self._store.put(key, content, use_multipart=False)

    def swap(self, key: str, content: bytes, etag: str | None) -> bool:
        if etag is None:
            return self._put_if(key, content, "create")
        # The standard asks for the quotes, and Ceph 16 refuses them.
        for quotes in (True, False) if self._quotes is None else (self._quotes,):
            if self._put_if(key, content, {"e_tag": etag if quotes else etag.strip('"')}):
                self._quotes = quotes
                return True
        return False

    def _put_if(self, key: str, content: bytes, mode: Any) -> bool:
        with _faults("s3:PutObject"):
            try:
                self._store.put(key, content, mode=mode)
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False
            return True

    def delete(self, keys: list[str]) -> None:
        with _faults("s3:DeleteObject"):
            self._store.delete(keys)

    def objects(self, folder: str, after: str | None) -> Iterator[Listed]:
        with _faults("s3:ListBucket"):
            prefix = folder and f"{folder}/"
            for page in self._store.list(folder, offset=after and prefix + after):
                for each in page:
                    yield Listed(each["path"][len(prefix) :], each["size"], each["e_tag"])

    def names(self, folder: str) -> list[str]:
        return [each.name for each in self.objects(folder, None)]

    def folders(self, folder: str) -> list[str]:
        with _faults("s3:ListBucket"):
            found = self._store.list_with_delimiter(folder)["common_prefixes"]
        return [each.rpartition("/")[2] for each in found]


@contextmanager
def _faults(rights: str, reading: bool = False) -> Iterator[None]:
    try:
        yield
    except (exceptions.BaseError, OSError, ValueError) as error:
        status, code, cause = _examine(error)
        if {status, code} & _FULL:
            raise Declined(cause) from None
        if {status, code} & _THROTTLED:
            raise Throttled(cause) from None
        if reading and status == 500:
            raise Unreadable(cause) from None
        if code == "AccessDenied":
            cause += f"; the account needs {rights}"
        transient = status is None or status >= 500 or {status, code} & _TRANSIENT
        raise (Transient if transient else Fault)(cause) from None


class _Reason(NamedTuple):
    status: int | None
    code: str | None
    cause: str


def _examine(error: Exception) -> _Reason:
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
    return _Reason(status, code, cause)
