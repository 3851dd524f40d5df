"""The one copy for which the loop stands still, into memory that the process keeps."""

import copy
import io
import mmap
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from multiprocessing.reduction import DupFd
from typing import Any

import torch

from .layout import is_plain
from .lifeline import Lifeline

_ALIGNMENT = 64
_Place = tuple[int, torch.dtype, tuple[int, ...]]


class _Area:
    """A file in memory. Another process can map it, a fork leaves it warm, and /dev/shm, which is
    small in a container, does not limit it."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._unpin: Callable[[], object] | None = None
        self._pid = os.getpid()
        self.memory = mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def tensor(self, offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        """With a storage of its own, or `torch.save` would write the whole area with it."""
        count = torch.Size(shape).numel()
        return torch.frombuffer(self.memory, dtype=dtype, count=count, offset=offset).view(shape)

    def pin(self) -> None:
        """A GPU copies to pinned memory several times as fast."""
        if self._unpin is None:
            address = self.tensor(0, torch.uint8, (1,)).data_ptr()
            torch.cuda.check_error(
                torch.cuda.cudart().cudaHostRegister(address, len(self.memory), 1)
            )
            self._unpin = partial(torch.cuda.cudart().cudaHostUnregister, address)

    def __del__(self) -> None:
        """The memory itself goes with its last tensor."""
        if self._unpin is not None and self._pid == os.getpid():
            self._unpin()
        os.close(self.fd)


class _Staged(dict[str, Any]):
    """Goes to PyTorch's saving process as one descriptor, and not as a copy of each tensor."""

    area: _Area
    places: dict[int, tuple[torch.Tensor, _Place]]

    def __reduce__(self) -> tuple[Any, ...]:
        places = self.places

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> _Place | None:
                return places[id(value)][1] if id(value) in places else None

        Pickler(pickled := io.BytesIO()).dump(dict(self))
        return _attach, (DupFd(self.area.fd), pickled.getvalue(), Lifeline())


def _attach(descriptor: Any, pickled: bytes, lifeline: None) -> Any:
    area = _Area(descriptor.detach())

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: _Place) -> torch.Tensor:
            return area.tensor(*place)

    return Unpickler(io.BytesIO(pickled)).load()


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    """A wrapper, such as a DTensor, comes after the tensors inside it."""
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(each)
    elif isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__"):
        yield from _tensors_in([getattr(value, name) for name in value.__tensor_flatten__()[0]])
        yield value
    elif is_plain(value):
        yield value


def _rewrapped(wrapper: torch.Tensor, copies: dict[int, Any]) -> torch.Tensor:
    names, context = wrapper.__tensor_flatten__()
    inner = {name: copies.get(id(each := getattr(wrapper, name)), each) for name in names}
    return type(wrapper).__tensor_unflatten__(inner, context, wrapper.size(), wrapper.stride())


class Stager:
    """A copy has its memory to itself, until that is given back."""

    def __init__(self) -> None:
        self._spare: list[_Area] = []

    def _room_for(self, size: int) -> _Area:
        with suppress(IndexError):
            if len((area := self._spare.pop()).memory) >= size:
                return area
            del area  # before its successor is filled
        os.ftruncate(fd := os.memfd_create("ckptserver-staging"), max(size, 1))
        return _Area(fd)

    def give_back(self, area: _Area) -> None:
        self._spare.append(area)

    def release(self) -> None:
        self._spare = []

    def stage(self, state: Mapping[str, Any]) -> _Staged:
        found = {id(each): each for each in _tensors_in(state)}
        places, size = {}, 0
        for key, tensor in found.items():
            if is_plain(tensor):
                places[key] = size, tensor.dtype, tuple(tensor.shape)
                size += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        area = self._room_for(size)
        if gpus := {each.device for each in found.values() if each.is_cuda}:
            area.pin()
        copies: dict[int, Any] = {}
        with torch.no_grad():
            for key, tensor in found.items():
                if key in places:
                    copies[key] = area.tensor(*places[key]).copy_(tensor, tensor.is_cuda)
                else:
                    copies[key] = _rewrapped(tensor, copies)
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
        staged = _Staged(copy.deepcopy(dict(state), dict(copies)))
        staged.area = area
        staged.places = {id(copies[key]): (copies[key], place) for key, place in places.items()}
        return staged
