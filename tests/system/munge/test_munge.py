"""Logging in with MUNGE, with a real munged of the tests' own, and real other users."""

import base64
import os
import pwd
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from ckptserver import Denied, Unavailable
from ckptserver.protocol.tokens import binding
from ckptserver.system import munge
from tests.support import wire
from tests.support.commands import assert_fails, program, running, succeeded
from tests.support.servers import eventually
from tests.support.spools import get, put

ALICE, BOB, NOBODY = 61001, 61002, 65534
# The interpreter may lie where only root can read, so all is imported before the user changes.
AS_USER = """
import os, sys, ckptserver.cli.ckpt.main as main
import ckptserver.client.net.munge, ckptserver.cli.ckpt.restore, locale, tomllib
import ckptserver.cli.ckpt.control.token, ckptserver.client.tokens
os.setgid(uid := int(sys.argv.pop(1))); os.setuid(uid)
sys.exit(main.main())
"""


@contextmanager
def munged():
    """Gives its socket."""
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        subprocess.run([program("mungekey"), "--create", f"--keyfile={folder}/key"], check=True)
        files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
        command = [
            program("munged"),
            "--foreground",
            "--force",
            f"--socket={folder}/socket",
            *files,
        ]
        with running(command, stderr=subprocess.DEVNULL):
            eventually((folder / "pid").exists)
            yield f"{folder}/socket"


@pytest.fixture(scope="module")
def realm():
    if os.geteuid():
        pytest.skip("only root can act as other users")
    with munged() as socket:
        yield socket


@pytest.fixture
def way_in(serve, proxy, realm, monkeypatch):
    """A server with MUNGE, and a proxy to it that keeps clients off its local socket."""
    monkeypatch.setenv("CKPT_MUNGE_SOCKET", realm)
    monkeypatch.setenv("CKPT_SERVER_USER", pwd.getpwuid(0).pw_name)
    server = serve("--munge", "--munge-socket", realm)
    return server, proxy(server, record=True)


def ckpt_as(uid, via, *arguments, **env):
    command = [sys.executable, "-c", AS_USER, str(uid), *arguments, "--server", via.address]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=60)


def greeted(server):
    """A peer that has yet to send its `auth`, and what its credential must hold."""
    peer, ours = wire.Peer(server), wire.message("hello", versions=[1], nonce=os.urandom(16).hex())
    peer.socket.sendall(wire.MAGIC + ours)
    peer.read(len(wire.MAGIC))
    return peer, binding("client", ours[wire.HEADER.size :], peer.frame()[1], b"")


@pytest.mark.slow
def test_it_lets_the_owner_in_and_no_one_else(way_in):
    server, via = way_in
    job = f"{ALICE}/sim"
    put(server.client(None, via=via), job)
    assert succeeded(ckpt_as(ALICE, via, "cat", "sim")) == "state"
    assert_fails(ckpt_as(BOB, via, "cat", job), 5, "not yours")
    assert_fails(ckpt_as(NOBODY, via, "cat", job), 5, "owns nothing")
    with munged() as foreign:
        assert_fails(ckpt_as(ALICE, via, "cat", job, CKPT_MUNGE_SOCKET=foreign), 5, "munge.key")
    seen = [(each.get("user"), each.get("cause")) for each in server.transfers(5)]
    assert seen[1:] == [
        (str(ALICE), None),
        (str(BOB), "denied"),
        (None, "denied"),
        (None, "denied"),
    ]


@pytest.mark.slow
def test_tokens_still_work_beside_it(way_in):
    server, via = way_in
    put(client := server.client(via=via))
    assert get(client) == b"state"
    assert b"MUNGE:" not in b"".join(via.recorded.values())


@pytest.mark.slow
def test_a_credential_is_good_only_on_its_own_connection(way_in, realm):
    (own, payload), (other, _) = greeted(way_in[0]), greeted(way_in[0])
    with own, other:
        refusal = other.call("auth", munge=munge.encode(payload, 0, realm))
        assert "not made for this connection" in refusal["message"]
        assert own.call("auth", munge=munge.encode(payload, 0, realm))["type"] == "welcome"


@pytest.mark.slow
@pytest.mark.parametrize("text", ["", "x", "MUNGE::", "MUNGE:\0:", "\ud800", "MUNGE:" + "A" * 9000])
def test_what_is_no_credential_is_denied(way_in, text):
    with greeted(way_in[0])[0] as peer:
        assert peer.call("auth", munge=text)["code"] == "denied"


@pytest.mark.slow
def test_a_server_of_another_account_cannot_read_the_credential(way_in, monkeypatch):
    monkeypatch.setenv("CKPT_SERVER_USER", str(BOB))
    with pytest.raises(Denied, match="another account than root"):
        way_in[0].client(None, via=way_in[1]).status()


@pytest.mark.slow
@pytest.mark.parametrize("answer", ["nothing", "the client's own", "another account's"])
def test_the_server_must_prove_itself(way_in, realm, monkeypatch, answer):
    def exchange(self, credential, transcript):
        fresh = munge.encode(binding("server", *transcript), 0, realm)
        return 0, {"nothing": None, "the client's own": credential}.get(answer, fresh)

    monkeypatch.setattr("ckptserver.daemon.auth.munge.Munge._exchange", exchange)
    if answer == "another account's":
        monkeypatch.setenv("CKPT_SERVER_USER", str(BOB))
    with pytest.raises(Denied, match="could not prove"):
        way_in[0].client(None, via=way_in[1]).status()


@pytest.mark.slow
def test_a_missing_munged_is_named_on_either_side(way_in, serve, proxy, monkeypatch, tmp_path):
    server = serve("--munge", "--munge-socket", tmp_path / "none")
    with pytest.raises(Unavailable, match="cannot reach its munged"):
        server.client(None, via=proxy(server), timeout=0).status()
    monkeypatch.setenv("CKPT_MUNGE_SOCKET", str(tmp_path / "none"))
    with pytest.raises(Denied, match="does not work on this host"):
        way_in[0].client(None, via=way_in[1]).status()


@pytest.mark.slow
def test_unless_it_is_switched_on_a_good_credential_is_denied(server, realm):
    peer, payload = greeted(server)
    with peer:
        assert (
            "needs a token" in peer.call("auth", munge=munge.encode(payload, 0, realm))["message"]
        )


@pytest.mark.slow
def test_a_user_gets_a_token_that_only_they_can_read_on_the_wire(way_in, realm):
    server, via = way_in
    put(server.client(None), f"{ALICE}/sim")
    token = succeeded(ckpt_as(ALICE, via, "token")).strip()
    facts = server.client(token=token).status()
    assert (facts["owner"], facts["admin"]) == (str(ALICE), False)
    seen = b"".join(via.recorded.values())
    *_, sealed = credentials = re.findall(rb"MUNGE:([^:]+):", seen)
    for each in (seen, *map(base64.b64decode, credentials)):
        assert token.rpartition(".")[2].encode() not in each
    with pytest.raises(munge.MungeError, match="Unauthorized"):
        munge.decode(f"MUNGE:{sealed.decode()}:", realm)
    lent = succeeded(ckpt_as(ALICE, via, "token", "--job", "sim", "--read-only"))
    assert get(server.client(token=lent)) == b"state"
    assert_fails(ckpt_as(BOB, via, "token", "--job", f"{ALICE}/sim"), 5, "not yours")
