"""Who may do what."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest

from ckptserver import Client, Denied, Unavailable
from ckptserver.client.net import dial
from ckptserver.config.address import local_socket_name
from ckptserver.daemon.auth import handshake
from ckptserver.protocol import tokens
from ckptserver.system.users import user_name
from tests.support.commands import assert_fails, run_daemon_command, succeeded
from tests.support.proxy import UP
from tests.support.trees import contents

UNLISTED_UID = 54321
ME = user_name(os.geteuid())

OPERATIONS = {
    "store": lambda client, job, folder: client.store(job, folder),
    "upload": lambda client, job, _: client.upload(job).__enter__(),
    "restore": lambda client, job, folder: client.restore(job, folder),
    "checkpoint": lambda client, job, _: client.checkpoint(job).__enter__(),
    "list": lambda client, job, _: client.list(job),
    "verify": lambda client, job, _: client.verify(job),
    "reject": lambda client, job, _: client.reject(job, number=1),
    "pin": lambda client, job, _: client.pin(job, "best"),
    "unpin": lambda client, job, _: client.unpin(job, "best"),
    "remove": lambda client, job, _: client.remove(job),
    "start": lambda client, job, _: client.start(job),
    "finish": lambda client, job, _: client.finish(job),
}


def names(client):
    return [each.job for each in client.jobs()]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_job_is_closed_to_other_owners_and_other_jobs_tokens(server, client, tree, operation):
    client.store("sim", tree({"a": "secret"}))
    before, folder = (client.jobs()[0].run, client.list("sim")), tree({"b": "theirs"})
    for token in (server.token("bob"), server.token("alic"), server.token("alice", job="si")):
        for job in ("alice/sim", "alice/absent"):  # nor can they tell which jobs exist
            with pytest.raises(Denied, match="not yours"):
                OPERATIONS[operation](server.client(token=token), job, folder)
    assert (client.jobs()[0].run, client.list("sim")) == before
    assert contents(folder) == {"b": b"theirs"}


def test_each_token_sees_just_its_own_jobs(server, client, tree, target):
    bob = server.client("bob")
    client.store("sim", tree({"a": "alice's"}))
    client.store("alice/../bob/sim", tree({"a": "alice's too"}))
    bob.store("sim", tree({"a": "bob's"}))
    one_job = server.client(token=server.token("alice", job="sim"))
    admin = server.client(token=server.token("shadow", admin=True))
    assert (names(bob), names(one_job)) == (["bob/sim"], ["alice/sim"])
    assert [each["owner"] for each in bob.status(owners=True)["owners"]] == ["bob"]
    assert sorted(names(admin)) == ["alice/../bob/sim", "alice/sim", "bob/sim"]
    assert one_job.store("sim", tree({"a": "2"})).number == 2
    admin.restore("bob/sim", target)
    assert contents(target) == {"a": b"bob's"}
    assert admin.store("carol/new", target).job == "carol/new"


@pytest.mark.lengthy
def test_the_token_command_makes_each_kind(server):
    def client_with(*flags):
        made = run_daemon_command("token", "bob", "--spool", server.spool, *flags)
        return server.client(token=succeeded(made))

    facts = client_with().status()
    assert (facts["owner"], facts["admin"]) == ("bob", False)
    assert client_with("--admin").status()["admin"]
    one_job = client_with("--job", "a/b", "--expires", "1h")
    assert one_job.start("bob/a/b").number == 1
    with pytest.raises(Denied):
        one_job.start("a")


def test_the_token_command_does_not_invent_a_key(tmp_path):
    assert_fails(run_daemon_command("token", "bob", "--spool", tmp_path), 1, "no key file")
    assert os.listdir(tmp_path) == []


def test_expired_foreign_and_edited_tokens_are_denied(serve, server):
    token = tokens.parse_token(server.token(), "test")
    raised = tokens.issue(tokens.parse_claims(token.claims)._replace(admin=True), b"")
    cases = {
        "expired": server.token(expires=time.time() - 1),
        "another server": serve().token(),
        "not valid": tokens.Token(raised.claims, token.signature).reveal(),
    }
    for cause, given in cases.items():
        with pytest.raises(Denied, match=cause):
            server.client(token=given).status()


def test_the_local_socket_needs_no_token_and_tcp_does(server, proxy, tree):
    local = server.client(None)
    assert local.store("sim", tree({"a": "1"})).job == f"{ME}/sim"
    assert local.status()["admin"]
    with pytest.raises(Denied, match="needs a token"):
        server.client(None, via=proxy(server)).status()


AS_USER = """
import json, os, sys, ckptserver.client.listing
with ckptserver.Client() as client:
    os.setuid(int(sys.argv[1]))  # only now, since that user may be unable to read this Python
    try:
        seen = [client.start("mine").job, client.status()["admin"], [j.job for j in client.jobs()]]
        print(json.dumps(seen))
        client.list("alice/sim")
    except ckptserver.Denied as error:
        sys.exit(str(error))
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_local_user_is_an_ordinary_owner(server, client, tree):
    def as_user(uid):
        command, env = [sys.executable, "-c", AS_USER, str(uid)], os.environ | server.env(None)
        return subprocess.run(command, env=env, capture_output=True, text=True)

    client.store("sim", tree({"a": "1"}))
    result, own = as_user(UNLISTED_UID), f"{user_name(UNLISTED_UID)}/mine"
    assert "alice/sim is not yours" in result.stderr
    assert json.loads(result.stdout) == [own, False, [own]]
    assert "any unmapped user" in as_user(65534).stderr


