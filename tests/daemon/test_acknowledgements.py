"""A stream keeps each block until it hears that it is written, so it must hear that promptly."""

import pytest

from ckptserver.daemon.native import connections, storing
from tests.support.trees import MIB, noise
from tests.support.wire import logged_in


@pytest.mark.parametrize(
    ("seconds", "blocks"), [(0, 4), (30, 24)], ids=["by the loop", "by the receiving thread"]
)
def test_written_blocks_are_acknowledged_between_the_regular_notices(
    serve, monkeypatch, seconds, blocks
):
    monkeypatch.setattr(connections, "_NOTICE_SECONDS", 1e9)
    monkeypatch.setattr(storing, "_STINT_SECONDS", seconds)
    monkeypatch.setattr(storing, "_NEXT_FRAME_SECONDS", seconds)
    with logged_in(serve()) as peer:
        peer.begin_store("sim")
        peer.send_file("state", noise(blocks * MIB))
        peer.socket.settimeout(20)
        assert 4 * MIB <= peer.receive(skip=())["written"] <= blocks * MIB
        assert peer.call("commit", files=1, bytes=blocks * MIB)["type"] == "ok"
