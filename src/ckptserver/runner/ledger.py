"""One job's dealings with the server, and how long it has gone without progress."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from contextvars import Context
from itertools import pairwise
from typing import NamedTuple

from ..client.api import Client
from ..client.install import OnStray
from ..client.line import Line
from ..client.patience import OnProgress, Patience
from ..client.receiver import Receiver
from ..client.restoring import restore_into
from ..client.results import Restored, Run, Stored
from ..client.sender import Sender
from ..client.sources import Source
from ..client.storing import store_sources
from ..model.blocks import Buffer, digest_of
from ..model.errors import CheckpointError, NotFound, Superseded
from ..model.tree import FILE, Entry
from .folder import Folder
from .plan import Plan

# Keys in a checkpoint's metadata.
FINAL = "ckpt-run.final"
_BEFORE = "ckpt-run.before"


class _Change(NamedTuple):
    """The job's content, and the run that brought it about."""

    fingerprint: str
    run: int


def _fingerprint(files: Mapping[bytes, bytes | bytearray]) -> str:
    each = (digest_of(path + b"\0" + digests) for path, digests in sorted(files.items()))
    return digest_of(b"".join(each)).hex()


class _NotingSender(Sender):
    """Keeps the digests that it sends, so that a fingerprint needs no second reading."""

    def __init__(self, request: dict[str, object], compress: bool) -> None:
        super().__init__(request, compress)
        self.digests: dict[bytes, bytearray] = {}
        self._current = bytearray()

    def entry(self, entry: Entry) -> None:
        if entry.kind == FILE:
            self._current = self.digests[entry.path] = bytearray()
        super().entry(entry)

    def block(self, size: int, digest: bytes, content: Buffer | None) -> None:
        self._current += digest
        super().block(size, digest, content)


class Ledger:
    run: Run

    def __init__(self, client: Client, plan: Plan) -> None:
        self._client = client
        self._plan = plan
        self._change = _Change("", 0)
        self.resumed: Restored | None = None
        self.stored: Stored | None = None
        self.repeats = 0
        """How many stores in a row have had nothing new."""

    @property
    def newest(self) -> int | None:
        latest = self.stored or self.resumed
        return latest.number if latest else self.run.resume_from

    @property
    def idle_runs(self) -> int:
        """How many runs in a row, this one too, have stored nothing new."""
        return self.run.number - self._change.run

    def forgive_earlier_runs(self) -> None:
        """Run numbers go on past a removal, a reopening or a rejection, which each begin anew."""
        if self.idle_runs > 1:
            with suppress(CheckpointError):
                for earlier, later in pairwise(self._client.history(self._plan.job)):
                    had = max([earlier.resumed_from or 0, *earlier.checkpoints])
                    if earlier.ending != "replaced" or had > (self.newest or 0):
                        self._change = self._change._replace(
                            run=max(self._change.run, later.run - 1)
                        )

    def start(self) -> Run:
        """Raises Finished."""
        os.environ.pop("CKPT_RUN", None)
        if not self._plan.reopen:
            self._complete_finish()
        self.run = self._client.start(self._plan.job, reopen=self._plan.reopen)
        os.environ.update(CKPT_JOB=self.run.job, CKPT_RUN=str(self.run.number))
        return self.run

    def _complete_finish(self) -> None:
        """A run that died between storing its results and saying so must not be repeated."""
        # Superseded means that the job has been reopened since.
        with suppress(NotFound, Superseded):
            for newest in self._client.list(self._plan.job)[-1:]:
                if newest.state == "good" and FINAL in newest.meta:
                    self._client.finish(self._plan.job, run=newest.run)

    def restore(self, folder: Folder, on_stray: OnStray | None) -> Restored:
        plan, client = self._plan, self._client
        opener = client._opener(
            plan.job,
            number=None,
            label=None,
            require=plan.require,
            force=plan.force,
            compress=plan.compress,
            patience=client._patience(None, None),
        )

        def open_receiver() -> Receiver:
            receiver = opener()
            entries = [each for each in receiver.entries if not folder.leaves_alone(each.path)]
            receiver.entries = entries
            now = _fingerprint({each.path: each.digests for each in entries if each.kind == FILE})
            before, _, run = receiver.info.meta.get(_BEFORE, "").partition(" ")
            same = before == now and run.isdecimal()
            self._change = _Change(now, int(run) if same else receiver.info.run or 0)
            return receiver

        self.resumed = restore_into(os.fsdecode(folder.path), open_receiver, on_stray, True)
        return self.resumed

    def store(
        self,
        sources: Iterable[Source],
        label: str | None,
        meta: Mapping[str, str],
        deadline: float | None,
        progress: OnProgress,
    ) -> Stored:
        plan, client = self._plan, self._client
        request = client._sender(
            plan.job,
            label=label,
            meta={**meta, _BEFORE: "{} {}".format(*self._change)},
            run=self.run.number,
            require=plan.require,
            compress=plan.compress,
            delta=True,
        ).request
        sender = _NotingSender(request, plan.compress)
        patience = client._patience(deadline, progress)
        self.stored = store_sources(client._servers, sender, list(sources), patience)
        if (now := _fingerprint(sender.digests)) == self._change.fingerprint:
            self.repeats += 1
        else:
            self._change, self.repeats = _Change(now, self.run.number), 0
        return self.stored

    def finish(self) -> None:
        self._client.finish(self._plan.job, run=self.run.number)

    def leave(self, ending: str, detail: str | None = None) -> None:
        """Tell the job's history. It gets one brief try, even past the deadline."""
        about = {"job": self.run.job, "run": self.run.number, "ending": ending, "detail": detail}
        request = {"type": "leave", **about}
        with suppress(CheckpointError), Line(self._client._servers, Patience(0), request) as line:
            Context().run(line.run, lambda connection: connection.call(request))
