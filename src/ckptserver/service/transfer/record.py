"""What happened in one store or restore, and its line in the TransferLog."""

import hashlib
import os
import re
import threading
import time
from collections.abc import Callable
from functools import cached_property
from urllib.parse import unquote

import trio
from attrs import define, field

from ...model.errors import CANCELLED, WIRE_CODES, CheckpointError, failure
from ...model.fields import Fields
from ...model.names import Job
from ...protocol.requests import ID_DIGITS, Restore, Store
from ..access import Caller

STORE, RESTORE = "store", "restore"
OK = "ok"
ENDINGS = (
    "peer-reset",
    "peer-closed",
    "idle-timeout",
    "aborted",
    "cancelled",
    "displaced",
    "shutdown",
    "incompatible",
)
OUTCOMES = (*dict.fromkeys((OK, *ENDINGS, *WIRE_CODES)),)
# After these the client may come back, so what has arrived is kept for it.
RESUMABLE = frozenset(
    {"peer-reset", "peer-closed", "idle-timeout", "displaced", "shutdown"}
    | {"bad-digest", "stale-block", "busy", "unavailable"}
)

# Everything but printable ASCII, and what would confuse a reader of `key=value` fields.
_UNSAFE = re.compile(r"[^!-~]|[%=\"'\\]")
# Between a cancel and a commit, of which only one may win.
_deciding = threading.Lock()


class Ended(Exception):
    """A transfer or a connection ended without an error to send. `cause` is one of ENDINGS."""

    def __init__(self, cause: str, detail: str | None = None) -> None:
        super().__init__(detail or cause)
        self.cause = cause
        self.detail = detail


