"""One rank's file, which exists only as the items that it is made of."""

import io
import time
from collections.abc import Iterator

import torch

from ...client.store.sources import Blocks
from ...model.blocks import BLOCK_SIZE, digest_of
from ...model.tree import FILE, Entry
from .layout import Location, Raw, bytes_of, frame, is_plain


class DataFile:
    def __init__(self, name: str, content: bytes = b"") -> None:
        self._name = name
        self._pieces: list[bytes | torch.Tensor] = [content]
        self.allocated = len(content)

    @property
    def entry(self) -> Entry:
        return Entry(FILE, self._name.encode(), 0o644, time.time_ns(), self.allocated)

    def add(self, part: int, item: torch.Tensor | io.BytesIO) -> Location:
        offset, raw = self.allocated, None
        pieces: list[bytes | torch.Tensor]
        if isinstance(item, io.BytesIO):
            pieces = [item.getvalue()]
        elif is_plain(item):
            head, tail = frame(item.dtype, shape := tuple(item.shape))
            raw = Raw(offset + len(head), str(item.dtype).removeprefix("torch."), shape)
            pieces = [head, item.detach(), tail]
        else:
            torch.save(item.detach().cpu().clone(), whole := io.BytesIO())
            pieces = [whole.getvalue()]
        self._pieces += pieces
        self.allocated += sum(
            len(each) if isinstance(each, bytes) else each.nbytes for each in pieces
        )
        return Location(part, offset, self.allocated - offset, raw)

    def _contents(self) -> Iterator[memoryview]:
        for piece in self._pieces:
            if isinstance(piece, bytes):
                yield memoryview(piece)
            else:  # one at a time, since this may copy it
                dense = piece.cpu().resolve_conj().resolve_neg().contiguous()
                yield bytes_of(dense)

    def blocks(self, buffer: memoryview) -> Blocks:
        filled = 0
        for rest in self._contents():
            while rest:
                taken = min(len(rest), BLOCK_SIZE - filled)
                if taken == BLOCK_SIZE:
                    block = rest[:taken]
                else:
                    block = buffer
                    block[filled : filled + taken] = rest[:taken]
                rest, filled = rest[taken:], (filled + taken) % BLOCK_SIZE
                if not filled:
                    yield block, BLOCK_SIZE, digest_of(block)
        if filled:
            yield buffer[:filled], filled, digest_of(buffer[:filled])
