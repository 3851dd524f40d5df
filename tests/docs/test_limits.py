"""Past each limit comes a refusal that names it, and no peer can hold up another."""

import re
import time
from pathlib import Path

import pytest

from ckptserver import CheckpointError, Unavailable
from ckptserver.config.units import parse_size
from ckptserver.model import limits
from ckptserver.model.blocks import BLOCK_SIZE
from ckptserver.service import jobs
from tests.support.servers import eventually
from tests.support.spools import get, put
from tests.support.wire import DATA, HEADER, MAGIC, MESSAGE, Peer, logged_in

PAGE = (Path(__file__).parents[2] / "docs/reference/limits.md").read_text()
OTHER_HOST = "127.0.0.2"


def test_the_page_gives_every_fixed_limit_as_the_code_has_it():
    rows = re.findall(r"^\| `([A-Z_]+)` \| ([^|]+) \|", PAGE, re.M)
    documented = {name: parse_size(value.replace(",", "")) for name, value in rows}
    fixed = vars(limits) | {"BLOCK_SIZE": BLOCK_SIZE}
    assert documented == {name: value for name, value in fixed.items() if name.isupper()}


def path_of(length):
    return "/".join(["d" * 199] * (length // 200) + ["f" * (length % 200)])


def send_path(peer, path):
    assert peer.begin_store("sim")["type"] == "ready"
    parts = path.split("/")
    for depth in range(1, len(parts)):
        peer.send("folder", path="/".join(parts[:depth]), mode=0o755, mtime_ns=0)
    peer.send_file(path, b"x")
    return peer.call("commit", files=1, bytes=1)


def send_ranges(peer, count):
    peer.call("restore", job="sim")
    peer.receive()
    peer.send("read", ranges=[["data", 0, 1]] * count)
    return peer.call("confirm")


ATTEMPTS = {
    "MAX_NAME_BYTES": lambda peer, n: peer.begin_store("j" * n),
    "MAX_OWNER_BYTES": lambda peer, n: peer.begin_store("o" * n + "/sim"),
    "MAX_LABEL_BYTES": lambda peer, n: peer.begin_store("sim", label="l" * n),
    "MAX_META_BYTES": lambda peer, n: peer.begin_store("sim", meta={"k": "v" * (n - 1)}),
    "MAX_PLATFORM_BYTES": lambda peer, n: peer.begin_store("sim", require={"k": "v" * (n - 1)}),
    "MAX_KEY_BYTES": lambda peer, n: peer.call("start", job="sim", key="k" * n),
    "MAX_PATH_BYTES": lambda peer, n: send_path(peer, path_of(n)),
    "MAX_COMPONENT_BYTES": lambda peer, n: send_path(peer, "f" * n),
    "MAX_PATH_DEPTH": lambda peer, n: send_path(peer, "/".join("d" * n)),
    "MAX_READ_RANGES": send_ranges,
}


@pytest.mark.parametrize("name", ATTEMPTS)
def test_a_fixed_limit_can_be_reached_and_not_passed(server, client, name):
    put(client)
    limit = getattr(limits, name)
    with Peer(server) as peer:
        peer.log_in(server.token(admin=True))
        refusal = ATTEMPTS[name](peer, limit + 1)
    assert refusal["code"] == "limit"
    assert re.search(f"limit (is )?{limit}", refusal["message"])
    with Peer(server) as peer:
        peer.log_in(server.token(admin=True))
        assert ATTEMPTS[name](peer, limit)["type"] in ("ready", "ok")


def test_the_largest_metadata_comes_back_though_json_swells_it(server, client):
    meta = {"k": "\0" * (limits.MAX_META_BYTES - 1)}
    put(client, meta=meta)
    assert client.list("sim")[0].meta == meta


@pytest.mark.parametrize("kind", [MESSAGE, DATA])
def test_a_frame_that_is_too_long_is_refused_by_its_header(server, kind):
    with logged_in(server) as peer:
        peer.begin_store("sim")
        peer.socket.sendall(HEADER.pack(kind, (1 << 20) + 1, (1 << 20) + 1, bytes(16)))
        assert "the limit is 1048576" in peer.receive()["message"]


def last_words(peer):
    assert peer.read(len(MAGIC)) == MAGIC
    return peer.receive()["message"]


def test_a_stranger_may_send_only_a_short_greeting(server):
    with Peer(server) as peer:
        peer.socket.sendall(MAGIC + HEADER.pack(MESSAGE, 16385, 16385, bytes(16)))
        assert "the limit is 16384" in last_words(peer)


def test_too_many_files_are_refused_whether_announced_or_not(serve, tree):
    server = serve("--max-files", 3)
    server.client().store("sim", tree(dict.fromkeys("abc", "x")))
    with pytest.raises(CheckpointError, match=r"more than 3 files .*--max-files"):
        server.client().store("sim", tree(dict.fromkeys("abcd", "x")))
    assert server.transfers(2)[1]["bytes"] == 0
    with logged_in(server) as peer:
        assert "--max-files" in send_path(peer, "a/b/c/d")["message"]


def test_a_peer_that_drips_its_greeting_is_cut_off(serve):
    with Peer(serve("--handshake-timeout", "200ms")) as peer:
        for byte in MAGIC[:6]:
            peer.socket.sendall(bytes([byte]))
            time.sleep(0.05)
        assert "--handshake-timeout" in last_words(peer)


def test_a_silent_transfer_is_cut_off_and_put_on_record(serve):
    server = serve("--idle-timeout", "500ms")
    with logged_in(server) as peer:
        peer.begin_store("sim")
        assert "--idle-timeout" in peer.receive()["message"]
    assert server.transfers(1)[0]["cause"] == "idle-timeout"


def test_an_address_at_its_limit_is_refused_and_others_are_not(serve, stack):
    server = serve("--max-connections-per-address", 2)
    held = [stack.enter_context(logged_in(server)) for _ in range(2)]
    with pytest.raises(Unavailable, match=r"2 from one address \(--max-connections-per-address"):
        server.client(timeout=0).status()
    assert server.metric("ckptserver_connections_refused_total", reason="limit") >= 1
    stack.enter_context(logged_in(server, source=OTHER_HOST))
    held[0].socket.close()
    assert put(server.client()) == 1


def test_a_full_server_refuses_by_name_when_nobody_has_too_much(serve, stack):
    server = serve("--max-connections", 2)
    for source in ("127.0.0.2", "127.0.0.3"):
        stack.enter_context(logged_in(server, source=source))
    with pytest.raises(Unavailable, match=r"2 \(--max-connections,"):
        server.client(timeout=0).status()


@pytest.mark.parametrize("doing", ["nothing", "stalled stores"])
def test_a_peer_that_holds_every_connection_locks_nobody_out(serve, stack, doing):
    server = serve("--max-connections", 4)
    for index in range(4):
        peer = stack.enter_context(logged_in(server, "bob", OTHER_HOST))
        if doing != "nothing":
            peer.begin_store(f"sim{index}")  # one job's idle uploads have a limit of their own
    client = server.client(timeout=2)
    put(client)
    assert get(client) == b"state"
    causes = [line["cause"] for line in server.transfers() if line["job"].startswith("bob/")]
    assert causes == ([] if doing == "nothing" else ["busy"])


def test_long_work_stops_when_its_client_has_gone(server, client, monkeypatch):
    def endless_disk(*_):
        while True:
            time.sleep(0.01)
            yield 1

    monkeypatch.setattr(jobs, "verify_checkpoint", endless_disk)
    put(client)
    client.close()
    with logged_in(server) as peer:
        peer.send("verify", job="sim")
    eventually(lambda: server.metric("ckptserver_connections") == 0)
