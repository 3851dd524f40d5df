"""The daemon's end of a connection."""

import socket
import struct

import pytest

from ckptserver.daemon.channel import Channel
from ckptserver.service.transfer.record import Ended


async def test_a_reset_that_a_notice_met_first_is_still_called_a_reset():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        peer = socket.create_connection(listener.getsockname())
        channel = Channel(listener.accept()[0], idle_timeout=20)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    peer.close()
    await channel.wait(writable=False)
    assert not channel.post(b"notice")
    with pytest.raises(Ended) as ending:
        await channel.header()
    channel.close()
    assert ending.value.cause == "peer-reset"
