"""Files are cut into blocks of 1 MiB, each known by its XXH3-128 digest."""

from xxhash import xxh3_128_digest

from . import limits
from .errors import failure

Buffer = bytes | bytearray | memoryview

BLOCK_SIZE = 1 << 20
DIGEST_SIZE = 16
digest_of = xxh3_128_digest

ZEROS = memoryview(bytes(BLOCK_SIZE))
_FULL_ZERO_DIGEST = digest_of(ZEROS)


def zero_digest(size: int) -> bytes:
    return _FULL_ZERO_DIGEST if size == BLOCK_SIZE else digest_of(ZEROS[:size])


def block_count(file_size: int) -> int:
    return -(-file_size // BLOCK_SIZE)


def block_size(file_size: int, index: int) -> int:
    return min(BLOCK_SIZE, file_size - index * BLOCK_SIZE)


def digest_at(digests: bytes | bytearray, index: int) -> bytes:
    """One digest of a packed run of them; empty past the end."""
    return bytes(digests[index * DIGEST_SIZE : (index + 1) * DIGEST_SIZE])


def check_zeros(size: int) -> None:
    if size > limits.MAX_ZERO_BYTES:
        raise failure(
            "limit",
            f"the checkpoint has {size} bytes of holes and zeros, and the limit is "
            f"{limits.MAX_ZERO_BYTES} ({limits.MAX_ZERO_BYTES >> 40} TiB); "
            "leave out its sparse file, or pack that with `tar --sparse`",
        )


class ZeroCount:
    """Ends a checkpoint that has too many zeros. Give it each of its blocks."""

    def __init__(self) -> None:
        self._total = self._run = 0

    def add(self, size: int, digest: bytes, announced: bool) -> None:
        """Unless a size was `announced`, the stream may never end."""
        if size != BLOCK_SIZE or digest != _FULL_ZERO_DIGEST:
            self._run = 0
            return
        self._total += size
        self._run += 0 if announced else size
        check_zeros(self._total)
        if self._run > limits.MAX_ZERO_RUN:
            raise failure(
                "limit",
                "the stream has too many zeros in a row: with no size given, the limit is "
                f"{limits.MAX_ZERO_RUN} ({limits.MAX_ZERO_RUN >> 30} GiB); "
                "if it ends, give its size",
            )
