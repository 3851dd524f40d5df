"""The transfer plug-in's files: what HTCondor asks for, and what it is told."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ...config.classad import parse_ads, text_of, unparse
from ...model.errors import CheckpointError, Denied, Invalid, NotFound, Unavailable, local_failure
from ...model.names import printable
from ...system.disk import durable

_ERROR_TYPES = {
    Invalid: "Parameter",
    Unavailable: "Contact",
    Denied: "Authorization",
    NotFound: "Specification",
}


class FileRequest(NamedTuple):
    url: bytes
    local: bytes


class FileAnswer(NamedTuple):
    request: FileRequest
    size: int = 0
    error: CheckpointError | None = None
    status: int = 0
    """The exit status that it calls for, which may be 0 for an error too."""


def read_requests(path: str) -> list[FileRequest]:
    try:
        ads = parse_ads(durable.read_file(path))
    except OSError as error:
        raise local_failure("read", path, error) from None
    except Invalid as error:
        raise Invalid(f"cannot read {path}: {error}") from None
    # An ad without a URL only carries the job's PluginData.
    return [
        FileRequest(text_of(ad, "Url"), text_of(ad, "LocalFileName")) for ad in ads if "url" in ad
    ]


def write_answers(fd: int, answers: Iterable[FileAnswer]) -> None:
    """Over the spaces with which HTCondor has reserved room, and on a full disk as many as fit.

    A checkpoint's files all have the same fate, so any of their ads tells the truth about it.
    """
    end = 0
    for answer in answers:
        line = unparse(_ad(answer)) + b"\n"
        try:
            whole = os.pwrite(fd, line, end) == len(line)
        except OSError:
            if not end:
                raise
            whole = False
        if not whole:
            break
        end += len(line)
    with suppress(OSError):
        os.pwrite(fd, b" " * (os.fstat(fd).st_size - end), end)


def _ad(answer: FileAnswer) -> dict[str, object]:
    (url, local), error = answer.request, answer.error
    scheme, _, rest = url.partition(b"://")
    ad: dict[str, object] = {
        "TransferUrl": url,
        "TransferFileName": local,
        "TransferProtocol": scheme,
        "TransferTotalBytes": answer.size,
        "TransferSuccess": error is None,
    }
    if error is not None:
        text = printable(str(error))
        data = {
            "ErrorType": _ERROR_TYPES.get(type(error), "Transfer"),
            "FailedServer": rest.partition(b"/")[0],
            "ErrorCode": error.exit_status,
            "ErrorString": error.code,
        }
        ad |= {"TransferError": text, "TransferErrorData": [data]}
    return ad
