"""docs/protocol.md says what the code does."""

import hashlib
import hmac
import json
import re

import pytest

from ckptserver.daemon.native.handlers import HANDLERS
from ckptserver.model.blocks import BLOCK_SIZE
from ckptserver.model.errors import WIRE_CODES
from ckptserver.protocol import frames, tokens
from tests.support import wire
from tests.support.manual import blocks, codes, first_column, table

EXAMPLE_SECRET = bytes(range(32))
STANDS_FOR = {frames.HELD: b"hello\n", frames.ZEROS: b"\0", frames.ZSTD: b"x" * BLOCK_SIZE}


@pytest.fixture
def token():
    return blocks("protocol", "token")[0].strip()


def example(side):
    """One side's magic, and the bytes of each of its frames."""
    sent = []
    for who, head, body in re.findall(
        r"^([CS]) (.*)\n(?:  (.*))?", *blocks("protocol", "wire"), re.M
    ):
        if who == side:
            text = body.replace(r"\n", "\n").encode()
            payload = text if body.startswith("{") else bytes.fromhex(body)
            sent.append(bytes.fromhex(head) + payload)
    return sent


def payload(frame):
    return frame[frames.HEADER_SIZE :]


def documented_proof(token, role, client_hello, server_hello):
    seen = b"".join(hashlib.sha256(part).digest() for part in (client_hello, server_hello, b""))
    return hmac.digest(bytes.fromhex(token.split(".")[2]), role + seen, "sha256").hex()


def next_answer(peer):
    header = peer.read(wire.HEADER.size)
    frame = header + peer.read(wire.HEADER.unpack(header)[1])
    return next_answer(peer) if re.search(b'"type":"(progress|queued)"', frame) else frame


def timeless(frame):
    if b'"type":"opened"' not in frame:
        return frame
    opened = json.loads(payload(frame))
    return opened | {"checkpoint": opened["checkpoint"] | {"time": None}}


def field_names(cell):
    """The fields that a cell names, without the remarks in brackets."""
    return {name.rstrip("?") for name in codes(re.sub(r"\(.*?\)", "", cell))} - {"ok"}


@pytest.mark.parametrize("side", "CS")
def test_the_examples_frames_are_those_that_the_code_makes(side):
    magic, *sent = example(side)
    assert magic == frames.MAGIC
    assert len(sent) >= 4
    for frame in sent:
        if frame[0] == frames.MESSAGE:
            assert frame == frames.message_frame(json.loads(payload(frame)))
        elif content := STANDS_FOR.get(frame[0]):
            length, digest = len(payload(frame)), wire.xxh3_128_digest(content)
            assert frame == frames.pack_header(frame[0], length, len(content), digest) + payload(
                frame
            )
        elif side == "S" and payload(frame) == b"hello\n":
            assert frame == frames.pack_header(frames.DATA, 6, 6, bytes(16)) + b"hello\n"
        else:
            assert frame == frames.data_frame(payload(frame))


def test_the_examples_proofs_follow_from_its_token_by_the_formula_and_by_the_code(token):
    client, server = example("C"), example("S")
    hellos = payload(client[1]), payload(server[1])
    for role, frame in (("client", client[2]), ("server", server[2])):
        shown = json.loads(payload(frame))["proof"]
        assert shown == documented_proof(token, role.encode(), *hellos)
        assert shown == tokens.proof(tokens.parse_token(token, "the page"), role, *hellos, b"")


def test_a_real_daemon_serves_the_example_and_answers_with_its_bytes(serve, tmp_path, token):
    (tmp_path / "key").write_text(f"key k1 {EXAMPLE_SECRET.hex()}\n")
    server = serve("--key-file", tmp_path / "key")
    magic, hello, auth, *request = example("C")
    _, shown_hello, shown_welcome, *answers = example("S")
    with wire.Peer(server) as peer:
        peer.socket.sendall(magic + hello)
        assert peer.read(len(magic)) == magic
        _, real_hello = peer.frame()
        varying = dict.fromkeys(("server", "store", "nonce", "features"))
        assert json.loads(real_hello) | varying == json.loads(payload(shown_hello)) | varying

        # The server's nonce is fresh, so the proofs alone must be worked out again.
        def with_proof(frame, role):
            proof = documented_proof(token, role, payload(hello), real_hello)
            return json.loads(payload(frame)) | {"proof": proof}

        assert peer.call(**with_proof(auth, b"client")) == with_proof(shown_welcome, b"server")
        peer.socket.sendall(b"".join(request))
        assert [timeless(next_answer(peer)) for _ in answers] == [*map(timeless, answers)]
    assert (server.job_folder("alice/sim") / "000002/files/a.txt").read_bytes() == b"hello\n"


