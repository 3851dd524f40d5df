"""The storage reader: all ranks load one checkpoint, and each fetches only what it needs."""

import dataclasses
import os
import pickle
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import LoadPlan, LoadPlanner, Metadata, ReadItem, StorageReader

from ...client.config import StrPath, load_config
from ...client.operations import Operations, Time, restore_request
from ...client.restore.ranges import RangeReader
from ...client.store.saves import JobSaves
from ...model.blocks import digest_of
from ...model.errors import CheckpointError, Damaged, Invalid, NotFound
from ...protocol.requests import Reject, Restore
from .layout import INDEX, METADATA, Location, data_file, job_name, load_index
from .slices import ranges_of


class _Choice(NamedTuple):
    job: str
    number: int


class Reader(StorageReader):
    """For `dcp.load`. The keywords are those of `Client` and its `checkpoint`.

    It chooses its checkpoint at once, and raises NotFound only if the server says that there is
    none. The job defaults to CKPT_JOB. A `checkpoint_id` chooses again, by that label.
    """

    job: str
    number: int
    label: str | None
    meta: dict[str, str]
    finished: bool

    def __init__(
        self,
        job: str | None = None,
        *,
        number: int | None = None,
        label: str | None = None,
        pin: str | None = None,
        compress: bool = False,
        server: str | None = None,
        token: str | None = None,
        token_file: StrPath | None = None,
        ca_file: StrPath | None = None,
        timeout: Time | None = None,
    ) -> None:
        self._config = load_config(server, token, token_file, ca_file, timeout)
        self._compress = compress
        request = restore_request(job_name(job), number, label, 0, pin=pin)
        JobSaves(self._config, request.job).wait()
        try:
            self._choose(request)
        except Damaged as damage:
            if (number, label, pin) != (None, None, None):
                raise
            self._choose(request.replace(number=self._newest_good(request.job, damage)))

    def _newest_good(self, job: str, damage: Damaged) -> int:
        """The server lets no part fall back, lest the ranks disagree. Ours follow one of them."""
        with closing(Operations(self._config)) as ops:
            good = [each.number for each in ops.list(job) if each.state == "good"]
            if not good:
                raise damage
            ops.warn(f"a newer checkpoint of {job} is damaged, so checkpoint {good[-1]} is loaded")
        return good[-1]

    @contextmanager
    def _opened(self, request: Restore, warns: bool = False) -> Iterator[RangeReader]:
        with closing(Operations(self._config)) as ops:
            opener = ops.opener(request, ops.policy(), () if warns else None, False, self._compress)
            with RangeReader(opener) as saved:
                yield saved

    def _choose(self, request: Restore) -> None:
        with ExitStack() as stack:
            foreign = Invalid(f"that checkpoint of {request.job} was not made by a Writer")
            try:
                saved = stack.enter_context(self._opened(request, warns=True))
            except Invalid as no_parts:
                raise foreign from no_parts
            if data_file(0) not in saved.names:
                raise foreign
            last = (saved.parts or 0) - 1
            self._index = load_index(saved.open(INDEX, part=last).read())
            pickled = saved.open(METADATA, part=last).read()
        self._metadata: Metadata = pickle.loads(pickled)
        self.job, self.number, self.label = saved.job, saved.number, saved.label
        self.meta, self.finished = saved.meta, saved.finished

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: StrPath) -> bool:
        return True

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        if checkpoint_id is not None and os.fspath(checkpoint_id) != self.label:
            self._choose(restore_request(self.job, None, os.fspath(checkpoint_id), 0))

    def read_metadata(self) -> Metadata:
        return self._metadata

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool) -> None: ...

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        choice = _Choice(self.job, self.number)
        return [dataclasses.replace(plan, storage_data=choice) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Any:
        try:
            self._follow(plan.storage_data)
            self._read(plan.items, planner)
        except NotFound as error:  # a job would take that as leave to start from zero
            raise CheckpointError(
                f"the checkpoint went while it was being loaded: {error}"
            ) from None
        (done := torch.futures.Future()).set_result(None)
        return done

    def _follow(self, choice: object) -> None:
        """A save may have committed, or a pin moved, between the ranks' choices."""
        if not isinstance(choice, _Choice):
            raise Invalid("the planner has dropped the plan's storage_data")
        if choice == (self.job, self.number):
            return
        own, planned_for = _Choice(self.job, self.number), self._metadata.state_dict_metadata
        if choice.job == own.job:
            self._choose(restore_request(self.job, choice.number, None, 0))
        if choice.job != own.job or self._metadata.state_dict_metadata != planned_for:
            raise CheckpointError(
                f"this rank has chosen checkpoint {own.number} of {own.job}, and the coordinator "
                f"{choice.number} of {choice.job}; give every rank's Reader the same arguments"
            )

    def _read(self, items: list[ReadItem], planner: LoadPlanner) -> None:
        by_part: dict[int, list[tuple[ReadItem, Location]]] = defaultdict(list)
        for item in items:
            place = self._metadata.storage_data[item.storage_index]
            location = self._index[place.relative_path, place.offset]
            by_part[location.part].append((item, location))
        if not by_part:
            return
        # That part's server is the one most likely to have it in its cache.
        most = max(by_part, key=lambda part: sum(each.length for _, each in by_part[part]))
        with self._opened(restore_request(self.job, self.number, None, most)) as saved:
            for part, reads in by_part.items():
                digests = saved.entry(name := data_file(part), part).digests
                if digest_of(digests).hex() != reads[0][1].digest:
                    raise self._set_aside(part)
                saved.read(
                    name, part, [each for read in reads for each in ranges_of(*read, planner)]
                )

    def _set_aside(self, part: int) -> Damaged:
        """The server cannot see this damage, so it would offer the checkpoint again."""
        with suppress(CheckpointError), closing(Operations(self._config)) as ops:
            ops.ask(Reject(job=self.job, number=self.number))
        return Damaged(
            f"part {part} of checkpoint {self.number} of {self.job} is from another save, so that "
            "is set aside; start each launch by `ckpt run`, and give each save its own label"
        )