def test_a_local_socket_of_a_stranger_is_not_trusted(server, monkeypatch):
    monkeypatch.setattr(dial, "peer_uid", lambda _: UNLISTED_UID)
    with pytest.raises(Denied, match=r"local socket .* belongs to the user"):
        server.client(None).status()
    monkeypatch.setenv("CKPT_SERVER_USER", user_name(UNLISTED_UID))
    assert server.client(None).status()["owner"] == ME


def test_a_daemon_on_another_address_is_not_taken_for_the_one_named(server):
    with socket.socket() as ours:
        ours.bind(("127.0.0.2", server.port))
        with Client(f"127.0.0.2:{server.port}", timeout=0) as client, pytest.raises(Unavailable):
            client.status()


def test_the_daemon_exits_if_its_local_socket_is_taken(tmp_path):
    with socket.socket() as reserved, socket.socket(socket.AF_UNIX) as taken:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        taken.bind(local_socket_name(port := reserved.getsockname()[1]))
        result = run_daemon_command("--spool", tmp_path, "--listen", f"127.0.0.1:{port}")
    assert_fails(result, 1, f"@ckptserver-{port}")


def test_no_auth_lets_anyone_act_for_anyone(serve, proxy, tree):
    server = serve("--no-auth")
    anyone = server.client(None, via=proxy(server))
    assert anyone.store("sim", tree({"a": "1"})).job == f"{ME}/sim"
    anyone.store("bob/sim", tree({"a": "1"}))
    assert names(server.client("bob")).count("bob/sim") == 1


def test_the_signature_never_travels_nor_is_recorded(spawn, proxy, tree, target):
    server = spawn("--log-level", "debug")
    token, tap = server.token(), proxy(server, record=True)
    client = server.client(token=token, via=tap)
    client.store("sim", tree({"a": "1"}))
    client.restore("sim", target)
    _, claims, signature = token.split(".")
    assert claims.encode() in tap.recorded[UP]
    for seen in (*tap.recorded.values(), server.log_file.read_bytes()):
        assert signature.encode() not in seen
        assert bytes.fromhex(signature) not in seen
    assert signature not in repr(client._ops.config)


def test_a_recorded_login_does_not_work_twice(server, proxy):
    server.client(via=(tap := proxy(server, record=True))).status()
    with socket.create_connection(("127.0.0.1", server.port), 20) as again:
        again.sendall(tap.recorded[UP])
        with again.makefile("rb") as replies:
            assert b'"code":"denied"' in replies.read()


@pytest.mark.parametrize("answer", [lambda _: None, lambda _: "0" * 64, lambda echo: echo])
def test_a_server_without_the_key_gets_no_request(server, tree, target, monkeypatch, answer):
    def welcome_anyone(self, keyring, claims, proof):
        return handshake.Identity("alice"), answer(proof)

    monkeypatch.setattr(handshake.Handshake, "_by_token", welcome_anyone)
    with pytest.raises(Denied, match="could not prove"):
        server.client().store("sim", tree({"a": "secret"}))
    with pytest.raises(Denied, match="could not prove"):
        server.client().restore("sim", target)
    assert server.transfers() == []


def test_the_spool_and_its_key_are_private(server):
    assert [path.stat().st_mode & 0o077 for path in (server.spool, server.spool / "key")] == [0, 0]
