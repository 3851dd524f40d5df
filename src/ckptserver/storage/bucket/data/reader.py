"""Reading a checkpoint through the cache. Only the bucket's objects can show it to be damaged."""

import os
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, groupby
from typing import NamedTuple

import structlog

from ....model import paths
from ....model.blocks import digest_of
from ....model.errors import FULL_ERRNOS, Damaged, Unavailable, failure
from ....model.manifest import read_entries
from ....model.tree import Entry
from ....system.disk import durable
from ....system.disk.blockfile import BlockFile
from ...interface import ReadFault, Steps, as_damage
from ...local.layout import FILES, MANIFEST
from ...local.reader import SpoolReader
from ..bucket import Bucket, Undelivered
from ..layout import manifest_name, pack_name
from ..leases import Leases
from .cache import Cache
from .packs import PACK_BYTES, Block, PackMap, blocks_in

log = structlog.get_logger()

_PACKS_AHEAD = 8


class BucketData(NamedTuple):
    """One checkpoint's data, or one part's, in the bucket."""

    bucket: Bucket
    data_id: str
    folder: str
    is_kept: Callable[[], bool]

    def get(self, name: str) -> bytes:
        try:
            found = self.bucket.get(key := f"{self.folder}/{name}")
        except Unavailable as error:
            if self.bucket.outage is None:
                log.warning("object-unreadable", key=key, error=str(error))
            # While the job's record can be read, the fault is this object's and not the engine's.
            if isinstance(error, Undelivered) and self.is_kept():
                raise ReadFault(f"the bucket cannot deliver its object {name}") from None
            raise
        if found is not None:
            return found.content
        if not self.is_kept():
            raise failure("busy", "the checkpoint was removed while it was being read")
        raise Damaged(f"its object {name} is missing from the bucket")

    def manifest(self) -> Iterator[bytes]:
        for index in count():
            yield (piece := self.get(manifest_name(index)))
            if len(piece) < PACK_BYTES:
                return

    def pack(self, index: int) -> memoryview:
        content = self.get(pack_name(index))
        self.bucket.meters.data("restore", len(content))
        return memoryview(content)


