"""The release never takes a limited token for a full one, and never retries what is cancelled."""

import os
import subprocess
import time

import pytest

from ckptserver import CheckpointError, Client, Denied
from ckptserver.protocol import tokens
from tests.support import wire
from tests.support.commands import ended, running
from tests.support.programs import hear_line
from tests.support.proxy import DOWN, UP, Fault
from tests.support.servers import eventually
from tests.support.sites import client_of
from tests.support.spools import get, put, states
from tests.support.trees import MIB
from tests.system.compat.versions import CHECKOUT, Daemon

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

LIMITS = [{"read_only": True}, {"job": "sim"}, {"expires": "1h"}, {"job": "sim", "read_only": True}]


def environment(place, token):
    return {"CKPT_SERVER": place.address, "CKPT_TOKEN": token}


def test_the_releases_server_refuses_every_limited_token(release, tmp_path, stack):
    with Daemon(CHECKOUT, spool := tmp_path / "spool") as new:
        local = client_of(stack, None, new)
        whole, issued = local.token(), new.admin("token", "alice")
        limited = [new.admin("token", "alice", "--read-only")]
        for client in (local, client_of(stack, issued, new)):
            limited += [client.token(**limits) for limits in LIMITS]
        for token in limited:
            client_of(stack, token, new).status()
    with Daemon(release, spool) as old:
        for token in limited:
            with wire.Peer(old) as peer:
                assert peer.log_in(token)["code"] == "denied"
            with pytest.raises(Denied, match="too old"):
                put(client_of(stack, token, old))
            # Nor does its signature pass for that of its parent.
            own = tokens.parse_token(token, "a test")
            parent = own._replace(claims=tokens.parse_claims(own.claims).parent)
            with wire.Peer(old) as peer:
                assert peer.log_in(parent.reveal())["code"] == "denied"
        release.run("ckpt", "start", "sim", env=environment(old, limited[0]), status=5)
        assert [put(client_of(stack, token, old)) for token in (whole, issued)] == [1, 1]
        client = client_of(stack, None, old)
        for call in (client.token, client.transfers, lambda: client.cancel("0" * 12)):
            with pytest.raises(CheckpointError, match=r"lacks (tokens|transfers); upgrade it"):
                call()


def test_the_releases_tokens_work_and_can_be_narrowed_and_revoked(release, tmp_path, stack):
    with Daemon(release, spool := tmp_path / "spool") as old:
        made = [
            old.admin("token", "alice", *flags) for flags in ([], ["--job", "sim"], ["--admin"])
        ]
    with Daemon(CHECKOUT, spool) as new:
        for token in made:
            put(client := client_of(stack, token, new))
            lent = environment(new, client.token(job="sim", read_only=True))
            assert release.run("ckpt", "cat", "sim", env=lent) == "state"
            release.run("ckpt", "start", "sim", env=lent, status=5)
        release.run("ckpt", "doctor", env=lent)
        new.admin("revoke", "--owner", "alice")
        for token in (*made, lent["CKPT_TOKEN"]):
            with pytest.raises(Denied, match="revoked"):
                get(client_of(stack, token, new))
    # Going back must not bring them to life again.
    with pytest.raises(AssertionError, match="is neither"), Daemon(release, spool):
        pass


def test_a_limited_token_passes_over_the_releases_server_in_a_list(release, tmp_path, stack):
    with (
        Daemon(CHECKOUT, tmp_path / "new") as new,
        Daemon(release, tmp_path / "old", "--key-file", tmp_path / "new/key") as old,
    ):
        token = Client(new.address, token=new.admin("token", "alice")).token(job="sim")
        assert client_of(stack, token, old, new).status()["only_job"] == "alice/sim"


@pytest.fixture
def released(release, server, stack):
    """Starts the release's `ckpt` against the checkout's server, with a spare way to it."""

    def start(way, *arguments, **options):
        env = release.environment(server.env() | {"CKPT_SERVER": f"{way.address},{server.address}"})
        return stack.enter_context(running([release.bin / "ckpt", *arguments], env, **options))

    return start


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_the_releases_client_does_not_retry(released, server, client, proxy, tmp_path, direction):
    put(client, content=os.urandom(48 * MIB))
    (file := tmp_path / "big").write_bytes(os.urandom(48 * MIB))
    way = proxy(server, stall := Fault(direction, "stall", after=MIB))
    arguments = ["store", "sim", file] if direction == UP else ["restore", "sim", "--to", "out"]
    process = released(way, *arguments, cwd=tmp_path)
    assert stall.struck.wait(30)
    client.cancel(client.transfers()[0].id)
    time.sleep(2.5)  # longer than the server waits after any other error
    stall.release.set()
    result = ended(process)
    assert (result.returncode, "was cancelled by alice" in result.stderr) == (1, True)
    assert [each.get("cause") for each in server.transfers()] == [None, "cancelled"]
    assert states(client) == {1: "good"}


def test_the_releases_runner_does_not_retry(released, server, client, tmp_path, monkeypatch):
    script = "seq 99999 > new; mv new state; until [ -e ../go ]; do sleep 0.05; done"
    run = "run", "sim", "--dir", tmp_path / "work", "--watch", "state", "--", "sh", "-c", script
    with monkeypatch.context() as patch:
        patch.setattr(server.daemon.service.transfers._queues["store"], "_slots", 0)
        process = released(server, *run, stdin=subprocess.DEVNULL)
        (seen,) = eventually(lambda: [it for it in client.transfers() if it.state == "queued"])
        client.cancel(seen.id)
    hear_line(process, "the store of alice/sim was cancelled by alice")
    time.sleep(2)  # longer than its pause before another try
    assert states(client) == {}
    (tmp_path / "go").touch()
    assert ended(process).returncode == 0
    assert states(client) == {1: "good"}
