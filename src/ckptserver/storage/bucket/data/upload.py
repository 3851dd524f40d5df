"""An upload that goes to the spool as always, and on to the bucket while it arrives."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ....model.blocks import Buffer
from ....model.errors import CheckpointError, Damaged, NoSpace, failure
from ...interface import Origin
from ...local.upload import SpoolUpload, UploadClaim
from .packs import Block
from .uploader import Uploader


class BucketUpload(SpoolUpload):
    """Only the spool's copy outlives a connection: the next one sends it under a new data id."""

    def __init__(self, claim: UploadClaim, uploader: Uploader) -> None:
        self.uploaded = uploader.uploaded
        self._uploader = uploader
        super().__init__(claim)

    def write(self, offset: int, block: Buffer, digest: bytes) -> None:
        super().write(offset, block, digest)
        self._uploader.add(Block(self._path, offset, len(block), digest))

    def reuse(self, offset: int, size: int, digest: bytes, origin: Origin | None) -> None:
        super().reuse(offset, size, digest, origin)
        self._uploader.add(Block(self._path, offset, size, digest))

    def flush(self) -> None:
        super().flush()
        with self._sending():
            self._uploader.send_full_packs()

    def seal(self) -> None:
        with self._sending():
            self._uploader.send_rest()
            super().seal()
            self._uploader.wait()

    def close(self, keep: bool) -> None:
        self._uploader.cancel()
        super().close(keep)

    @contextmanager
    def _sending(self) -> Iterator[None]:
        try:
            yield
        except Damaged as error:  # to a client, that would speak of its earlier checkpoints
            raise failure(
                "disk-error", f"the server's disk failed ({error}); tell its admin"
            ) from None
        except NoSpace:
            # The collector cannot do this, since it writes a mark before it deletes.
            with suppress(CheckpointError):
                self._uploader.take_back()
            raise
