"""Which bytes of a stored tensor one read needs, and how they get to their place."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch.distributed.checkpoint import LoadPlanner, ReadItem
from torch.distributed.checkpoint.planner import LoadItemType

from ...client.restore.ranges import Range
from ...model.blocks import BLOCK_SIZE
from ...model.errors import Invalid
from .layout import Location, Raw, bytes_of, is_plain

# What cannot land in place, as for a GPU, goes through a buffer of at most this size.
_MOST_BYTES = 16 << 20
_Box = tuple[slice, ...]


def ranges_of(item: ReadItem, location: Location, planner: LoadPlanner) -> Iterator[Range]:
    if location.raw is None:
        end = location.offset + location.length
        yield Range(location.offset, end, _unpickled(item, location.length, planner))
    elif all(item.lengths):
        yield from _RawRead(item, location.raw, planner).ranges()


def _box(item: ReadItem) -> _Box:
    return tuple(slice(a, a + n) for a, n in zip(item.storage_offsets, item.lengths, strict=True))


def _target(item: ReadItem, planner: LoadPlanner) -> torch.Tensor:
    target = planner.resolve_tensor(item).detach()
    if target.shape != item.lengths:  # copy_ would broadcast
        raise Invalid(f"{item.dest_index.fqn} has the shape {target.shape}, not {item.lengths}")
    return target


@contextmanager
def _unpickled(item: ReadItem, length: int, planner: LoadPlanner) -> Iterator[memoryview]:
    yield memoryview(content := bytearray(length))
    if item.type == LoadItemType.BYTE_IO:
        planner.load_bytes(item, io.BytesIO(content))
    else:
        whole = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        needed = whole if whole.shape == item.lengths else whole[_box(item)]
        planner.commit_tensor(item, _target(item, planner).copy_(needed))


class _RawRead:
    def __init__(self, item: ReadItem, raw: Raw, planner: LoadPlanner) -> None:
        self._item, self._start, self._planner = item, raw.start, planner
        self._dtype: torch.dtype = getattr(torch, raw.dtype)
        self._strides = [math.prod(raw.shape[dim + 1 :]) for dim in range(len(raw.shape))]
        self._boxes = [*self._split(_box(item))]
        self._left = len(self._boxes)

    def ranges(self) -> Iterator[Range]:
        for box in self._boxes:
            first, end = self._span(box)
            yield Range(self._start + first, self._start + end, self._place(box, end - first))

    def _span(self, box: _Box) -> tuple[int, int]:
        """From its first byte to past its last."""
        first = sum(side.start * stride for side, stride in zip(box, self._strides, strict=True))
        last = sum(
            (side.stop - 1) * stride for side, stride in zip(box, self._strides, strict=True)
        )
        return first * self._dtype.itemsize, (last + 1) * self._dtype.itemsize

    def _split(self, box: _Box) -> Iterator[_Box]:
        """Halves it until each piece is small, and has no whole block in it that is not needed."""
        dim = next((dim for dim, side in enumerate(box) if side.stop - side.start > 1), None)
        if dim is not None:
            side, before, after = box[dim], box[:dim], box[dim + 1 :]
            middle = (side.start + side.stop) // 2
            low = (*before, slice(side.start, middle), *after)
            high = (*before, slice(middle, side.stop), *after)
            (first, low_end), (high_first, end) = self._span(low), self._span(high)
            if end - first > _MOST_BYTES or high_first - low_end >= BLOCK_SIZE:
                yield from self._split(low)
                yield from self._split(high)
                return
        yield box

    @cached_property
    def _whole(self) -> torch.Tensor:
        """As late as can be, since a planner may allocate it."""
        return _target(self._item, self._planner)

    @contextmanager
    def _place(self, box: _Box, size: int) -> Iterator[memoryview]:
        corner = self._item.storage_offsets
        own = tuple(slice(s.start - at, s.stop - at) for s, at in zip(box, corner, strict=True))
        target = self._whole if len(self._boxes) == 1 else self._whole[own]
        if _takes_bytes(target, self._dtype, size):
            yield bytes_of(target)
        else:
            buffer = torch.empty(size // self._dtype.itemsize, dtype=self._dtype, device="cpu")
            yield bytes_of(buffer)
            target.copy_(buffer.as_strided(target.shape, self._strides))
        self._left -= 1
        if not self._left:
            self._planner.commit_tensor(self._item, self._whole)
            del self._whole


def _takes_bytes(target: torch.Tensor, dtype: torch.dtype, size: int) -> bool:
    alike = is_plain(target) and (target.dtype, target.nbytes) == (dtype, size)
    as_stored = target.is_contiguous() and not (target.is_conj() or target.is_neg())
    return alike and as_stored and bool(target.is_cpu)
