"""The blocking client."""

import builtins
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from ..config.units import parse_time
from ..model.errors import Invalid
from ..model.parts import PartName
from ..protocol import requests
from .config import StrPath, load_config, read_token
from .net.retry import OnProgress
from .operations import Operations, Time, restore_request, store_request
from .restore.checkpoint import Checkpoint
from .restore.contents import list_files
from .restore.folder import restore_into
from .restore.install import delete_stray
from .restore.merge import ALL_PARTS
from .restore.selection import selection_of
from .results import (
    CheckpointInfo,
    FileInfo,
    JobInfo,
    Restored,
    Run,
    RunInfo,
    Stored,
    TransferInfo,
    read_result,
)
from .store.background import BackgroundUpload
from .store.memory import BlockStock
from .store.saves import ClientSaves, JobSaves
from .store.sources import AnyPath, scan
from .store.stream import StreamedUpload
from .store.upload import Upload


class Client:
    """A client of one checkpoint server, or of several that share a store.

    What is not given comes from CKPT_SERVER, CKPT_TOKEN, CKPT_TOKEN_FILE, CKPT_CA_FILE and
    CKPT_TIMEOUT, and then from the files that `ckpt` reads. Calls connect and retry by themselves,
    until `timeout` has passed without progress. Threads may share a client. Times are seconds, or
    text such as "30s". Warnings go to `on_warning`, or else to the logger "ckptserver".
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        token: str | None = None,
        token_file: StrPath | None = None,
        ca_file: StrPath | None = None,
        timeout: Time | None = None,
        on_warning: Callable[[str], object] | None = None,
    ) -> None:
        config = load_config(server, token, token_file, ca_file, timeout)
        self._ops = Operations(config, on_warning)
        self._stock = BlockStock()

    def close(self) -> None:
        """Wait for this client's background saves, and free its connections and its memory.

        Raises the error of a background save that nobody has heard of.
        """
        try:
            ClientSaves(self._ops.config).settle()
        finally:
            self._stock.clear()
            self._ops.close()

    def _saves(self, job: str) -> JobSaves:
        return JobSaves(self._ops.config, job)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def store(
        self,
        job: str,
        paths: Iterable[AnyPath] | AnyPath,
        *,
        label: str | None = None,
        meta: Mapping[str, str] | None = None,
        pin: str | None = None,
        keep: int | None = None,
        run: int | None = None,
        part: PartName | None = None,
        deadline: Time | None = None,
        require: Iterable[str] = (),
        compress: bool = False,
        delta: bool = True,
        progress: OnProgress | None = None,
    ) -> Stored:
        """Store files and folders as one checkpoint, and return when it is durable.

        They are named as `cp -r` would name them: "state" as state/..., "state/." as its contents.
        With `part=(I, N)` they are one of N parts, and the last to arrive commits them all.
        The `pin` moves to the checkpoint as it commits. The job remembers `keep`.
        """
        policy = self._ops.policy(deadline, progress)
        request = store_request(
            job, run, part, require, label=label, meta=meta, pin=pin, keep=keep, delta=delta
        )
        several = [paths] if isinstance(paths, str | bytes | os.PathLike) else paths
        self._saves(job).wait(policy.check)
        stored = self._ops.store(request, scan(several, self._ops.warn), policy, compress)
        if earlier := self._saves(job).unheard("a later one is stored"):
            raise earlier
        return stored

    def upload(
        self,
        job: str,
        *,
        label: str | None = None,
        meta: Mapping[str, str] | None = None,
        pin: str | None = None,
        keep: int | None = None,
        run: int | None = None,
        part: PartName | None = None,
        deadline: Time | None = None,
        require: Iterable[str] = (),
        compress: bool = False,
        delta: bool = True,
        size: int | None = None,
        progress: OnProgress | None = None,
        background: bool = False,
    ) -> Upload:
        """A checkpoint to write files into, for a `with` block.

        `size` is the exact sum of their sizes, if known: the server then reserves the room first.
        With `background`, the files are seekable and go to memory. They are sent after the block,
        while the program goes on, and `wait` gives the result.
        """
        request = store_request(
            job,
            run,
            part,
            require,
            label=label,
            meta=meta,
            pin=pin,
            keep=keep,
            delta=delta,
            size=size,
        )
        if background:
            return BackgroundUpload(self._ops, request, deadline, progress, compress, self._stock)
        return StreamedUpload(self._ops, request, self._ops.policy(deadline, progress), compress)

    def restore(
        self,
        job: str,
        to: StrPath = ".",
        *,
        paths: Iterable[AnyPath] | AnyPath | None = None,
        number: int | None = None,
        label: str | None = None,
        pin: str | None = None,
        part: PartName | None = None,
        exact: bool = False,
        require: Iterable[str] = (),
        force: bool = False,
        deadline: Time | None = None,
        compress: bool = False,
        progress: OnProgress | None = None,
    ) -> Restored:
        """Restore the newest good checkpoint into the folder `to`.

        Nothing there changes until all is fetched and checked. Other files stay, unless `exact`.
        A damaged checkpoint gives way to an older one, unless `number`, `pin` or `part` is given.
        With `part="all"`, the parts are restored as one tree. With `paths`, only those files and
        folders are, and `exact` acts only below them.
        """
        if not os.fspath(to):
            raise Invalid("the folder to restore into is empty text; write . for the current one")
        request = restore_request(job, number, label, part, pin)
        policy = self._ops.policy(deadline, progress)
        merged, selection = part == ALL_PARTS, selection_of(paths)
        opener = self._ops.opener(
            request, policy, require, force, compress, merged=merged, selection=selection
        )
        on_stray = delete_stray if exact else None
        return restore_into(os.fspath(to), opener, self._ops.warn, on_stray, number is None)

    def checkpoint(
        self,
        job: str,
        *,
        number: int | None = None,
        label: str | None = None,
        pin: str | None = None,
        part: PartName | None = None,
        require: Iterable[str] = (),
        force: bool = False,
        compress: bool = False,
        progress: OnProgress | None = None,
    ) -> Checkpoint:
        """The newest good checkpoint, to read files from in a `with` block."""
        request = restore_request(job, number, label, part, pin)
        policy = self._ops.policy(None, progress)
        merged = part == ALL_PARTS
        return Checkpoint(
            self._ops.opener(request, policy, require, force, compress, merged=merged)
        )

    def files(
        self,
        job: str,
        *,
        paths: Iterable[AnyPath] | AnyPath | None = None,
        number: int | None = None,
        label: str | None = None,
        pin: str | None = None,
        part: PartName | None = None,
    ) -> builtins.list[FileInfo]:
        """What the newest good checkpoint holds, in all its parts or in `part`, sorted by path."""
        request = restore_request(job, number, label, part, pin)
        return list_files(self._ops, request, selection_of(paths))

    def list(self, job: str) -> builtins.list[CheckpointInfo]:
        """The job's checkpoints, oldest first. Raises NotFound if there is no such job."""
        return self._ops.list(job)

    def history(self, job: str) -> builtins.list[RunInfo]:
        """The job's latest runs and what happened in each, oldest first."""
        return self._ops.results(RunInfo, requests.History(job=job))

    def jobs(
        self,
        *,
        owner: str | None = None,
        match: str | None = None,
        activity: Iterable[str] | str = (),
        older_than: Time | None = None,
        newer_than: Time | None = None,
    ) -> builtins.list[JobInfo]:
        """The jobs that the caller may see, and that pass every filter given.

        `match` is a glob for NAME, or with a slash for OWNER/NAME. The times are ages of the
        newest good checkpoint.
        """
        from .listing import list_jobs  # a store has no use for it

        request = requests.Jobs(
            owner=owner,
            match=match,
            activity=(activity,) if isinstance(activity, str) else tuple(activity),
            older_than=None if older_than is None else parse_time(older_than),
            newer_than=None if newer_than is None else parse_time(newer_than),
        )
        return list_jobs(self._ops, request)

    def verify(self, job: str, *, number: int | None = None) -> builtins.list[CheckpointInfo]:
        """Have the server read the checkpoints back. It marks the damaged and clears the sound."""
        return self._ops.results(CheckpointInfo, requests.Verify(job=job, number=number))

    def reject(self, job: str, *, number: int, undo: bool = False) -> CheckpointInfo:
        """Set a checkpoint aside, so that restores skip it."""
        request = requests.Reject(job=job, number=number, undo=undo)
        return read_result(CheckpointInfo, self._ops.ask(request))

    def pin(
        self, job: str, name: str, *, number: int | None = None, run: int | None = None
    ) -> CheckpointInfo:
        """Move this pin to the newest good checkpoint, or to `number`. Pruning then spares it."""
        if number is None:  # the newest must be the one that the caller has saved last
            self._saves(job).settle()
        return self._ops.pin(job, name, number, run)

    def unpin(self, job: str, name: str, *, run: int | None = None) -> int:
        """Take a pin off. Returns the number of the checkpoint that had it."""
        return self._ops.unpin(job, name, run)

    def copy(
        self,
        source: str,
        job: str,
        *,
        number: int | None = None,
        pin: str | None = None,
        force: bool = False,
        from_token_file: StrPath | None = None,
        progress: OnProgress | None = None,
    ) -> Stored:
        """Have the server copy the newest good checkpoint of `source` to the new job `job`.

        With `force` the job may exist, and any run of it is fenced. The token in `from_token_file`
        is used to read the source.
        """
        from .copying import copy, copy_request

        request = copy_request(source, job, number=number, pin=pin, force=force)
        token = None if from_token_file is None else read_token(os.fspath(from_token_file))
        self._saves(source).settle()  # the newest must be the one that the caller has saved last
        self._saves(job).wait()
        return copy(self._ops, request, token, self._ops.policy(None, progress))

    def remove(self, job: str, *, number: int | None = None) -> str:
        """Remove one checkpoint that has no pin, or the whole job. Returns the job's full name."""
        self._saves(job).wait()
        return self._ops.remove(job, number)

    def remove_idle(self, idle: Time, *, dry_run: bool = False) -> builtins.list[JobInfo]:
        """Remove every job that the caller may see and that was not used for this long."""
        request = requests.RemoveIdle(idle=parse_time(idle), dry_run=dry_run)
        return self._ops.results(JobInfo, request)

    def start(
        self, job: str, *, key: str | None = None, reopen: bool = False, keep: int | None = None
    ) -> Run:
        """Begin a run, which fences the earlier ones. Calls with the same `key` share one run."""
        return self._ops.start(job, key, reopen, keep=keep)

    def finish(self, job: str, *, run: int | None = None) -> JobInfo:
        """Record that the job has finished. Only its newest checkpoint and pinned ones stay."""
        self._saves(job).settle()
        return self._ops.finish(job, run)

    def status(
        self, *, owners: bool = False, pending: bool = False, job: str | None = None
    ) -> dict[str, Any]:
        """The server's version, space and load; with `owners`, what each visible owner uses.

        With `pending`, also the steps whose parts wait, of every visible job or of `job`.
        """
        status = self._ops.ask(requests.Status(pending=pending, job=job))
        return status | {"owners": self._ops.items(requests.Owners())} if owners else status

    def token(
        self, *, job: str | None = None, read_only: bool = False, expires: Time | None = None
    ) -> str:
        """A new token with at most the caller's own rights and lifetime. It is a secret.

        A client that has a token derives it from that, and does not ask the server.
        """
        from .tokens import make_token

        return make_token(self._ops, job, read_only, expires).reveal()

    def transfers(self, job: str | None = None) -> builtins.list[TransferInfo]:
        """The stores and restores of the visible jobs, or of `job`, on every server in the list.

        Each server that does not answer is warned of. If none does, this raises.
        """
        from .transfers import list_transfers  # its threads are slow to import

        return list_transfers(self._ops, job)

    def cancel(self, id: str) -> TransferInfo:
        """End a transfer for good. The error has the code "too-late" if its commit has begun."""
        from .transfers import cancel_transfer

        return cancel_transfer(self._ops, id)
