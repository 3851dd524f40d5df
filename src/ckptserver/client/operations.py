"""The typed operations that `Client`, the runner, the doctor and the integrations stand on."""

import builtins
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from ..config.units import parse_time
from ..model.errors import CheckpointError, Invalid
from ..model.fields import Fields, count, optional, required
from ..model.names import printable
from ..model.parts import PartName, parse_part
from ..model.tree import Entry
from ..protocol import requests
from ..protocol.frames import expect
from .config import Config, run_number
from .net.call import RetryingCall
from .net.connection import Connection
from .net.retry import OnProgress, RetryPolicy
from .net.servers import Servers
from .requirements import compare_platforms, parse_requirements
from .restore.merge import ALL_PARTS
from .restore.receiver import Receiver
from .restore.selection import Selection
from .results import CheckpointInfo, JobInfo, R, Run, Stored, read_result
from .store.sender import OnSent, Sender
from .store.sources import Sendable, Warn

Time = str | float
Select = Callable[[CheckpointInfo, list[Entry]], list[Entry]]
"""Chooses the entries to restore, or raises to refuse the checkpoint."""

_LISTINGS = ("list", "jobs", "owners", "history", "verify", "remove_idle")


def log_warning(text: str) -> None:
    import logging  # slow to import, and `ckpt` never needs it

    logging.getLogger("ckptserver").warning("%s", printable(text))


def _new_id() -> str:
    return os.urandom(16).hex()


def _says_none(request: requests.Request, answer: Fields, items: list[Fields]) -> bool:
    """Whether that is an `ok` which means as much as not-found."""
    if isinstance(request, requests.Start):
        return answer.get("resume_from") is None
    return request.kind in _LISTINGS and not items


def store_request(
    job: str,
    run: int | None = None,
    part: PartName | None = None,
    require: Iterable[str] = (),
    delta: bool = True,
    **fields: Any,
) -> requests.Store:
    """For a new upload. `fields` are the other fields of the request."""
    rank, of = (None, None) if part is None else parse_part(part)
    fields |= {"upload": _new_id(), "require": parse_requirements(require), "delta": delta}
    return requests.Store(job=job, run=run_number(job, run), part=rank, parts=of, **fields)


def restore_request(
    job: str,
    number: int | None = None,
    label: str | None = None,
    part: PartName | None = None,
    pin: str | None = None,
) -> requests.Restore:
    """For all parts, give the opener `merged` too."""
    if pin is not None and (number, label) != (None, None):
        raise Invalid("a pin names one checkpoint, so give no number or label with it")
    rank, of = (None, None) if part is None or part == ALL_PARTS else parse_part(part)
    run = run_number(job, None)
    return requests.Restore(
        job=job, number=number, label=label, pin=pin, part=rank, parts=of, run=run
    )


