"""What a token allows, and how it ends: by expiry, revocation, or its key's retirement."""

import subprocess
import time

import pytest

from ckptserver import Denied
from ckptserver.protocol import tokens
from tests.support.servers import BIN
from tests.support.spools import admin, get, put


def test_every_request_checks_whose_job_it_is(server, client):
    put(client)
    for token in (server.token("bob"), server.token(job="other")):
        stranger = server.client(token=token)
        for act in (put, get):
            with pytest.raises(Denied):
                act(stranger, "alice/sim")
        for name in ("start", "finish", "remove", "list", "verify"):
            with pytest.raises(Denied):
                getattr(stranger, name)("alice/sim")
        with pytest.raises(Denied):
            stranger.reject("alice/sim", number=1)
        assert stranger.jobs() == stranger.status(owners=True)["owners"] == []
    assert get(server.client(token=server.token("shadow", admin=True)), "alice/sim") == b"state"


def test_altered_claims_are_refused(server):
    genuine = tokens.parse_token(server.token(), "a test")
    raised = tokens.issue(tokens.parse_claims(genuine.claims)._replace(admin=True), b"")
    with pytest.raises(Denied, match="not valid"):
        server.client(token=genuine._replace(claims=raised.claims).reveal()).status()


def test_a_token_expires_on_an_open_connection_but_a_transfer_may_end(server, monkeypatch):
    token = admin(server, "token", "alice", "--expires", "1h").stdout.strip()
    connected, later = server.client(token=token), time.time() + 3601
    with connected.upload("sim") as upload, upload.open("data") as file:
        monkeypatch.setattr(time, "time", lambda: later)
        file.write(b"late")
    for client in (connected, server.client(token=token)):
        with pytest.raises(Denied, match="expired"):
            get(client)
    assert [line.get("cause") for line in server.transfers(3)] == [None, "denied", "denied"]


@pytest.mark.lengthy
def test_revoking_one_token_needs_no_signal_and_spares_the_others(server, client):
    token = server.token()
    lister, writer = server.client(token=token), server.client(token=token)
    put(writer)
    lister.list("sim")
    assert admin(server, "revoke", "-", input=token).returncode == 0
    for act in (lister.jobs, lambda: put(writer), server.client(token=token).status):
        with pytest.raises(Denied, match="revoked"):
            act()
    server.restart()
    assert server.ckpt("ls", env={"CKPT_TOKEN": token}).returncode == 5
    assert put(client) == 2


@pytest.mark.lengthy
def test_old_tokens_outlive_a_rotation_and_end_with_their_key(server, client):
    put(client)
    old_key = admin(server, "key", "rotate").stdout.split()[0]
    renewed = server.client()
    assert get(client) == get(renewed) == b"state"
    assert admin(server, "key", "retire", old_key).returncode == 0
    for _ in ("on the open connection", "on a new one"):
        with pytest.raises(Denied, match="retired"):
            get(client)
    assert get(renewed) == b"state"


@pytest.mark.parametrize("harm", [lambda key: key.write_text("garbled"), lambda key: key.unlink()])
def test_a_broken_key_file_leaves_the_last_good_keys_in_force(server, client, harm):
    harm(server.spool / "key")
    assert put(client) == 1


def test_the_spool_and_the_key_are_private(server, client):
    put(client)
    assert [(server.spool / name).stat().st_mode & 0o077 for name in ("key", "jobs")] == [0, 0]


def test_every_token_on_standard_input_is_revoked(server):
    given = [server.token(), server.token("bob")]
    command = [BIN / "ckptserver", "revoke", "-", "--spool", server.spool]
    subprocess.run(command, input="\n".join(given), text=True, check=True, capture_output=True)
    for token in given:
        with pytest.raises(Denied, match="revoked"):
            server.client(token=token).status()