def test_the_table_of_frames_has_every_kind():
    shown = {int(kind): name.strip("`") for kind, name, *_ in table("protocol", "Kind")}
    assert shown == frames.KIND_NAMES


def test_the_table_of_the_header_gives_each_fields_place():
    header = frames.pack_header(5, 0x01020304, 0x05060708, b"0123456789abcdef")
    fields = [header[int(at) : int(at) + int(size)] for at, size, _ in table("protocol", "Offset")]
    assert fields == [b"\5", bytes(3), b"\1\2\3\4", b"\5\6\7\10", b"0123456789abcdef"]


def test_the_table_of_requests_has_every_request():
    assert sorted(first_column("protocol", "Request")) == sorted(HANDLERS)


def test_the_table_of_errors_has_every_code_with_its_retry_and_exit():
    shown = {
        code.strip("`"): (retry == "yes", int(status))
        for code, retry, status, _ in table("protocol", "Code")
    }
    assert shown == {code: (retry, kind.exit_status) for code, (kind, retry) in WIRE_CODES.items()}


def test_a_real_daemons_answers_have_the_fields_in_the_tables(server):
    shown = {row[0].strip("`"): field_names(row[2]) for row in table("protocol", "Request")}
    objects = {name: field_names(fields) for name, fields in table("protocol", "Object")}
    with wire.logged_in(server) as peer:

        def fields(kind, **request):
            answer = peer.call(kind, **request)
            if answer["type"] == "item":
                assert peer.receive() == {"type": "ok"}
            return answer.get("item", answer).keys() - {"type"}

        assert fields("start", job="sim", key="first") == shown["start"]
        peer.begin_store("sim")
        assert fields("commit", files=0, bytes=0) == shown["store"] - {"warnings"}
        assert fields("list", job="sim") == fields("verify", job="sim") == objects["checkpoint"]
        assert fields("reject", job="sim", number=1) == objects["checkpoint"]
        assert fields("jobs") == fields("finish", job="sim") - {"warnings"} == objects["job"]
        assert fields("owners") == shown["owners"]
        assert fields("status", pending=True) == shown["status"]
        assert fields("remove_empty", job="sim") == shown["remove_empty"]
        assert fields("remove", job="sim", key="second") == shown["remove"]


def test_a_delta_and_a_restore_work_as_the_page_describes(server):
    content = b"x" * BLOCK_SIZE + b"rest"
    with wire.logged_in(server) as peer:

        def read_list():
            joined = b""
            while (frame := peer.frame())[0] == wire.DATA or json.loads(frame[1])["type"] != "end":
                joined += frame[1] if frame[0] == wire.DATA else b""
            return joined

        peer.begin_store("sim")
        peer.send_file("a", content)
        assert peer.call("commit", files=1, bytes=len(content))["number"] == 1

        assert peer.begin_store("sim", delta=True)["held"] == 1
        digests = bytes.fromhex(json.loads(read_list())["digests"])
        peer.send("file", path="a", mode=0o644, mtime_ns=0)
        peer.socket.sendall(wire.frame(wire.HELD, size=BLOCK_SIZE, digest=digests[:16]))
        peer.socket.sendall(wire.frame(wire.DATA, b"news"))
        assert peer.call("commit", files=1, bytes=len(content))["number"] == 2

        opened = peer.call("restore", job="sim")
        assert wire.xxh3_128_digest(read_list()).hex() == opened["entries_digest"]
        peer.send("read", ranges=[["a", 0, len(content)]])
        received = []
        while len(received) < 2:
            kind, data = peer.frame()
            received += [data] if kind == wire.DATA else []
        assert received == [content[:BLOCK_SIZE], b"news"]
        assert peer.call("confirm") == {"type": "ok"}
