"""The payload of ZSTD frames. zstandard is imported on first use, to keep `ckpt` quick."""

from ..model.blocks import BLOCK_SIZE, Buffer
from ..model.errors import failure

_LEVEL = 1


def compress(block: Buffer) -> bytes | None:
    """None where it would not be smaller."""
    import zstandard

    packed = zstandard.ZstdCompressor(level=_LEVEL).compress(block)
    return packed if len(packed) < len(block) else None


def decompress_into(payload: Buffer, block: memoryview) -> None:
    """Fill `block` exactly. No payload can make this use more memory than a few blocks."""
    import zstandard

    decompressor = zstandard.ZstdDecompressor(max_window_size=8 * BLOCK_SIZE)
    try:
        with decompressor.stream_reader(bytes(payload)) as reader:
            exact = reader.readinto(block) == len(block) and not reader.read(1)
    except zstandard.ZstdError:
        exact = False
    if not exact:
        raise failure("bad-digest", "a compressed block is corrupt; check the network")
