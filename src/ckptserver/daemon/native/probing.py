"""The `probe` request: blocks that cross the link and touch neither the disk nor the record."""

import os
from functools import cache

from ...model.errors import failure
from ...model.fields import Fields, optional_count
from ...model.limits import BLOCK_SIZE, MAX_PROBE_BLOCKS
from ...protocol import frames
from .link import Link


@cache
def _block_frame() -> bytes:
    return frames.data_frame(os.urandom(BLOCK_SIZE))


async def serve_probe(link: Link, message: Fields) -> Fields:
    up, down = (optional_count(message, way) or 0 for way in ("up", "down"))
    if max(up, down) > MAX_PROBE_BLOCKS:
        raise failure("limit", f"a probe has {max(up, down)} blocks, limit {MAX_PROBE_BLOCKS}")
    for _ in range(up):
        if (header := await link.channel.header()).kind != frames.DATA:
            raise failure("protocol", "a probe takes only DATA frames")
        frames.check_digest(header, await link.channel.payload(header.length))
    for _ in range(down):
        await link.channel.send(_block_frame())
    return {}
