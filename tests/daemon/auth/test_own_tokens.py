"""`ckpt token`: no token begets a stronger or a longer one."""

import base64
import itertools
import json
import os
import subprocess
import time

import pytest

from ckptserver import CheckpointError, Client, Denied, Invalid
from ckptserver.daemon.auth.keyring import Keyring, edit_keyring, read_keyring
from ckptserver.protocol import tokens
from ckptserver.system.users import user_name
from tests.support import wire
from tests.support.commands import as_json, assert_fails, succeeded
from tests.support.servers import run_ckpt
from tests.support.sites import client_of, folder_fleet
from tests.support.spools import admin, get, put

ME = user_name(os.geteuid())


def parsed(text):
    return tokens.parse_token(text, "a test")


def claims_of(text):
    return tokens.parse_claims(parsed(text).claims)


def derived(text, **limits):
    """Nothing listens at that port, and nothing is sent to it."""
    return Client("127.0.0.1:1", token=text, on_warning=lambda _: None).token(**limits)


def forged(text, **changes):
    """What a holder could sign who does not use the library."""
    return tokens.derive(parsed(text), claims_of(text)._replace(**changes)).reveal()


def refusal(server, token):
    with wire.Peer(server) as peer:
        return peer.log_in(token).get("message")


def revoke_owner(server, owner):
    edit_keyring(str(server.spool / "key"), lambda ring: ring.with_revoked_owner(owner))


def test_the_local_socket_gives_a_token_for_another_host(server, proxy):
    token, elsewhere = server.client(None).token(), proxy(server)
    facts = server.client(token=token, via=elsewhere).status()
    assert (facts["owner"], facts["admin"], facts["read_only"]) == (ME, True, False)
    lent = server.client(None).token(job="bob/sim", read_only=True)
    facts = server.client(token=lent, via=elsewhere).status()
    assert (facts["only_job"], facts["admin"], facts["read_only"]) == ("bob/sim", False, True)


def test_no_secret_crosses_tcp(serve, server, proxy):
    tap = proxy(server, record=True)
    token = server.client(via=tap).token(job="sim")
    assert not any(tap.recorded.values())
    put(server.client(token=token, via=tap))
    secret = parsed(token).signature
    assert not any(
        secret in each or secret.hex().encode() in each for each in tap.recorded.values()
    )
    with pytest.raises(Denied, match="needs a token"):
        server.client(None, via=tap).token()
    with pytest.raises(Denied, match="no-auth"):
        (open_to_all := serve("--no-auth")).client(None, via=proxy(open_to_all)).token()


def test_the_server_accepts_a_child_exactly_if_it_has_no_more_rights():
    keyring, now = Keyring().with_new_key(), time.time()
    scopes = [("root", None, True), ("alice", None, False), ("alice", "sim", False)]
    scopes += [("alice", "other", False), ("bob", None, False), ("alice", "sim", True)]
    kinds = [*itertools.product(scopes, (False, True), (None, now + 10, now + 20))]

    def rights(scope, read_only, expires):
        owner, job, is_admin = scope
        jobs = itertools.product(("root", "alice", "bob"), ("sim", "other", "third"))
        own = [each for each in jobs if is_admin or each == (owner, job or each[1])]
        times = [each for each in (5, 15, 25) if now + each < (expires or now + 99)]
        return {*itertools.product(own, ["read"] + ["write"] * (not read_only), times)}

    for parent, child in itertools.product(kinds, kinds):
        (owner, job, is_admin), read_only, expires = child
        token = keyring.issue(*parent[0], parent[2], parent[1]).reveal()
        made = forged(
            token, owner=owner, job=job, admin=is_admin, read_only=read_only, expires=expires
        )
        if rights(*child) <= rights(*parent):
            assert keyring.token_for(parsed(made).claims) == parsed(made)
        else:
            with pytest.raises(Denied, match="claims more"):
                keyring.token_for(parsed(made).claims)


def test_a_holder_can_neither_widen_a_token_nor_reach_its_parent(server):
    narrow = derived(server.token(), job="sim", read_only=True, expires="1h")
    assert refusal(server, narrow) is None
    for changes in ({"read_only": False}, {"job": None}, {"expires": None}, {"admin": True}):
        assert "claims more" in refusal(server, forged(narrow, **changes))
        assert "claims more" in refusal(server, forged(forged(narrow, **changes)))
        edited = tokens.issue(claims_of(narrow)._replace(**changes), b"").claims
        assert refusal(server, parsed(narrow)._replace(claims=edited).reveal())
    parent = parsed(narrow)._replace(claims=claims_of(narrow).parent)
    assert "not valid" in refusal(server, parent.reveal())
    assert "could not be revoked" in refusal(server, forged(narrow, token_id="x"))


def test_a_claim_of_a_later_release_is_not_ignored(server):
    parent = parsed(server.token())
    fields = claims_of(derived(parent.reveal()))._asdict() | {"only_on_sundays": True}
    encoded = base64.urlsafe_b64encode(json.dumps(fields).encode()).decode().rstrip("=")
    assert "later release" in refusal(server, tokens.sign(encoded, parent.signature).reveal())


def test_the_library_keeps_every_limit_and_says_what_it_cannot_give(server):
    narrow, warnings = derived(server.token(), job="sim", read_only=True, expires="1h"), []
    holder = server.client(token=narrow, on_warning=warnings.append)
    for made in (holder.token(), holder.token(job="alice/sim", expires="2h")):
        assert claims_of(made).covers(claims_of(narrow))
        assert refusal(server, made) is None
    assert len(warnings) == 1
    assert "expires with your own" in warnings[0]
    for token, job in ((narrow, "other"), (server.token(), "bob/sim")):
        with pytest.raises(Denied, match="not yours"):
            derived(token, job=job)
    for limits in ({"expires": 0}, {"expires": "soon"}, {"job": ""}, {"job": "/sim"}):
        with pytest.raises(Invalid):
            holder.token(**limits)
    with pytest.raises(Denied, match="expired"):
        derived(server.token(expires=time.time() - 1))


