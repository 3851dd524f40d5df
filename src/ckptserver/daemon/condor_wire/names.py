"""Which job an old file belongs to."""

import re
from typing import NamedTuple

from ...model import paths
from ...model.names import Job
from ...service.access import Caller, Identity
from .packets import MAX_NAME_BYTES, MAX_OWNER_BYTES, Refusal, Status

# Not `condor`, which is an account on every machine of a pool.
OWNER = "@condor"
STAGED = "tmp"

_SUFFIX = b".tmp"
_NO_NAMES = (b"", b".", b"..")
_ESCAPED = re.compile(b"[^ -~]|%")


class File(NamedTuple):
    """`NAME` is a job's newest checkpoint, and `NAME.tmp` the upload that it has set aside."""

    job: Job
    group: str | None

    @property
    def account(self) -> str:
        """`OWNER@ADDRESS`, as the TransferLog has it."""
        address, owner, _ = self.job.name.split("/")
        return f"{paths.shown(paths.from_text(owner))}@{address}"


def file_of(address: str, owner: bytes, name: bytes) -> File:
    for what, text, limit in (("owner", owner, MAX_OWNER_BYTES), ("name", name, MAX_NAME_BYTES)):
        if len(text) > limit:
            raise Refusal(
                Status.BAD_REQUEST,
                f"the {what} has {len(text)} bytes, and the legacy protocol carries {limit}",
            )
        if text in _NO_NAMES or b"/" in text:
            raise Refusal(
                Status.BAD_REQUEST, f"the {what} {paths.shown(text)!r} is empty, cut off, or a path"
            )
    group = None
    if name.endswith(_SUFFIX) and name.removesuffix(_SUFFIX) not in _NO_NAMES:
        name, group = name.removesuffix(_SUFFIX), STAGED
    return File(Job(OWNER, f"{address}/{_text(owner)}/{_text(name)}"), group)


def _text(raw: bytes) -> str:
    return _ESCAPED.sub(lambda match: b"%%%02X" % match[0][0], raw).decode()


def caller_at(address: str) -> Caller:
    return Caller(address, Identity(OWNER))
