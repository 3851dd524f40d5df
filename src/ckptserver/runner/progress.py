"""One job's dealings with the server, and how long it has gone without progress."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from contextvars import Context
from itertools import pairwise

from ..client.api import Client
from ..client.net.call import RetryingCall
from ..client.net.retry import OnProgress, RetryPolicy
from ..client.requirements import compare_platforms, parse_requirements
from ..client.restore.folder import restore_into
from ..client.restore.install import OnStray
from ..client.restore.receiver import Receiver
from ..client.results import Restored, Run, Stored
from ..client.store.files import store_sources
from ..client.store.sender import Sender
from ..client.store.sources import Source
from ..model.blocks import Buffer
from ..model.errors import CheckpointError, NotFound, Superseded
from ..model.progress import Content, last_progress, progress_note
from ..model.tree import Entry
from .options import RunOptions
from .workdir.folder import Folder

# A key in a checkpoint's metadata.
FINAL = "ckpt-run.final"


class _NotingSender(Sender):
    """Keeps the digests that it sends, so that judging progress needs no second reading."""

    def __init__(self, request: dict[str, object], compress: bool) -> None:
        super().__init__(request, compress)
        self._sent: dict[bytes, tuple[Entry, bytearray]] = {}
        self._current = bytearray()

    @property
    def entries(self) -> list[Entry]:
        return [entry._replace(digests=bytes(digests)) for entry, digests in self._sent.values()]

    def entry(self, entry: Entry) -> None:
        self._current = bytearray()
        self._sent[entry.path] = entry, self._current
        super().entry(entry)

    def block(self, size: int, digest: bytes, content: Buffer | None) -> None:
        self._current += digest
        super().block(size, digest, content)


class JobProgress:
    run: Run

    def __init__(self, client: Client, options: RunOptions) -> None:
        self._client = client
        self._options = options
        self._content = Content()
        self._progress_run = 0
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
        return self.run.number - self._progress_run

    def discount_earlier_runs(self) -> None:
        """Run numbers go on past a removal, a reopening or a rejection, which each begin anew."""
        if self.idle_runs > 1:
            with suppress(CheckpointError):
                for earlier, later in pairwise(self._client.history(self._options.job)):
                    had = max([earlier.resumed_from or 0, *earlier.checkpoints])
                    closed = earlier.ending in ("finished", "removed", "expired")
                    if closed or had > (self.newest or 0):
                        self._progress_run = max(self._progress_run, later.run - 1)

    def start(self) -> Run:
        """Raises Finished."""
        os.environ.pop("CKPT_RUN", None)
        with suppress(NotFound):
            self._consider_newest()
        self.run = self._client.start(self._options.job, reopen=self._options.reopen)
        os.environ.update(CKPT_JOB=self.run.job, CKPT_RUN=str(self.run.number))
        return self.run

    def _consider_newest(self) -> None:
        options, client = self._options, self._client
        for newest in [each for each in client.list(options.job) if each.state == "good"][-1:]:
            if FINAL in newest.meta and not options.reopen:
                # A run that died between storing its results and saying so must not be repeated.
                with suppress(Superseded):  # the job has been reopened since
                    client.finish(options.job, run=newest.run)
            else:
                # Before the start, which would fence a healthy run for one that cannot resume.
                compare_platforms(newest, parse_requirements(options.require), options.force)

    def restore(self, folder: Folder, on_stray: OnStray | None, force: bool) -> Restored:
        options, client = self._options, self._client
        opener = client._opener(
            options.job,
            number=None,
            label=None,
            require=options.require,
            force=force,
            compress=options.compress,
            policy=client._policy(None, None),
        )

        def open_receiver() -> Receiver:
            receiver = opener()
            entries = [each for each in receiver.entries if not folder.leaves_alone(each.path)]
            receiver.entries = entries
            self._content = Content.of(entries, options.append_only.cover)
            self._progress_run = last_progress(
                receiver.info.meta,
                receiver.info.run or 0,
                lambda _, before: not self._content.is_past(before),
            )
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
        options, client = self._options, self._client
        request = client._sender(
            options.job,
            label=label,
            meta={**meta, **progress_note(self._progress_run, self._content)},
            run=self.run.number,
            require=options.require,
            compress=options.compress,
            delta=True,
        ).request
        sender = _NotingSender(request, options.compress)
        policy = client._policy(deadline, progress)
        self.stored = store_sources(client._servers, sender, list(sources), policy)
        before, self._content = self._content, Content.of(sender.entries, options.append_only.cover)
        if self._content.is_past(before):
            self._progress_run, self.repeats = self.run.number, 0
        else:
            self.repeats += 1
        return self.stored

    def finish(self) -> None:
        self._client.finish(self._options.job, run=self.run.number)

    def leave(self, ending: str, detail: str | None = None) -> None:
        """Tell the job's history. It gets one brief try, even past the deadline."""
        about = {"job": self.run.job, "run": self.run.number, "ending": ending, "detail": detail}
        request = {"type": "leave", **about}
        with (
            suppress(CheckpointError),
            RetryingCall(self._client._servers, RetryPolicy(0), request) as call,
        ):
            Context().run(call.run, lambda connection: connection.call(request))
