"""The socket on which `ckpt run` takes commits.

It is named after the folder, so it also keeps two runs on one host from sharing that.
"""

import errno
import json
import os
import select
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

from ..client.results import Run, Stored
from ..model.errors import CheckpointError, Superseded
from ..system.users import peer_uid
from .commit import call
from .commit_files import REQUEST_BYTES, Caller, CommitFiles, parse_request

_HANDOVER_SECONDS = 30


class CommitRequest(NamedTuple):
    """A process that waits in `ckpt commit`."""

    caller: Caller
    label: str | None
    meta: dict[str, str]
    pin: str | None = None
    wait: bool = True
    routine: bool = False
    """See `commit_routinely`."""
    trial: bool = False
    """It only asks whether commits are taken."""

    def answer(self, result: Stored | CheckpointError | None) -> None:
        if isinstance(result, CheckpointError):
            code = "unavailable" if result.exit_status == 4 else result.code
            _answer(self.caller, {"error": str(result), "code": code})
        else:
            _answer(self.caller, (vars(result) if result else {}) | {"pin": self.pin})


def _answer(caller: Caller, fields: dict[str, Any]) -> None:
    caller.reply(json.dumps(fields).encode())


def _is_waiting(sock: socket.socket) -> bool:
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    return not poll.poll(0)


def _send(sock: socket.socket, answer: bytes) -> None:
    with sock, suppress(OSError):
        sock.send(answer, socket.MSG_NOSIGNAL)


def _is_ours(sock: socket.socket) -> bool:
    return peer_uid(sock) in (0, os.geteuid())


class CommitSocket:
    def __init__(self, identity: str, place: bytes, run: Run) -> None:
        self._name = f"ckpt-run-{os.geteuid()}-{identity}"
        self._run = run
        self._place = place
        self._files = CommitFiles(place, run.number)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._accepted: list[socket.socket] = []

    @property
    def address(self) -> str:
        """With the run, since a process that an earlier one left behind must not commit."""
        return f"{self._name}/{self._run.number}/{quote(self._place, safe='')}"

    @property
    def needs_polling(self) -> bool:
        """Whether requests have come as files, which wake nobody."""
        return self._files.is_used

    def open(self, folder: str, check: Callable[[], None]) -> None:
        """An earlier run of this job that is still in the folder is told to leave."""
        until = time.monotonic() + _HANDOVER_SECONDS
        while not self._bind():
            check()
            holder = self._ask_holder()
            if holder not in (None, self._run.job) or time.monotonic() > until:
                whose = f", of {holder}" if holder else ""
                raise CheckpointError(
                    f"{folder} is in use by another `ckpt run`{whose}; "
                    "give each job and each array task a --dir of its own"
                )
            time.sleep(0.05)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)

    def _bind(self) -> bool:
        try:
            self._listener.bind("\0" + self._name)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        return True

    def _ask_holder(self) -> str | None:
        with (
            suppress(OSError, ValueError),
            socket.socket(type=socket.SOCK_SEQPACKET, family=socket.AF_UNIX) as probe,
        ):
            probe.settimeout(1)
            probe.connect("\0" + self._name)
            if not _is_ours(probe):  # anyone can take an abstract name
                self._name += "-" + os.urandom(8).hex()
                return None
            request = {"type": "replace", "job": self._run.job, "run": self._run.number}
            return call(self._name, request, timeout=1).get("job")
        return None

    @property
    def sockets(self) -> list[socket.socket]:
        return [self._listener, *self._accepted]

    def _callers(self) -> Iterator[Caller]:
        with suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                if _is_ours(sock):
                    self._accepted.append(sock)
                else:
                    sock.close()
        for sock in self._accepted[:]:
            try:
                text = sock.recv(REQUEST_BYTES, socket.MSG_DONTWAIT)
            except BlockingIOError:
                continue
            except OSError:
                text = b""
            self._accepted.remove(sock)
            yield Caller(parse_request(text), partial(_is_waiting, sock), partial(_send, sock))
        yield from self._files.callers()

    def requests(self) -> Iterator[CommitRequest]:
        """Those who have asked since the last call. Raises Superseded if a later run is here."""
        for caller in self._callers():
            match caller.request:
                case {"type": "commit", "run": str(run), "label": label, "meta": dict(meta)}:
                    # The first release's `ckpt commit` sends the folder along with the run.
                    if (run := run.partition("/")[0]) == str(self._run.number):
                        given = caller.request.keys() & {"pin", "wait", "routine", "trial"}
                        more = {key: caller.request[key] for key in given}
                        yield CommitRequest(caller, label, meta, **more)
                    else:
                        error = f"run {run} has been replaced"
                        _answer(caller, {"error": error, "code": "superseded"})
                case {"type": "replace", "job": job, "run": int(number)}:
                    _answer(caller, {"job": self._run.job})
                    if job == self._run.job and number > self._run.number:
                        which = f"run {self._run.number} of {job}"
                        raise Superseded(f"{which} must stop: run {number} has replaced it")
                case _:
                    caller.reply(b"")
