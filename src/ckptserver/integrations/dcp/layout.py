"""What is stored: the files of PyTorch's own writer, and an index of where the raw bytes lie.

Rank I stores its file as part I. The last part has `.metadata` and the index.
"""

import ctypes
import io
import json
import os
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import torch

from ...model.errors import Incompatible, Invalid

METADATA, INDEX = ".metadata", ".ckptserver-index.json"
_FORMAT = 1


def data_file(part: int) -> str:
    return f"__{part}_0.distcp"


def job_name(given: str | None) -> str:
    if given is None and not (given := os.environ.get("CKPT_JOB")):
        raise Invalid("name the job, since CKPT_JOB is not set as it is under `ckpt run`")
    return given


class Raw(NamedTuple):
    """A tensor's bytes in row-major order, inside what `torch.save` would have written."""

    start: int
    dtype: str
    shape: tuple[int, ...]


class Location(NamedTuple):
    """Of one item. Its offsets count from the start of its part's file."""

    part: int
    offset: int
    length: int
    raw: Raw | None
    digest: str = ""
    """Of the whole file, so that a reader can tell a part of another save."""


def dump_index(locations: Iterable[Location]) -> bytes:
    return json.dumps({"format": _FORMAT, "items": [*locations]}).encode()


def load_index(content: bytes) -> dict[tuple[str, int], Location]:
    """By file and offset, which is how `.metadata` names a place."""
    index = json.loads(content)
    if index["format"] != _FORMAT:
        raise Incompatible("a newer ckptserver has written this checkpoint; upgrade this one")
    return {
        (data_file(part), offset): Location(part, offset, length, raw and Raw(*raw), digest)
        for part, offset, length, raw, digest in index["items"]
    }


def is_plain(tensor: object) -> bool:
    """Whether its dtype, its shape and its bytes say all that there is to it."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
        and tensor.numel() > 0
        and tensor.untyped_storage().nbytes() > 0  # FSDP frees it under the tensor
    )


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous tensor in main memory, which the caller must keep alive.

    Going through NumPy would leave the storage unable to resize, as FSDP needs it to.
    """
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


class _Frame(io.BytesIO):
    gap = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self.gap = self.tell()
        return self.gap


@lru_cache(4096)
def frame(dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    """What `torch.save` writes before and after the bytes of such a tensor.

    That saves a copy, and a CRC that `torch.load` never checks.
    """
    file = _Frame()
    with torch.serialization.skip_data():
        torch.save(torch.empty(shape, dtype=dtype, device="cpu"), file)
    return file.getvalue()[: file.gap], file.getvalue()[file.gap :]
