"""One call of the transfer plug-in. Its exit status decides what HTCondor does with the job."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

from ...client.config import load_config
from ...client.operations import Operations, store_request
from ...model.errors import CheckpointError, Damaged, Denied, Invalid, NotFound, Unavailable, reason
from ...model.paths import check_path
from . import checkpoints
from .answers import FileAnswer, FileRequest
from .files import describe, fetch
from .sandbox import Sandbox
from .urls import RemotePath, Url, parse_url

# Waiting mends none of these, and a job that ran on would never have a checkpoint.
_HOLDING_CODES = frozenset({"denied", "invalid", "finished", "limit", "unsupported"})
# The admin can mend these, so to a download they are an outage, after which the job is released.
_SERVER_FAULTS = frozenset({"disk-error", "internal", "protocol"})


class _File(NamedTuple):
    request: FileRequest
    path: bytes
    local: bytes


class PluginCall:
    def __init__(self, upload: bool, warn: Callable[[str], object]) -> None:
        self._sandbox = Sandbox()
        self._upload = upload
        self._warn = warn
        self._outages: dict[str, Unavailable] = {}
        self._input_numbers: dict[tuple[str, str], int] = {}

    def run(self, requests: list[FileRequest]) -> list[FileAnswer]:
        """One answer for each request, in their order."""
        answers: dict[FileRequest, FileAnswer] = {}
        # Files travel together if they have the same root of a checkpoint.
        batches: dict[RemotePath, list[_File]] = defaultdict(list)
        for request in dict.fromkeys(requests):
            try:
                remote = self._remote_path(request)
            except CheckpointError as error:
                answers[request] = FileAnswer(request, 0, error, error.exit_status)
            else:
                file = _File(request, remote.path, self._local_name(request, remote))
                batches[remote._replace(path=b"")].append(file)
        # Without the file that cannot be placed, a checkpoint would not be whole.
        if answers and self._upload:
            first = next(iter(answers.values()))
            return [first._replace(request=request) for request in requests]
        for batch, files in batches.items():
            answers |= {answer.request: answer for answer in self._move(batch, files)}
        return [answers[request] for request in requests]

    def _remote_path(self, request: FileRequest) -> RemotePath:
        url = parse_url(request.url)
        if not request.local or b"\0" in request.local:
            raise Invalid(f"HTCondor gave no usable LocalFileName for {url}")
        remote = url.in_checkpoint(self._sandbox.job_id)
        if remote is None:
            remote = _output_path(url, request.local) if self._upload else url.splits()[0]
        check_path(remote.path)
        return remote

    def _is_own(self, remote: RemotePath) -> bool:
        return remote.label is not None and self._sandbox.owns(remote.job)

    def _local_name(self, request: FileRequest, remote: RemotePath) -> bytes:
        # On the way back HTCondor cuts the local name off at a ?, and garbles a backslash.
        garbled = b"?" in request.url or b"\\" in request.url
        return (
            remote.path if garbled and not self._upload and self._is_own(remote) else request.local
        )

    def _move(self, batch: RemotePath, files: list[_File]) -> Iterator[FileAnswer]:
        try:
            if batch.server in self._outages:  # the timeout is spent once
                raise self._outages[batch.server]
            config = load_config(batch.server, token_file=self._sandbox.token_file)
            with closing(Operations(config, self._warn)) as ops:
                sizes = (self._store if self._upload else self._fetch)(ops, batch, files)
        except Exception as error:  # whatever happens, HTCondor must get the right kind of answer
            if isinstance(error, Unavailable):
                self._outages[batch.server] = error
            cause, status = self._verdict(batch, error)
            return (FileAnswer(file.request, 0, cause, status) for file in files)
        return (FileAnswer(file.request, sizes[file.path]) for file in files)

    def _store(self, ops: Operations, batch: RemotePath, files: list[_File]) -> dict[bytes, int]:
        sources = describe({file.path: file.local for file in files})
        if batch.label is None:
            # Retained, since many jobs may share one output_destination.
            ops.store(store_request(batch.job, retain=True), sources, ops.policy())
        else:
            checkpoints.save(ops, batch.job, batch.label, sources, self._sandbox.attempt)
        return {source.entry.path: source.entry.size for source in sources}

    def _fetch(self, ops: Operations, batch: RemotePath, files: list[_File]) -> dict[bytes, int]:
        names = [(file.path, file.local) for file in files]
        if batch.label is None:
            _fetch_inputs(ops, files, self._input_numbers)
        else:
            checkpoints.load(ops, batch.job, batch.label, names)
            if self._is_own(batch) and not self._sandbox.discards_lost_checkpoints:
                checkpoints.check_hashes(names, self._sandbox.expected_hashes(batch.label))
        return {path: os.path.getsize(local) for path, local in names}

    def _verdict(self, batch: RemotePath, error: Exception) -> tuple[CheckpointError, int]:
        """With status 0 a job runs on after an upload, and gives up the checkpoint it asked for."""
        if isinstance(error, checkpoints.Lost):
            cause, go_on = error.cause, self._sandbox.discards_lost_checkpoints
        elif not self._upload and _is_server_fault(batch, error):
            return _as_checkpoint_error(error), Unavailable.exit_status
        else:
            cause = _as_checkpoint_error(error)
            go_on = self._upload and cause.code not in _HOLDING_CODES
        return cause, 0 if go_on and self._is_own(batch) else cause.exit_status


def _is_server_fault(batch: RemotePath, error: Exception) -> bool:
    if isinstance(error, Damaged):
        return batch.label is not None  # or it would have been Lost
    return isinstance(error, CheckpointError) and error.code in _SERVER_FAULTS


def _as_checkpoint_error(error: Exception) -> CheckpointError:
    if isinstance(error, CheckpointError):
        return error
    if isinstance(error, OSError):
        return CheckpointError(f"{os.fsdecode(error.filename or '.')}: {reason(error)}", "local-io")
    return CheckpointError(f"the plug-in failed: {error!r}", "internal")


def _output_path(url: Url, local: bytes) -> RemotePath:
    """The job is the output_destination: what stands before the file's name in the sandbox."""
    splits, name = url.splits(), os.path.relpath(local)
    return next((remote for remote in splits if remote.path == name), splits[0])


def _fetch_inputs(ops: Operations, files: list[_File], numbers: dict[tuple[str, str], int]) -> None:
    """Files of one folder, from the newest checkpoint of the longest job that fits their URLs.

    `numbers` keeps the other folders of that server and job to the same checkpoint.
    """
    url = parse_url(files[0].request.url)
    errors: list[CheckpointError] = []
    for remote in url.splits():
        try:
            ops.list(remote.job)
        except (NotFound, Denied) as error:  # a token for one job is denied the other readings
            errors.append(error)
        else:
            folder = remote.path.removesuffix(files[0].path)
            names, key = [(folder + f.path, f.local) for f in files], (remote.server, remote.job)
            numbers[key] = fetch(ops, remote.job, numbers.get(key), names)
            return
    if all(isinstance(error, Denied) for error in errors):
        raise errors[-1]
    raise NotFound(f"the server has no job that could hold {url}")
