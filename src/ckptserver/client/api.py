"""The blocking client."""

import builtins
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from ..config.units import parse_time
from ..model import limits
from ..model.errors import Invalid
from ..model.fields import Fields, check_number, required
from ..model.names import check_label, check_pairs, parse_job, printable
from ..model.parts import PartName, check_storable, parse_part
from .config import StrPath, load_config, run_number
from .net.call import ask, ask_items
from .net.retry import OnProgress, RetryPolicy
from .net.servers import Servers
from .requirements import compare_platforms, parse_requirements
from .restore.checkpoint import Checkpoint
from .restore.folder import restore_into
from .restore.install import delete_stray
from .restore.receiver import Receiver
from .results import CheckpointInfo, JobInfo, Restored, Run, RunInfo, Stored
from .store.files import store_sources
from .store.sender import Sender
from .store.sources import AnyPath, scan
from .store.upload import Upload

Time = str | float


def _log_warning(text: str) -> None:
    import logging  # slow to import, and `ckpt` never needs it

    logging.getLogger("ckptserver").warning("%s", printable(text))


def _new_id() -> str:
    return os.urandom(16).hex()


def _about(kind: str, job: str, **fields: object) -> Fields:
    if not isinstance(job, str):
        raise Invalid(f"a job's name must be text, not {job!r}")
    parse_job(job, "caller")
    return {"type": kind, "job": job, **fields}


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
        self._servers = Servers(load_config(server, token, token_file, ca_file, timeout))
        self._warn = on_warning or _log_warning

    def close(self) -> None:
        """Close the idle connections."""
        self._servers.close()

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
        """
        policy = self._policy(deadline, progress)
        sender = self._sender(job, label, meta, run, require, compress, delta, part)
        several = [paths] if isinstance(paths, str | bytes | os.PathLike) else paths
        sources = scan(several, self._warn)
        policy.progressed()
        return store_sources(self._servers, sender, sources, policy)

    def upload(
        self,
        job: str,
        *,
        label: str | None = None,
        meta: Mapping[str, str] | None = None,
        run: int | None = None,
        part: PartName | None = None,
        deadline: Time | None = None,
        require: Iterable[str] = (),
        compress: bool = False,
        delta: bool = True,
        size: int | None = None,
        progress: OnProgress | None = None,
    ) -> Upload:
        """A checkpoint to write files into, for a `with` block.

        `size` is the exact sum of their sizes, if known: the server then reserves the room first.
        """
        policy = self._policy(deadline, progress)
        sender = self._sender(job, label, meta, run, require, compress, delta, part)
        policy.total = sender.request["size"] = check_number("size", size)
        return Upload(self._servers, sender, policy)

    def restore(
        self,
        job: str,
        to: StrPath = ".",
        *,
        number: int | None = None,
        label: str | None = None,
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
        A damaged checkpoint gives way to the next older one, unless `number` or `part` is given.
        """
        if not os.fspath(to):
            raise Invalid("the folder to restore into is empty text; write . for the current one")
        policy = self._policy(deadline, progress)
        opener = self._opener(job, number, label, require, force, compress, policy, part)
        return restore_into(os.fspath(to), opener, delete_stray if exact else None, number is None)

    def checkpoint(
        self,
        job: str,
        *,
        number: int | None = None,
        label: str | None = None,
        part: PartName | None = None,
        require: Iterable[str] = (),
        force: bool = False,
        compress: bool = False,
        progress: OnProgress | None = None,
    ) -> Checkpoint:
        """The newest good checkpoint, to read files from in a `with` block."""
        policy = self._policy(None, progress)
        return Checkpoint(self._opener(job, number, label, require, force, compress, policy, part))

    def list(self, job: str) -> builtins.list[CheckpointInfo]:
        """The job's checkpoints, oldest first. Raises NotFound if there is no such job."""
        return [*map(CheckpointInfo._from, ask_items(self._servers, _about("list", job)))]

    def history(self, job: str) -> builtins.list[RunInfo]:
        """The job's latest runs and what happened in each, oldest first."""
        return [*map(RunInfo._from, ask_items(self._servers, _about("history", job)))]

    def jobs(self) -> builtins.list[JobInfo]:
        """Every job that the caller may see."""
        return [*map(JobInfo._from, ask_items(self._servers, {"type": "jobs"}))]

    def verify(self, job: str, *, number: int | None = None) -> builtins.list[CheckpointInfo]:
        """Have the server read the checkpoints back. It marks the damaged and clears the sound."""
        request = _about("verify", job, number=check_number("number", number))
        return [*map(CheckpointInfo._from, ask_items(self._servers, request))]

    def reject(self, job: str, *, number: int, undo: bool = False) -> CheckpointInfo:
        """Set a checkpoint aside, so that restores skip it."""
        request = _about("reject", job, number=check_number("number", number), undo=undo)
        return CheckpointInfo._from(ask(self._servers, request))

    def remove(self, job: str, *, number: int | None = None) -> str:
        """Remove one checkpoint, or the whole job. Returns the job's full name."""
        request = _about("remove", job, number=check_number("number", number), key=_new_id())
        return required(ask(self._servers, request), "job", str)

    def remove_idle(self, idle: Time, *, dry_run: bool = False) -> builtins.list[JobInfo]:
        """Remove every job that the caller may see and that was not used for this long."""
        request = {"type": "remove_idle", "idle": parse_time(idle), "dry_run": dry_run}
        return [*map(JobInfo._from, ask_items(self._servers, request))]

    def start(self, job: str, *, key: str | None = None, reopen: bool = False) -> Run:
        """Begin a run, which fences the earlier ones. Calls with the same `key` share one run."""
        request = _about("start", job, key=_new_id() if key is None else key, reopen=reopen)
        run = Run._from(answer := ask(self._servers, request))
        if stored := answer.get("stored"):
            self._warn(
                f"run {run.number} of {run.job} has this key and has already stored checkpoint "
                f"{stored}; if this is a new launch, give it a new key, or it will not resume there"
            )
        if run.resume_from is None:
            self._servers.check_agreement()
        return run

    def finish(self, job: str, *, run: int | None = None) -> JobInfo:
        """Record that the job has finished. Only its newest checkpoint is kept."""
        return JobInfo._from(ask(self._servers, _about("finish", job, run=run_number(job, run))))

    def status(self, *, owners: bool = False) -> dict[str, Any]:
        """The server's version, space and load; with `owners`, what each visible owner uses."""
        status = ask(self._servers, {"type": "status"})
        return (
            status | {"owners": ask_items(self._servers, {"type": "owners"})} if owners else status
        )

    def _policy(self, deadline: Time | None, progress: OnProgress | None) -> RetryPolicy:
        seconds = None if deadline is None else parse_time(deadline)
        return RetryPolicy(self._servers.config.timeout, seconds, progress)

    def _sender(
        self,
        job: str,
        label: str | None,
        meta: Mapping[str, str] | None,
        run: int | None,
        require: Iterable[str],
        compress: bool,
        delta: bool,
        part: PartName | None = None,
    ) -> Sender:
        request = _about("store", job, upload=_new_id(), label=check_label(label), delta=delta)
        request["run"] = run_number(job, run)
        request["meta"] = check_pairs("metadata", meta or {}, limits.MAX_META_BYTES)
        request["require"] = parse_requirements(require)
        if part is not None:
            check_storable(which := parse_part(part), label)
            request |= which.to_fields()
        return Sender(request, compress)

    def _opener(
        self,
        job: str,
        number: int | None,
        label: str | None,
        require: Iterable[str],
        force: bool,
        compress: bool,
        policy: RetryPolicy,
        part: PartName | None = None,
    ) -> Callable[[], Receiver]:
        request = _about("restore", job, number=check_number("number", number))
        request |= {"label": check_label(label), "run": run_number(job, None)}
        if part is not None:
            request |= parse_part(part).to_fields()
        stated = parse_requirements(require)

        def open_receiver() -> Receiver:
            receiver = Receiver(self._servers, request, policy, compress)
            try:
                receiver.open()
                differences = compare_platforms(receiver.info, stated, force)
                for warning in filter(None, [*receiver.warnings, differences]):
                    self._warn(warning)
            except BaseException as error:
                receiver.call.end(error)
                raise
            return receiver

        return open_receiver