def test_every_generation_works_until_the_limit_refuses_one(server):
    def descend(token, generations):
        while True:
            generations.append(token := derived(token))
            assert refusal(server, token) is None

    for job, least in ((None, 9), ("n" * 1024, 3)):
        with pytest.raises(CheckpointError, match="the limit is 12288"):
            descend(server.token(job=job), generations := [])
        assert len(generations) >= least
        assert server.client(token=generations[-1]).start(job or "sim").number == 1


@pytest.mark.parametrize("revoked", range(3))
def test_revoking_a_token_ends_its_descendants_and_no_others(server, revoked):
    line = [
        *itertools.accumulate(range(2), lambda token, _: derived(token), initial=server.token())
    ]
    (connected := server.client(token=line[2])).status()
    token_id = claims_of(line[revoked]).token_id
    edit_keyring(str(server.spool / "key"), lambda ring: ring.with_revoked(token_id))
    assert [bool(refusal(server, each)) for each in line] == [i >= revoked for i in range(3)]
    with pytest.raises(Denied, match="revoked"):
        connected.status()


def test_a_child_expires_with_its_parent(server, monkeypatch):
    child, later = derived(server.token(expires=time.time() + 60), expires="1d"), time.time() + 61
    assert refusal(server, child) is None
    monkeypatch.setattr(time, "time", lambda: later)
    assert "expired" in refusal(server, child)


def test_revoking_an_owner_ends_all_that_was_theirs_and_nothing_later(server):
    own, root = server.token(), server.token("root", admin=True)
    key = next(iter(read_keyring(str(server.spool / "key")).keys.items()))
    undated = tokens.issue(tokens.Claims(key[0], "0" * 16, "alice"), key[1]).reveal()
    from_admin = derived(root, job="alice/sim")
    revoke_owner(server, "alice")
    postdated = [forged(each, issued=time.time() + 99) for each in (own, from_admin)]
    for token in (own, derived(own), undated, from_admin, *postdated):
        assert "revoked" in refusal(server, token)
    for token in (server.token(), server.token("bob"), root, lent := derived(root, job=f"{ME}x/a")):
        assert refusal(server, token) is None
    revoke_owner(server, "root")
    assert "revoked" in refusal(server, lent)


@pytest.mark.parametrize("owner", ["a b#c%41", "é@site"])
def test_the_key_file_holds_any_owners_name_through_other_edits(server, owner):
    token = server.token(owner)
    revoke_owner(server, owner)
    edit_keyring(str(server.spool / "key"), lambda it: it.with_new_key().with_revoked("0" * 16))
    assert "revoked" in refusal(server, token)


@pytest.mark.lengthy
def test_the_commands_on_a_fleet(serve, tmp_path, stack):
    first, second = folder_fleet(serve, tmp_path, 2)
    put(first.client(None), "train")
    lend = "token", "--job", "train", "--read-only", "--expires", "7d"
    (file := tmp_path / "for-bob.token").write_text(succeeded(first.ckpt(*lend, owner=None)))
    bob = {"CKPT_SERVER": second.address, "CKPT_TOKEN_FILE": str(file)}
    assert succeeded(run_ckpt("cat", "train", env=bob)) == "state"
    assert_fails(run_ckpt("rm", "train", env=bob), 5, "read-only")
    made = as_json(run_ckpt("token", "--json", env=bob))
    assert (made["job"], made["read_only"], made["admin"]) == (f"{ME}/train", True, False)
    board = succeeded(admin(first, "token", "board", "--admin", "--read-only"))
    assert get(client_of(stack, board, second), f"{ME}/train") == b"state"
    with pytest.raises(Denied, match="read-only"):
        client_of(stack, board, second).remove(f"{ME}/train")

    assert_fails(admin(first, "revoke"), 2, "--owner")
    assert_fails(admin(first, "revoke", ME), 2, "--owner")
    assert_fails(admin(first, "revoke", tmp_path / "fleet.key"), 2, "is a file", "revoke - <")
    assert made["id"] in succeeded(admin(first, "revoke", made["token"]))
    assert "revoked" in refusal(second, made["token"])
    succeeded(run_ckpt("ls", env=bob))
    assert ME in succeeded(admin(first, "revoke", "--owner", ME))
    assert_fails(run_ckpt("ls", env=bob), 5, "revoked")
    assert get(client_of(stack, first.client(None).token(), second), "train") == b"state"


@pytest.mark.lengthy
def test_a_token_can_be_written_to_the_file_that_ckpt_reads(server, proxy, tmp_path):
    (file := tmp_path / "ckptserver/token").parent.mkdir()
    home = {"XDG_CONFIG_HOME": str(tmp_path)}
    for mode in (0o644, 0o600):
        with file.open("w") as out:
            file.chmod(mode)
            streams = {"capture_output": False, "stdout": out, "stderr": subprocess.PIPE}
            made = server.ckpt("token", owner=None, env=home, **streams)
        assert (made.returncode, "chmod 600" in made.stderr) == (0, mode == 0o644)
    succeeded(server.ckpt("ls", owner=None, env=home, via=proxy(server)))
    file.write_text("")
    assert_fails(server.ckpt("ls", owner=None, env=home), 5, "does not hold a token")