class Operations:
    """Each connects and retries by itself. Threads may share the object."""

    def __init__(self, config: Config, warn: Warn | None = None) -> None:
        self.config = config
        self.warn = warn or log_warning
        self.servers = Servers(config)
        self._ignored = [*config.ignored]
        self._last_warnings: builtins.list[object] = []

    def pass_on(self, answer: Fields) -> None:
        """The warnings in a server's `ok`. Every rank's every step might bring the same."""
        earlier, self._last_warnings = self._last_warnings, optional(answer, "warnings", list) or []
        for text in self._last_warnings:
            if text not in earlier:
                self.warn(str(text))

    def close(self) -> None:
        self.servers.close()

    def policy(
        self, deadline: Time | None = None, progress: OnProgress | None = None
    ) -> RetryPolicy:
        """For one transfer, whose deadline runs from now."""
        seconds = None if deadline is None else parse_time(deadline)
        # Not when the client is made: AsyncClient's callback works only from a call's thread.
        ignored, self._ignored = self._ignored, []
        for text in ignored:
            self.warn(text)
        return RetryPolicy(self.config.timeout, seconds, progress, self.warn)

    def _exchange(
        self, request: requests.Request, policy: RetryPolicy
    ) -> tuple[Fields, builtins.list[Fields]]:
        def attempt(connection: Connection) -> tuple[Fields, list[Fields]]:
            connection.queue_message(request.to_message())
            items = []
            while (message := connection.message())["type"] == "item":
                items.append(required(message, "item", dict))
            del expect(message, "ok")["type"]
            if _says_none(request, message, items):
                self.servers.check_agreement(policy)
            return message, items

        with RetryingCall(self.servers, policy, request) as call:
            answer, items = call.run(attempt)
        self.pass_on(answer)
        return answer, items

    def ask(self, request: requests.Request) -> Fields:
        """The fields of the `ok` that answers it."""
        return self._exchange(request, self.policy())[0]

    def items(self, request: requests.Request) -> builtins.list[Fields]:
        return self._exchange(request, self.policy())[1]

    def results(self, kind: type[R], request: requests.Request) -> builtins.list[R]:
        return [read_result(kind, item) for item in self.items(request)]

    def list(self, job: str) -> builtins.list[CheckpointInfo]:
        return self.results(CheckpointInfo, requests.List(job=job))

    def start(
        self,
        job: str,
        key: str | None = None,
        reopen: bool = False,
        after: int | None = None,
        keep: int | None = None,
    ) -> Run:
        key = _new_id() if key is None else key
        request = requests.Start(job=job, key=key, reopen=reopen, after=after, keep=keep)
        run = read_result(Run, answer := self.ask(request))
        if stored := answer.get("stored"):
            self.warn(
                f"run {run.number} of {run.job} has this key and has already stored checkpoint "
                f"{stored}; if this is a new launch, give it a new key, or it will not resume there"
            )
        self.servers.warn_of_separate_spools(self.warn)
        return run

    def finish(self, job: str, run: int | None) -> JobInfo:
        return read_result(JobInfo, self.ask(requests.Finish(job=job, run=run_number(job, run))))

    def leave(self, run: Run, ending: str, detail: str | None = None) -> None:
        """Tell the job's history. It gets one brief try, which no cancellation stops."""
        request = requests.Leave(job=run.job, run=run.number, ending=ending, detail=detail)
        with suppress(CheckpointError):
            Context().run(self._exchange, request, RetryPolicy(0))

    def pin(
        self, job: str, name: str, number: int | None = None, run: int | None = None
    ) -> CheckpointInfo:
        run = run_number(job, run)
        request = requests.Pin(job=job, pin=name, number=number, run=run, key=_new_id())
        return read_result(CheckpointInfo, self.ask(request))

    def unpin(self, job: str, name: str, run: int | None = None) -> int:
        request = requests.Unpin(job=job, pin=name, run=run_number(job, run), key=_new_id())
        return count(self.ask(request), "number")

    def remove(self, job: str, number: int | None) -> str:
        request = requests.Remove(job=job, number=number, key=_new_id())
        return required(self.ask(request), "job", str)

    def store(
        self,
        request: requests.Store,
        sources: Sequence[Sendable],
        policy: RetryPolicy,
        compress: bool = False,
        on_sent: OnSent | None = None,
    ) -> Stored:
        size = sum(source.entry.size for source in sources)
        stored_size = sum(source.allocated for source in sources)
        request = request.replace(size=size, stored_size=stored_size, entries=len(sources))
        policy.meter.start_over(size)
        sender = Sender(request, compress)
        with RetryingCall(self.servers, policy, request) as call:
            stored = call.run(partial(sender.send, sources, on_sent))
        self.pass_on(sender.answer or {})
        self.servers.warn_of_separate_spools(self.warn)
        return stored

    def opener(
        self,
        request: requests.Restore,
        policy: RetryPolicy,
        require: Iterable[str] | None = None,
        force: bool = False,
        compress: bool = False,
        select: Select = lambda _, entries: entries,
        merged: bool = False,
        selection: Selection | None = None,
    ) -> Callable[[], Receiver]:
        """Opens a checkpoint for `restore_into` or for a `Checkpoint`.

        If `require` is None, its platform is not looked at, and nothing is warned of.
        """
        if selection is not None:  # only a whole checkpoint can be a job's resume
            request = selection.narrow(request).replace(browse=True)
        stated = None if require is None else parse_requirements(require)

        def compare(info: CheckpointInfo) -> str | None:
            return None if stated is None else compare_platforms(info, stated, force)

        def accept(receiver: Receiver) -> list[Entry]:
            self.servers.warn_of_separate_spools(self.warn)
            if stated is not None:
                for warning in filter(None, [*receiver.warnings, compare(receiver.info)]):
                    self.warn(warning)
            return select(receiver.info, receiver.entries)

        def open_receiver() -> Receiver:
            own = request.replace(download=_new_id())  # a cancel is for one opening alone
            receiver = Receiver(self.servers, own, policy, compress, merged, selection)
            return receiver.open(accept, compare)

        return open_receiver
