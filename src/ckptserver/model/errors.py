"""Every failure that a user can meet, with its stable code and exit status."""

import errno
import os
from typing import ClassVar


class CheckpointError(Exception):
    """The base of all errors. `code` is stable; the text is one sentence for people."""

    exit_status: ClassVar[int] = 1
    code = "failed"
    retry = False

    def __init__(self, message: str, code: str | None = None, retry: bool | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code
        if retry is not None:
            self.retry = retry


class Invalid(CheckpointError, ValueError):
    """An argument or a setting is wrong."""

    exit_status = 2
    code = "invalid"


class NotFound(CheckpointError):
    """The server answered that there is none."""

    exit_status = 3
    code = "not-found"


class Unavailable(CheckpointError):
    """The server was unreachable or busy, or the call timed out."""

    exit_status = 4
    code = "unavailable"
    retry = True


class Denied(CheckpointError):
    """There is no valid token, or the job is someone else's."""

    exit_status = 5
    code = "denied"


class NoSpace(CheckpointError):
    """A disk or a quota is full."""

    exit_status = 6
    code = "no-space"


class DiskFull(NoSpace):
    """It is one server's own disk, so another of its fleet may have room."""


class Damaged(CheckpointError):
    """Checkpoints exist, and none is usable."""

    exit_status = 7
    code = "damaged"


class Superseded(CheckpointError):
    """A newer run of the job has started."""

    exit_status = 8
    code = "superseded"


class Finished(CheckpointError):
    """The job has finished."""

    exit_status = 9
    code = "finished"


class Incompatible(CheckpointError):
    """This platform does not meet the checkpoint's requirements."""

    exit_status = 10
    code = "incompatible"


CANCELLED, TOO_LATE = "cancelled", "too-late"

# What a server may send: the class that each code raises, and whether a retry can help.
WIRE_CODES: dict[str, tuple[type[CheckpointError], bool]] = {
    "invalid": (Invalid, False),
    "not-found": (NotFound, False),
    "unavailable": (Unavailable, True),
    "busy": (Unavailable, True),
    "denied": (Denied, False),
    "no-space": (NoSpace, False),
    "damaged": (Damaged, False),
    "superseded": (Superseded, False),
    "finished": (Finished, False),
    CANCELLED: (CheckpointError, False),
    TOO_LATE: (CheckpointError, False),
    "limit": (CheckpointError, False),
    "protocol": (CheckpointError, False),
    "unsupported": (CheckpointError, False),
    "bad-size": (CheckpointError, False),
    "bad-digest": (CheckpointError, True),
    "stale-block": (CheckpointError, True),
    "disk-error": (CheckpointError, False),
    "internal": (CheckpointError, False),
}

FULL_ERRNOS = frozenset({errno.ENOSPC, errno.EDQUOT})
SHORTAGE_ERRNOS = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS})


def failure(code: str, message: str, retry: bool | None = None) -> CheckpointError:
    """The exception for a wire code. A code of a later release gives the base class."""
    kind, usual_retry = WIRE_CODES.get(code, (CheckpointError, False))
    return kind(message, code, usual_retry if retry is None else retry)


def reason(error: OSError) -> str:
    return error.strerror or str(error) or type(error).__name__


def server_failure(error: OSError) -> CheckpointError:
    """What a client is told when a system call fails on the server."""
    if error.errno in FULL_ERRNOS:
        return DiskFull(f"the server's disk is full ({reason(error)}); remove old checkpoints")
    if error.errno in SHORTAGE_ERRNOS:
        return failure("busy", f"the server is overloaded ({reason(error)}); try again")
    if error.errno == errno.ETIMEDOUT:
        return failure("unavailable", f"the server's disk is stuck ({reason(error)})")
    return failure("disk-error", f"the server's disk failed ({reason(error)}); tell its admin")


def local_failure(action: str, path: str | bytes, error: OSError) -> CheckpointError:
    """A system call failed on the caller's own files."""
    message = f"cannot {action} {os.fsdecode(path)}: {reason(error)}"
    if error.errno in FULL_ERRNOS:
        return NoSpace(f"{message}; free some space there")
    return CheckpointError(message, "local-io")
