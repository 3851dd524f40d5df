"""Seeing the transfers that are under way, and cancelling one."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import structlog
import trio
from attrs import define, field

from ...model.errors import TOO_LATE, CheckpointError, NotFound, failure
from ...model.fields import Fields
from ...model.names import Job
from ...protocol.requests import Cancel, Transfers
from ..access import Caller
from ..recent import Recent
from .record import OK, Transfer

log = structlog.get_logger()

# A rate is that of the last one or two such spans.
_SAMPLE_SECONDS = 2.0
# One that takes longer to end waits for the disk, and will not commit either.
_END_SECONDS = 1.5

Standing = Callable[[Transfer], tuple[str, int | None]]
"""Gives a transfer's state, and its place if it is queued."""


class _Sample(NamedTuple):
    age: float = 0.0
    done: int = 0


@define
class _Watch:
    scope: trio.CancelScope = field(factory=trio.CancelScope)
    ended: trio.Event = field(factory=trio.Event)
    samples: tuple[_Sample, _Sample] = (_Sample(), _Sample())


class _Cancelled(NamedTuple):
    job: Job
    by: Caller
    views: list[Fields]


@define
class Oversight:
    """Only for the event loop."""

    _standing: Standing
    _watches: dict[Transfer, _Watch] = field(factory=dict)
    _cancelled: Recent[str, _Cancelled] = field(factory=lambda: Recent(4096))
    _sampled_at: float = 0.0

    def watch(self, transfer: Transfer) -> trio.CancelScope:
        """Gives the scope that a cancel ends. Calls may nest, and the outermost counts."""
        if transfer in self._watches:
            return trio.CancelScope()
        self._watches[transfer] = watch = _Watch()
        return watch.scope

    def forget(self, transfer: Transfer, scope: trio.CancelScope) -> None:
        if self._watches[transfer].scope is scope:
            self._watches.pop(transfer).ended.set()

    def sample(self) -> None:
        """Call often while any transfer moves."""
        if (now := time.monotonic()) - self._sampled_at >= _SAMPLE_SECONDS:
            self._sampled_at = now
            for transfer, watch in self._watches.items():
                watch.samples = watch.samples[1], _Sample(transfer.age, transfer.activity)

    def _visible(self, caller: Caller) -> Iterator[Transfer]:
        for each in self._watches:
            # Anyone can ask for anyone's job, and is tracked until the refusal is on record.
            is_real = each.on_record and each.caller.identity.may_touch(each.job)
            if is_real and each.outcome is None and caller.identity.may_touch(each.job):
                yield each

    def views(self, caller: Caller, request: Transfers) -> list[Fields]:
        """Oldest first."""
        job = None if request.job is None else caller.job(request.job)
        return [self._view(each) for each in self._visible(caller) if job in (None, each.job)]

    def _view(self, transfer: Transfer) -> Fields:
        state, position = ("cancelled", None) if transfer.cancelled_by else self._standing(transfer)
        earlier, age, caller = self._watches[transfer].samples[0], transfer.age, transfer.caller
        rate = (transfer.activity - earlier.done) / (age - earlier.age) if state == "moving" else 0
        return {
            "id": transfer.id,
            "job": str(transfer.job),
            "direction": transfer.direction,
            "user": caller.identity.owner,
            "token_id": caller.identity.token_id,
            "read_only": caller.identity.read_only,
            "host": caller.host,
            "peer": caller.address,
            "state": state,
            "position": position,
            "done": transfer.activity,
            "total": transfer.expected,
            "bytes_transferred": transfer.moved,
            "rate": max(round(rate), 0),
            "started": transfer.started,
            "seconds": round(age, 3),
            "run": transfer.run,
            "number": transfer.number,
            "label": transfer.label,
            "part": transfer.part,
        }

    async def cancel(self, caller: Caller, request: Cancel) -> list[Fields]:
        """Gives views of what it has ended. Later tries with this id are refused."""
        job = None if request.job is None else caller.job(request.job)
        found = [each for each in self._visible(caller) if each.id == request.id]
        if not found:
            earlier = self._cancelled.get(request.id)
            if earlier and earlier.views and caller.identity.may_touch(earlier.job):
                return earlier.views  # the first answer may have been lost
            if job is None:
                raise NotFound(
                    f"you have no transfer {request.id}, so nothing was cancelled; it may have "
                    "ended, which `ckpt history` would show"
                )
            self._cancelled.put(request.id, _Cancelled(job, caller, []))
            return []
        for each in found:
            if each.committing:
                raise _too_late(each)
        return await self._end(caller, found)

    async def _end(self, caller: Caller, found: list[Transfer]) -> list[Fields]:
        """There are several if a retry has come before its earlier connection has gone."""
        for each in found:
            if not each.cancel(caller):
                raise _too_late(each)
            self._watches[each].scope.cancel()
        first, views = found[0], [*map(self._view, found)]
        self._cancelled.put(first.id, _Cancelled(first.job, caller, views))
        with trio.move_on_after(_END_SECONDS):
            for watch in [self._watches[each] for each in found]:
                await watch.ended.wait()
        for each in found:
            # It was confirmed just then, or it has only repeated a store that had committed.
            if each.outcome == OK or not each.on_record:
                self._cancelled.pop(each.id, None)
                raise _too_late(each)
        who = {"user": caller.identity.owner, "peer": caller.address}
        log.info("cancel", job=str(first.job), id=first.id, **who)
        return views

    def refuse_retry(self, transfer: Transfer) -> None:
        """Raises if an earlier try was cancelled, here or at another server."""
        earlier = self._cancelled.get(transfer.id) if self._cancelled else None
        if earlier and earlier.job == transfer.job:
            transfer.cancel(earlier.by)
            raise transfer.cancellation(earlier.by)


def _too_late(transfer: Transfer) -> CheckpointError:
    return failure(
        TOO_LATE,
        f"it is too late to cancel the {transfer.direction} of {transfer.job}, which is "
        "completing; `ckpt history` shows how it ends",
    )
