"""The program's side of `ckpt commit`."""

import json
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, overload
from urllib.parse import unquote_to_bytes

from ..client.results import Stored, read_result
from ..model import limits, paths
from ..model.errors import Invalid, Unavailable, failure, reason
from ..model.names import check_label, check_pairs, check_pin
from .commit_files import call_through, find_folder, is_named_after
from .naming import origin
from .notes import SAVED

SOCKET_VARIABLE = "CKPT_RUN_SOCKET"
SIGNALS_VARIABLE = "CKPT_RUN_SIGNALS"
"""For a framework's callback, in JSON: the signals that mean "stop", and those that mean "save"."""
_Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]


@overload
def commit(
    *,
    label: str | None = None,
    meta: Mapping[str, str] | None = None,
    saved: _Path | None = None,
    pin: str | None = None,
    wait: Literal[True] = True,
) -> Stored: ...
@overload
def commit(
    *,
    label: str | None = None,
    meta: Mapping[str, str] | None = None,
    saved: _Path | None = None,
    pin: str | None = None,
    wait: bool,
) -> Stored | None: ...
def commit(
    *,
    label: str | None = None,
    meta: Mapping[str, str] | None = None,
    saved: _Path | None = None,
    pin: str | None = None,
    wait: bool = True,
) -> Stored | None:
    """Under `ckpt run`, say that the folder is whole, and return when it is durable.

    `saved` is the file or folder that a resumed program will find in CKPT_SAVED. With `wait=False`
    it returns None as soon as the files are fixed, and the next commit raises if their store fails.
    """
    meta = check_pairs("metadata", meta or {}, limits.MAX_META_BYTES)
    answer = _commit(label, meta, saved, pin=None if pin is None else check_pin(pin), wait=wait)
    if answer.get("pin") != pin:
        raise failure("unsupported", "the folder is stored, but this `ckpt run` is too old to pin")
    return read_result(Stored, answer) if wait else None


def commit_routinely(label: str, saved: str) -> None:
    """For a training loop, which should stand still as briefly as can be.

    It does not wait, and a later commit may take its place. Only files that have changed since the
    last commit are copied. `saved` is not, so it may be deleted but never rewritten.
    """
    _commit(label, {}, saved, wait=False, routine=True)


def is_under_run() -> bool:
    return bool(os.environ.get(SOCKET_VARIABLE)) and not origin.is_inherited()


def check_reach() -> None:
    """Raises unless a commit from this process would be taken."""
    _commit(None, {}, None, trial=True)


def _commit(
    label: str | None, meta: dict[str, str], saved: _Path | None, **fields: Any
) -> dict[str, Any]:
    name, run, folder, *_ = *os.environ.get(SOCKET_VARIABLE, "").split("/"), "", ""
    request = {"type": "commit", "run": run, "label": check_label(label), "meta": meta, **fields}
    if not name:
        raise Invalid(
            "only a program under `ckpt run` can commit; elsewhere, use `ckpt store`, or pass "
            f"{SOCKET_VARIABLE} into the program's container"
        )
    if origin.is_inherited():
        raise Invalid(
            "this job has only inherited the variables of the `ckpt run` that submitted it, so it "
            "would commit that one's folder; run it under a `ckpt run` of its own"
        )
    if saved is not None:
        meta[SAVED] = paths.to_text(_inside(os.fsencode(saved), name, unquote_to_bytes(folder)))
    try:
        try:
            answer = call(name, request)
        except (ConnectionRefusedError, PermissionError):
            if not (folder and (place := find_folder(unquote_to_bytes(folder), name, int(run)))):
                raise
            answer = json.loads(call_through(place, int(run), json.dumps(request).encode()))
    except (OSError, ValueError) as error:
        why = reason(error) if isinstance(error, OSError) else "its address or answer is garbled"
        raise Unavailable(
            f"cannot reach `ckpt run` ({why}); commit from the host where it is running, and in a "
            "container have the job's folder mounted"
        ) from None
    if "error" in answer:
        raise failure(answer["code"], answer["error"])
    return answer


def _inside(saved: bytes, socket_name: str, folder: bytes) -> bytes:
    """From the job's folder. A relative path starts from here, or failing that from there."""
    for start in (b".", folder) if saved and b"\0" not in saved else ():
        parent, name = os.path.split(os.path.join(start, saved).rstrip(b"/"))
        location = os.path.normpath(os.path.join(os.path.realpath(parent), name))
        for top in paths.lineage(location) if os.path.lexists(location) else ():
            with suppress(OSError):
                if is_named_after(os.stat(top), socket_name):
                    return location[len(top) + 1 :]
    raise Invalid(
        f"cannot name {paths.shown(saved)!r} as what was saved: there is no such file or folder in "
        f"the job's folder, {paths.shown(folder)}"
    )


def call(name: str, request: dict[str, Any], timeout: float | None = None) -> dict[str, Any]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.settimeout(timeout)
        sock.connect("\0" + name)
        sock.send(json.dumps(request, ensure_ascii=False).encode(), socket.MSG_NOSIGNAL)
        if not (answer := sock.recv(1 << 16)):
            raise ConnectionResetError("it hung up")
    fields: dict[str, Any] = json.loads(answer)
    return fields
