"""The decisions of a restore: which checkpoint it gets, and what damage does to that."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial

from attrs import define

from ..model import job as rules
from ..model.errors import Damaged, NotFound, failure
from ..model.job import JobState
from ..model.parts import check_part
from ..protocol.requests import Restore
from ..storage.interface import Reader, Storage
from ..system.disk.buffers import BufferPool
from .active import ActiveTransfers
from .states import JobStates
from .threads import Lanes
from .transfer.outgoing import Outgoing, RestoreGrant
from .transfer.record import Transfer


@define
class Restores:
    _storage: Storage
    _states: JobStates
    _active: ActiveTransfers
    _lanes: Lanes
    _pool: BufferPool

    @asynccontextmanager
    async def restore(
        self, transfer: Transfer, request: Restore, group: str | None = None
    ) -> AsyncIterator[Outgoing]:
        """Holds the checkpoint against pruning.

        With a `group`, it reads the upload that is pending there.
        """
        transfer.describe(request)
        transfer.caller.identity.check(transfer.job)
        async with self._active.tracking(transfer) as held:
            grant, reader = await self._lanes.reading.run(self._open, transfer, request, group)
            wait = partial(self._active.wait_for_turn, transfer)
            mark = partial(self._states.found_damage, transfer.job)
            lane = self._lanes.restoring
            outgoing = Outgoing(grant, transfer, reader, self._pool, lane, wait, mark)
            held.callback(outgoing.close)
            transfer.number, transfer.label = grant.number, reader.summary.label
            transfer.expected, transfer.files = reader.summary.bytes, reader.summary.files
            transfer.parts = reader.summary.parts
            yield outgoing

    def _open(
        self, transfer: Transfer, request: Restore, group: str | None
    ) -> tuple[RestoreGrant, Reader]:
        job, part, tried = transfer.job, check_part(request.part, request.parts), set()
        while True:
            state = self._states.load(job)
            if transfer.run is None and state.exists:
                transfer.run = state.record.run
            if group is not None:
                return RestoreGrant(None, state, []), self._storage.pending.open(state, group)
            if request.pin is not None and request.number is None:
                number = rules.choose_pinned(state, request.pin)
            else:
                number = rules.choose(state, request.number, request.label)
                if part is not None and request.number is None:
                    rules.check_no_fall_back(state, number, request.label)
            rules.check_part(state, number, part)
            if number in tried:
                raise failure("busy", f"checkpoint {number} is changing; try again")
            tried.add(number)
            try:
                with ExitStack() as on_failure:
                    reader = self._storage.open_checkpoint(job, number, request.part)
                    on_failure.callback(reader.close)
                    for _ in reader.manifest():
                        pass
                    on_failure.pop_all()
                return RestoreGrant(number, state, _warnings(state, number, request)), reader
            except NotFound:
                pass  # pruned just now, so there is a newer one
            except Damaged as damage:
                self._states.found_damage(job, number, damage)


def _warnings(state: JobState, number: int, request: Restore) -> list[str]:
    if request.number is not None or request.pin is not None:
        rejected = state.condition(number) == "rejected"
        return [rules.describe_unusable(state, number)] if rejected else []
    skipped = [n for n in state.checkpoints if n > number and state.condition(n) != "good"]
    warnings = [
        f"{rules.describe_unusable(state, n)}; using checkpoint {number}" for n in skipped[-5:]
    ]
    summaries = state.summaries
    if not summaries[number].bytes and request.label is None:
        warnings += [
            f"checkpoint {number} holds no data, but checkpoint {older} does; to go back to that, "
            "set the newer ones aside with `ckpt reject`"
            for older in state.good
            if summaries[older].bytes
        ][-1:]
    return warnings
