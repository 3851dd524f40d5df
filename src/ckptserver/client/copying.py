"""Having the server copy a checkpoint to another job."""

import os
from typing import Any

from ..model.errors import CheckpointError, failure
from ..model.fields import Fields, count, optional_count, required
from ..protocol.frames import expect
from ..protocol.requests import Copy
from ..protocol.tokens import Token
from .net.call import RetryingCall
from .net.connection import Connection
from .net.dial import prove
from .net.retry import RetryPolicy
from .operations import Operations
from .results import Run, Stored, read_result


def copy_request(source: str, job: str, **fields: Any) -> Copy:
    return Copy(source=source, job=job, key=os.urandom(16).hex(), **fields)


def copy(ops: Operations, request: Copy, token: Token | None, policy: RetryPolicy) -> Stored:
    """With a `token`, the source is read in that one's name."""
    again: Fields = {}
    run: int | None = None

    def attempt(connection: Connection) -> Fields:
        nonlocal run
        credential = token and prove(connection, token)
        connection.queue_message(request.to_message(source_token=credential, **again))
        again["retry"] = True
        while (message := connection.message())["type"] == "item":
            item = required(message, "item", dict)
            run = optional_count(item, "run") or run
            if "number" not in again:
                again.update(number=count(item, "number"), pin=None)
                policy.meter.start_over(count(item, "total"))
            policy.reached(count(item, "done"))
        return expect(message, "ok")

    try:
        with RetryingCall(ops.servers, policy, request) as call:
            answer = call.run(attempt)
    except CheckpointError as error:
        if error.code != "unsupported" or not again:
            raise
        raise failure(
            "unsupported",
            "the server is too old to copy a checkpoint; upgrade it, or use `ckpt restore` and "
            "then `ckpt store`",
        ) from None
    except BaseException:
        # Only the client knows that it will not try again.
        if run is not None and request.run is None:
            ops.leave(read_result(Run, {"job": request.job, "number": run}), "interrupted")
        raise
    ops.pass_on(answer)
    return read_result(Stored, answer, bytes_transferred=0)
