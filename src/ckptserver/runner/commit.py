"""The program's side of `ckpt commit`."""

import json
import os
import socket
from collections.abc import Mapping
from typing import Any

from ..client.results import Stored, read_result
from ..model import limits
from ..model.errors import Invalid, Unavailable, failure, reason
from ..model.names import check_label, check_pairs

SOCKET_VARIABLE = "CKPT_RUN_SOCKET"


def commit(*, label: str | None = None, meta: Mapping[str, str] | None = None) -> Stored:
    """Under `ckpt run`, say that the folder is whole, and return when it is durable."""
    meta = check_pairs("metadata", meta or {}, limits.MAX_META_BYTES)
    name, _, run = os.environ.get(SOCKET_VARIABLE, "").partition("/")
    request = {"type": "commit", "run": run, "label": check_label(label), "meta": meta}
    if not name:
        raise Invalid("only a program under `ckpt run` can commit; elsewhere, use `ckpt store`")
    try:
        answer = call(name, request)
    except OSError as error:
        raise Unavailable(
            f"cannot reach `ckpt run` ({reason(error)}); commit from the host where it is running"
        ) from None
    if "error" in answer:
        raise failure(answer["code"], answer["error"])
    return read_result(Stored, answer)


def call(name: str, request: dict[str, Any], timeout: float | None = None) -> dict[str, Any]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.settimeout(timeout)
        sock.connect("\0" + name)
        sock.send(json.dumps(request, ensure_ascii=False).encode(), socket.MSG_NOSIGNAL)
        if not (answer := sock.recv(1 << 16)):
            raise ConnectionResetError("it hung up")
    fields: dict[str, Any] = json.loads(answer)
    return fields
