"""The processes of one training, which must all save at the same step."""

import itertools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ...model.errors import Invalid

_ROLL_CALL = timedelta(minutes=5)
_roll_calls = itertools.count()


def own_rank() -> int:
    return int(dist.get_rank()) if dist.is_available() and dist.is_initialized() else 0


class Ranks:
    """Every rank must make the same calls in the same order."""

    def __init__(self, device: Any) -> None:
        several = dist.is_available() and dist.is_initialized()
        self.rank = own_rank()
        self.size: int = dist.get_world_size() if several else 1
        self._device = device
        if self.size > 1:
            self._call_roll()

    def _call_roll(self) -> None:
        """A rank whose callback does nothing would take our messages for gradients."""
        store, call = dist.group.WORLD.get_group_store(), next(_roll_calls)
        keys = [f"ckptserver/{call}/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], "here")
        try:
            store.wait(keys, _ROLL_CALL)
        except dist.DistError:
            absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
            raise Invalid(
                f"the Checkpointer of rank {absent[0]} has not begun; every rank needs one, and "
                "all the variables of `ckpt run` that begin with CKPT_, also on other hosts"
            ) from None

    def highest(self, number: int) -> int:
        if self.size == 1:
            return number
        tensor = torch.tensor(int(number), device=self._device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return int(tensor.item())

    def barrier(self) -> None:
        self.highest(0)

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values
