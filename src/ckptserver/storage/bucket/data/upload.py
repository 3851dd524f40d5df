"""An upload that goes to the spool as always, and on to the bucket while it arrives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ....model.blocks import Buffer
from ....model.errors import Damaged, failure
from ...interface import Reader
from ...local.upload import SpoolUpload
from .packs import Block
from .uploader import Uploader


class BucketUpload:
    """Only the spool's copy outlives a connection: the next one sends it under a new data id."""

    def __init__(
        self, local: SpoolUpload, uploader: Uploader, on_close: Callable[[], None]
    ) -> None:
        self.local = local
        self.uploaded = uploader.uploaded
        self.earlier_bytes = local.earlier_bytes
        self._uploader = uploader
        self._on_close = on_close
        self._path = b""

    def resume(self) -> Iterator[bytes]:
        return self.local.resume()

    def add_folder(self, path: bytes) -> None:
        self.local.add_folder(path)

    def begin_file(self, path: bytes, size: int | None) -> None:
        self.local.begin_file(path, size)
        self._path = path

    def write(self, offset: int, block: Buffer, digest: bytes) -> None:
        self.local.write(offset, block, digest)
        self._uploader.add(Block(self._path, offset, len(block), digest))

    def write_zeros(self, offset: int, size: int) -> None:
        self.local.write_zeros(offset, size)

    def reuse(self, offset: int, size: int, digest: bytes, base: Reader | None) -> None:
        self.local.reuse(offset, size, digest, base)
        self._uploader.add(Block(self._path, offset, size, digest))

    def end_file(self, size: int) -> None:
        self.local.end_file(size)

    def add_manifest(self, lines: Buffer) -> None:
        self.local.add_manifest(lines)

    def flush(self) -> None:
        self.local.flush()
        with _own_disk():
            self._uploader.send_full_packs()

    def seal(self) -> None:
        with _own_disk():
            self._uploader.send_rest()
            self.local.seal()
            self._uploader.wait()

    def close(self, keep: bool) -> None:
        try:
            self._uploader.cancel()
            self.local.close(keep)
        finally:
            self._on_close()


@contextmanager
def _own_disk() -> Iterator[None]:
    """To a client, Damaged would speak of its earlier checkpoints."""
    try:
        yield
    except Damaged as error:
        raise failure("disk-error", f"the server's disk failed ({error}); tell its admin") from None
