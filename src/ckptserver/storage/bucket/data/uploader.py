"""Sending a checkpoint from the spool's disk to the bucket, several packs at a time.

Packs are read back from the disk and checked on their way. So an upload holds no buffers however
slow it is, and a block is treated alike whether it has just arrived, was reused, or is being moved.
"""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import groupby
from typing import NamedTuple

from ....model import paths
from ....model.blocks import digest_of
from ....model.errors import Damaged
from ....model.manifest import read_entries
from ....model.names import Job
from ....system.disk import durable
from ....system.disk.blockfile import BlockFile
from ....system.disk.buffers import aligned
from ...interface import Reader, as_damage
from ...local.layout import FILES, MANIFEST
from ..bucket import THREADS, Bucket
from ..layout import data_folder, key_of, manifest_name, new_id, pack_name
from .packs import PACK_BYTES, Block, blocks_in


class UploadedData(NamedTuple):
    data_id: str
    sizes: dict[str, int]
    """Of each object, by its name in the data's folder."""


class Uploader:
    """Sends one local folder that is laid out as a checkpoint, under a data id of its own."""

    def __init__(self, bucket: Bucket, job: Job, folder: str) -> None:
        self.uploaded = UploadedData(new_id(), {})
        self._bucket = bucket
        self._target = data_folder(key_of(job), self.uploaded.data_id)
        self._folder = folder
        self._packs: list[list[Block]] = []
        self._filling: list[Block] = []
        self._filled = 0
        self._running: deque[Future[None]] = deque()

    def add(self, block: Block) -> None:
        if block.is_zeros:
            return
        self._filling.append(block)
        self._filled += block.size
        if self._filled >= PACK_BYTES:
            self._end_pack()

    def _end_pack(self) -> None:
        if self._filling:
            self._packs.append(self._filling)
        self._filling, self._filled = [], 0

    def send_full_packs(self) -> None:
        """Call when all that was added is in its files. Waits while too many are on their way."""
        packs, self._packs = self._packs, []
        for blocks in packs:
            size = sum(block.size for block in blocks)
            self._begin(pack_name(len(self.uploaded.sizes)), size, partial(self._send_pack, blocks))

    def send_rest(self) -> None:
        """Call when the manifest is whole too."""
        self._end_pack()
        self.send_full_packs()
        size = os.stat(f"{self._folder}/{MANIFEST}").st_size
        # The last piece is short, if need be empty, so a reader knows where to stop.
        for index, offset in enumerate(range(0, size + 1, PACK_BYTES)):
            length = min(PACK_BYTES, size - offset)
            self._begin(manifest_name(index), length, partial(self._send_manifest, offset))

    def send_all(self, reader: Reader) -> UploadedData:
        """For a folder that is already whole, and that `reader` reads."""
        try:
            for entry in read_entries(reader.manifest()):
                for block in blocks_in(entry):
                    self.add(block)
                    self.send_full_packs()
            self.send_rest()
            self.wait()
        finally:
            self.cancel()
        return self.uploaded

    def wait(self) -> None:
        while self._running:
            self._running.popleft().result()

    def cancel(self) -> None:
        while self._running:
            self._running.pop().cancel()

    def take_back(self) -> None:
        """Delete what was sent, which no commit may name. That needs no room in the bucket."""
        while self._running:
            if not (sending := self._running.pop()).cancel():
                sending.exception()
        self._bucket.delete([f"{self._target}/{name}" for name in self.uploaded.sizes])

    def _begin(self, name: str, size: int, send: Callable[[str], None]) -> None:
        while self._running and (len(self._running) >= THREADS or self._running[0].done()):
            self._running.popleft().result()
        self.uploaded.sizes[name] = size
        self._running.append(self._bucket.begin(send, f"{self._target}/{name}"))

    def _send_manifest(self, offset: int, key: str) -> None:
        with durable.opened(f"{self._folder}/{MANIFEST}", os.O_RDONLY) as fd:
            self._bucket.put(key, os.pread(fd, PACK_BYTES, offset))

    def _send_pack(self, blocks: list[Block], key: str) -> None:
        buffer, filled = aligned(sum(block.size for block in blocks)), 0
        with (
            as_damage("its folder"),
            durable.opened(f"{self._folder}/{FILES}", durable.FOLDER_FLAGS) as files,
        ):
            for path, own in groupby(blocks, lambda block: block.path):
                with as_damage(paths.shown(path)):
                    filled = _read_checked(files, path, list(own), buffer, filled)
        self._bucket.put(key, buffer[:filled])
        self._bucket.meters.data("store", filled)


def _read_checked(files: int, path: bytes, blocks: list[Block], buffer: memoryview, at: int) -> int:
    with durable.opened(path, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=files) as fd:
        file = BlockFile(fd)
        for block in blocks:
            if digest_of(file.read(block.offset, buffer[at : at + block.size])) != block.digest:
                raise Damaged(f"{paths.shown(path)} has a bad block at byte {block.offset}")
            at += block.size
    return at
