"""The storage writer: each rank stores one part, and the metadata is one more, which commits."""

import dataclasses
import os
import pickle
from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult

from ...client.config import StrPath, load_config
from ...client.operations import Operations, Time, log_warning, store_request
from ...client.results import Stored
from ...client.store.saves import JobSaves
from ...model.blocks import digest_of
from ...model.errors import CheckpointError, Invalid
from ...model.names import check_label
from ...model.parts import JOINING_ADVICE
from ...model.tree import Entry
from ...protocol import requests
from .background import AsyncSaves
from .datafile import DataFile
from .layout import INDEX, METADATA, data_file, dump_index, job_name

_async_saves = AsyncSaves()
os.register_at_fork(after_in_child=_async_saves.__init__)  # type: ignore[misc]


class _Share(NamedTuple):
    """A planner may cache it, so it has nothing that changes from save to save."""

    part: int
    parts: int


class Writer(StorageWriter, AsyncStager):
    """For `dcp.save` and `dcp.async_save`. The keywords are those of `Client` and its `upload`.

    The job and the run default to CKPT_JOB and CKPT_RUN. A `checkpoint_id` replaces the label.
    """

    def __init__(
        self,
        job: str | None = None,
        *,
        label: str | None = None,
        meta: Mapping[str, str] | None = None,
        run: int | None = None,
        pin: str | None = None,
        keep: int | None = None,
        compress: bool = False,
        server: str | None = None,
        token: str | None = None,
        token_file: StrPath | None = None,
        ca_file: StrPath | None = None,
        timeout: Time | None = None,
    ) -> None:
        self._config = load_config(server, token, token_file, ca_file, timeout)
        self._compress = compress
        self._job, self._label = job_name(job), "dcp" if label is None else label
        self._fields: dict[str, Any] = {"meta": dict(meta or {}), "pin": pin, "keep": keep}
        # Bad values are refused here, and not in the background, and the run is fixed.
        self._run = store_request(self._job, run, label=self._label, **self._fields).run

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: StrPath) -> bool:
        return True

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        if checkpoint_id is not None:
            check_label(label := os.fspath(checkpoint_id))
            self._label = label

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        JobSaves(self._config, self._job).wait()
        return _async_saves.stage(self, state_dict)

    @property
    def should_synchronize_after_execute(self) -> bool:
        """The copy is complete by now, but this is the one hook after the save has begun."""
        _async_saves.follow(self._config, self._job, self._label, log_warning)
        return False

    def close(self) -> None:
        """Wait for the process's background save, and free the memory that holds its copy."""
        _async_saves.wait()
        _async_saves.stager.release()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise Invalid("Writer commits when all ranks have stored; leave use_collectives on")
        if is_plain := not _async_saves.claim(self):
            _async_saves.wait()
            JobSaves(self._config, self._job).wait()
        self._is_plain = is_plain

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        self._parts = len(plans) + 1
        shares = [_Share(part, self._parts) for part in range(len(plans))]
        return [dataclasses.replace(a, storage_data=b) for a, b in zip(plans, shares, strict=True)]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Any:
        if not isinstance(share := plan.storage_data, _Share):
            raise Invalid("the planner has dropped the plan's storage_data, or cached another's")
        file, items = DataFile(data_file(share.part)), sorted(plan.items, key=_steady_order)
        locations = [file.add(share.part, planner.resolve_data(item)) for item in items]
        digest = self._store(share, [file])
        results = [
            WriteResult(item.index, location.length, location._replace(digest=digest))
            for item, location in zip(items, locations, strict=True)
        ]
        saves = JobSaves(self._config, self._job)
        if self._is_plain and (earlier := saves.unheard("a later one is stored")):
            results.append(WriteResult(None, 0, earlier))  # for `finish` to raise on every rank
        (done := torch.futures.Future()).set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        found = {each.index: each.storage_data for of_rank in results for each in of_rank}
        earlier = found.pop(None, None)
        metadata.version = CURRENT_DCP_VERSION
        metadata.storage_data = {
            index: _StorageInfo(data_file(each.part), each.offset, each.length)
            for index, each in found.items()
        }
        files = [
            DataFile(METADATA, pickle.dumps(metadata)),
            DataFile(INDEX, dump_index(found.values())),
        ]
        self._store(_Share(self._parts - 1, self._parts), files)
        if earlier is not None:
            raise earlier

    def _store(self, share: _Share, files: list[DataFile]) -> str:
        """Gives the digest of the last file."""
        request = store_request(self._job, self._run, (*share,), label=self._label, **self._fields)
        sent: list[Entry] = []
        with closing(Operations(self._config)) as ops:
            stored = ops.store(request, files, ops.policy(), self._compress, sent.append)
            _check_joined(ops, stored, share)
        return digest_of(sent[-1].digests).hex()


def _check_joined(ops: Operations, stored: Stored, share: _Share) -> None:
    is_last = share.part == share.parts - 1
    if is_last and stored.number is None:
        raise CheckpointError(
            f"the parts of {stored.label} of {stored.job} have not joined, so there is no new "
            f"checkpoint; {JOINING_ADVICE}"
        )
    if not is_last and stored.number is not None:
        ops.ask(requests.Reject(job=stored.job, number=stored.number))
        raise CheckpointError(
            f"checkpoint {stored.number} of {stored.job} has the metadata of another save, so it "
            "is set aside; save again, and give each launch a run of its own, as `ckpt run` does"
        )


def _steady_order(item: WriteItem) -> tuple[bool, str, tuple[int, ...]]:
    """Other objects change in size, and would move the tensors that a delta should find again."""
    return item.tensor_data is None, item.index.fqn, tuple(item.index.offset or ())
