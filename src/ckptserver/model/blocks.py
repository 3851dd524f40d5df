"""Files are cut into blocks of 1 MiB, each known by its XXH3-128 digest."""

from xxhash import xxh3_128_digest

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