class BucketReader:
    def __init__(
        self,
        source: BucketData,
        cache: Cache,
        leases: Leases,
        data_ids: tuple[str, ...],
        open_part: Callable[[int], "BucketReader"],
    ) -> None:
        """`data_ids` are those of the whole checkpoint, with all its parts."""
        self.data_id = source.data_id
        self._open_part = open_part
        self._source = source
        self._cache = cache
        self._last_wanted = -2
        self._examined: tuple[int, memoryview, dict[Block, int]] | None = None
        with ExitStack() as self._held:
            leases.hold(*data_ids)
            self._held.callback(leases.release, *data_ids)
            try:
                self._open_copy()
            except _BadCopy:
                self._open_copy()
            self._held = self._held.pop_all()
        self.summary = self._local.summary

    def sibling(self, part: int) -> "BucketReader":
        return self._open_part(part)

    def _open_copy(self) -> None:
        self._copy = copy = self._cache.hold(self._source.data_id)
        self._held.callback(self._cache.release, copy)
        with copy.lock, ExitStack() as judging:
            if copy.has_manifest:
                judging.enter_context(self._own_copy())
            else:
                self._fetch_manifest()
            self._local = SpoolReader(copy.folder, None, self._cache.trash)
            self._held.callback(self._local.close)
            for _ in self._local.manifest():
                pass
            copy.has_manifest = True

    def _fetch_manifest(self) -> None:
        folder, flags, pieces = self._copy.folder, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, []
        with _room():
            self._cache.grow(self._copy, 0, 2)
            os.makedirs(f"{folder}/{FILES}", 0o700, exist_ok=True)
            with durable.opened(f"{folder}/{MANIFEST}", flags) as fd:
                for piece in self._source.manifest():
                    self._cache.grow(self._copy, len(piece), 0)
                    durable.write_all(fd, piece)
                    pieces.append(digest_of(piece))
        with self._own_copy():
            if self._own_pieces() != pieces:
                raise Damaged("the manifest did not read back")

    def _own_pieces(self) -> list[bytes]:
        """The digests of the copy's manifest, cut as the bucket's is."""
        with durable.opened(f"{self._copy.folder}/{MANIFEST}", os.O_RDONLY) as fd:
            offsets = range(0, os.fstat(fd).st_size + 1, PACK_BYTES)
            return [digest_of(os.pread(fd, PACK_BYTES, offset)) for offset in offsets]

    @contextmanager
    def _own_copy(self) -> Iterator[None]:
        try:
            with as_damage("a file"):
                yield
        except Damaged as error:
            self._cache.drop(self._copy.data_id, only=self._copy)
            raise _BadCopy(f"the server's cached copy was damaged ({error}); try again") from None

    def manifest(self, afresh: bool = False) -> Iterator[bytes]:
        if afresh:
            with self._own_copy():
                own = self._own_pieces()
                for _ in self._local.manifest():
                    pass
            if list(map(digest_of, self._source.manifest())) != own:
                raise Damaged("the manifest is broken: its checksum is wrong")
        with self._own_copy():
            yield from self._local.manifest()

    @property
    def _pack_map(self) -> PackMap:
        with self._copy.lock:
            if self._copy.pack_map is None:
                self._copy.pack_map = PackMap(read_entries(self.manifest()))
            return self._copy.pack_map

    def open_file(self, path: bytes) -> int:
        if not self._copy.whole and (entry := self._pack_map.file(path)) is not None:
            with self._files(self._pack_map) as files:
                os.close(_create(files, entry))
        return self._local.open_file(path)

    @contextmanager
    def _files(self, pack_map: PackMap) -> Iterator[int]:
        """The folder that a fetched copy's files are made in."""
        copy = self._copy
        with (
            self._own_copy(),
            _room(),
            durable.opened(f"{copy.folder}/{FILES}", durable.FOLDER_FLAGS) as files,
        ):
            with copy.lock:
                for path in () if copy.has_folders else pack_map.folders:
                    with suppress(FileExistsError):
                        os.mkdir(path, dir_fd=files)
                copy.has_folders = True
            yield files

    def fetch(self, path: bytes, offset: int, length: int) -> int:
        if self._copy.whole or (pack_map := self._pack_map).file(path) is None:
            return length
        if (pack := pack_map.pack_at(path, offset)) >= 0:
            # Only a reader that goes from one pack to the next is likely to want the rest.
            in_order = pack == self._last_wanted + 1
            last = len(pack_map) - 1 if in_order else pack_map.pack_at(path, offset + length - 1)
            self._last_wanted = pack
            wanted = range(pack, min(last, pack + _PACKS_AHEAD) + 1)
            fetching = [self._begin_fetching(pack_map, each) for each in wanted]
            fetching[0].result()
        end = pack_map.end_in(pack, path)
        return length if end is None else min(length, end - offset)

    def _begin_fetching(self, pack_map: PackMap, pack: int) -> "Future[None]":
        with self._copy.lock:
            begun = self._copy.packs.get(pack)
            if begun is None or (begun.done() and not _succeeded(begun)):
                begun = self._source.bucket.begin(self._fetch_pack, pack_map, pack)
                self._copy.packs[pack] = begun
            return begun

    def _fetch_pack(self, pack_map: PackMap, pack: int) -> None:
        if not self._copy.readers:
            raise Unavailable("nobody reads this checkpoint any more")
        content, blocks = self._source.pack(pack), list(pack_map.blocks(pack))
        self._cache.grow(self._copy, len(content), sum(not block.offset for block, _ in blocks))
        with self._files(pack_map) as files:
            for path, own in groupby(blocks, lambda placed: placed[0].path):
                entry = pack_map.file(path)
                assert entry is not None
                file = BlockFile(_create(files, entry))
                try:
                    # What a short pack lacks stays zeros, which the client's check finds.
                    for block, at in own:
                        file.write(block.offset, content[at : at + block.size])
                finally:
                    os.close(file.fd)

    def verify(self, entry: Entry, blocks: Collection[int]) -> Steps:
        name, pack_map, cached = paths.shown(entry.path), self._pack_map, set()
        for index, block in enumerate(blocks_in(entry)):
            if index in blocks:
                pack = pack_map.pack_at(block.path, block.offset)
                if not block.is_zeros and digest_of(self._in_bucket(pack, block)) != block.digest:
                    raise Damaged(f"{name} has a bad block at byte {block.offset}")
                if _succeeded(self._copy.packs.get(pack)) and not block.is_zeros:
                    cached.add(index)
                yield block.size
        if self._copy.whole or cached:
            with self._own_copy():
                for _ in self._local.verify(entry, blocks if self._copy.whole else cached):
                    yield 0
        yield 0  # so that a run of empty files can be paced and stopped too

    def _in_bucket(self, pack: int, block: Block) -> memoryview:
        if self._examined is None or self._examined[0] != pack:
            self._examined = pack, self._source.pack(pack), dict(self._pack_map.blocks(pack))
        _, content, offsets = self._examined
        return content[offsets[block] : offsets[block] + block.size]

    def close(self) -> None:
        self._held.close()


class _BadCopy(Unavailable):
    """The copy has been dropped, so the next try reads the bucket."""


@contextmanager
def _room() -> Iterator[None]:
    """Another server may have the room, so this is no NoSpace."""
    try:
        yield
    except OSError as error:
        if error.errno not in FULL_ERRNOS:
            raise
        raise Unavailable("the server's disk has no room to fetch the checkpoint") from None


def _succeeded(fetching: "Future[None] | None") -> bool:
    return fetching is not None and fetching.done() and fetching.exception() is None


def _create(files: int, entry: Entry) -> int:
    fd = os.open(entry.path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=files)
    try:
        if os.fstat(fd).st_size != entry.size:
            os.ftruncate(fd, entry.size)
    except OSError:
        os.close(fd)
        raise
    return fd