@define(eq=False)
class Transfer:
    direction: str
    job: Job
    caller: Caller
    waiting_for_peer: Callable[[], bool] = lambda: False
    is_abandoned: Callable[[], bool] = lambda: False
    """Whether the client has dropped the connection. Any thread may ask."""
    notify: Callable[[], None] = lambda: None
    """Tells the client how the transfer stands, ahead of the regular notice."""
    resumable: bool = True
    on_record: bool = True
    """False while it is only asked for, or if it moves data within the server."""
    account: str | None = None
    """The TransferLog's tenth field, if that is not the job's owner at the caller's address."""
    expected: int | None = None
    likely_size: int = 0
    """A guess for the queue, where nothing is `expected`."""
    moved: int = 0
    """The bytes of file data that really crossed the wire."""
    settled: int = 0
    """The bytes of file data that are dealt with, whether they travelled or not."""
    stored: int = 0
    """The bytes of a store that take room."""
    written: int = 0
    """The bytes of a store that a later connection could resume from."""
    deadline: float | None = None
    files: int = 0
    number: int | None = None
    run: int | None = None
    label: str | None = None
    part: int | None = None
    parts: int | None = None
    step: Fields = field(factory=dict)
    """What the history says of a part's whole step, since it may lose the other parts' lines."""
    made_on: dict[str, str] | None = None
    """The platform of a copy's source, where its data was made."""
    notes: Fields = field(factory=dict)
    """Further facts for the record, on what it was for."""
    retry: bool = False
    """Whether the client says that an earlier connection began this transfer."""
    waited: float = 0.0
    seconds: float = 0.0
    outcome: str | None = None
    detail: str | None = None
    ended_at: float = 0.0
    closed: bool = False
    key: str | None = None
    """What its client repeats in every try."""
    started: float = field(factory=time.time)
    cancelled_by: Caller | None = None
    committing: bool = False
    _began: float = field(factory=time.monotonic)

    @cached_property
    def id(self) -> str:
        """Every try of one call has the same, at any server."""
        named = ascii((*self.job, self.direction, self.key or os.urandom(16)))
        return hashlib.sha256(named.encode()).hexdigest()[:ID_DIGITS]

    @property
    def age(self) -> float:
        return time.monotonic() - self._began

    def cancel(self, by: Caller) -> bool:
        """False if it is too late. Otherwise it will not commit."""
        with _deciding:
            if not self.committing:
                self.cancelled_by = self.cancelled_by or by
            return not self.committing

    def begin_commit(self) -> None:
        """The point of no return. Raises if it has been cancelled. Any thread may call it."""
        with _deciding:
            if self.cancelled_by is not None:
                raise self.cancellation(self.cancelled_by)
            self.committing = True

    def cancellation(self, by: Caller) -> CheckpointError:
        who = f"{by.identity.owner} on {by.host}"
        return failure(CANCELLED, f"the {self.direction} of {self.job} was cancelled by {who}")

    @property
    def activity(self) -> int:
        return max(self.moved, self.settled)

    @property
    def may_resume(self) -> bool:
        return self.resumable and self.outcome in RESUMABLE

    def describe(self, request: Store | Restore) -> None:
        self.run, self.part, self.deadline = request.run, request.part, request.deadline
        if isinstance(request, Store):
            self.expected, self.label, self.parts = request.size, request.label, request.parts
        elif request.browse:
            self.notes["browse"] = 1

    def end(self, error: BaseException | None) -> None:
        """The first ending counts, so a lost reply does not turn a commit into a failure."""
        if self.outcome is not None:
            return
        self.seconds, self.ended_at = time.monotonic() - self._began, time.time()
        # Its client may hear of a cancel and leave before the transfer itself has noticed.
        if self.cancelled_by is not None and isinstance(error, trio.Cancelled | Ended):
            error = self.cancellation(self.cancelled_by)
        if error is None:
            self.outcome = OK
        elif isinstance(error, Ended):
            self.outcome, self.detail = error.cause, error.detail
        elif isinstance(error, CheckpointError):
            self.outcome = error.code if error.code in OUTCOMES else "internal"
            self.detail = str(error)
        else:
            self.outcome = "shutdown" if isinstance(error, trio.Cancelled) else "internal"

    def facts(self) -> Fields:
        """What the TransferLog, the daemon's log and the job's history all say."""
        facts = {
            "job": str(self.job),
            "number": self.number,
            "expected": self.expected,
            "cause": None if self.outcome == OK else self.outcome,
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.ended_at)),
            "run": self.run,
            "label": self.label,
            "part": self.part,
            "files": self.files or None,
            "seconds": round(self.seconds, 3),
            "waited": round(self.waited, 3) or None,
            "retry": int(self.retry) or None,
            **self.notes,
            "user": self.caller.identity.owner or None,
            "read_only": int(self.caller.identity.read_only) or None,
            "cancelled_by": self.cancelled_by and self.cancelled_by.identity.owner,
            **self.caller.platform,
        }
        return {key: value for key, value in facts.items() if value is not None}

    def log_line(self) -> str:
        """Condor's ten fields, then `key=value` fields."""
        at, address = time.localtime(self.ended_at), escape(self.caller.address)
        return " ".join(
            [
                f"{at.tm_mon}/{at.tm_mday} {time.strftime('%H:%M:%S', at)}",
                "R" if self.direction == STORE else "S",
                "S" if self.outcome == OK else "F",
                f"{self.moved} bytes {int(self.seconds)} sec",
                address,
                escape(self.account or f"{self.job.owner}@{self.caller.address}"),
                *(f"{key}={escape(str(value))}" for key, value in self.facts().items()),
            ]
        )


def parse_log_line(line: str) -> dict[str, str]:
    """Its `key=value` fields, with `direction` and `peer`. Raises ValueError."""
    _, _, kind, _, _, _, _, _, peer, _, *pairs = line.split(" ")
    facts = {key: unquote(value) for key, value in (pair.split("=") for pair in pairs)}
    return facts | {"direction": STORE if kind == "R" else RESTORE, "peer": unquote(peer)}


def escape(text: str) -> str:
    return _UNSAFE.sub(_percent, text)


def _percent(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="replace"))
