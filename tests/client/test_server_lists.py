"""Servers that are away, lists of servers, and which server a retry goes to."""

import socket
import threading

import pytest

from ckptserver import CheckpointError, Client, Invalid, NotFound, Unavailable
from ckptserver.client.net import retry
from ckptserver.daemon.auth.handshake import Greeter
from tests.support.commands import running
from tests.support.fleet.fixtures import bucket, engine, join, own_cloud, shared_key  # noqa: F401
from tests.support.proxy import DOWN, UP, Fault
from tests.support.servers import BIN
from tests.support.trees import MIB, contents, noise


@pytest.fixture
def listing(stack):
    """A client of these servers, which keeps its `warnings`."""

    def listing(*servers, token=None, timeout=20):
        text, warnings = ",".join(getattr(each, "address", each) for each in servers), []
        client = Client(text, token=token, timeout=timeout, on_warning=warnings.append)
        client.warnings = warnings
        return stack.enter_context(client)

    return listing


@pytest.fixture
def frozen():
    """The address of a port that takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as sock:
        yield f"127.0.0.1:{sock.getsockname()[1]}"


@pytest.fixture
def fleet(join):  # noqa: F811
    return join(), join()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(retry, "_WARN_AFTER", 0.05)


class Heard(Exception):
    pass


def raise_heard(text):
    raise Heard(text)


@pytest.mark.lengthy
def test_a_command_says_that_there_is_no_server_and_goes_on_trying(server):
    env = server.env()
    server.stop()
    with running([BIN / "ckpt", "ls", "-q"], env) as process:
        line = process.stderr.readline()
        assert line.startswith(f"ckpt: warning: cannot reach the server {server.address}")
        server.start()
        assert (process.wait(60), process.stderr.read()) == (0, "")


def test_an_outage_is_warned_of_once(impatient, listing, nowhere):
    client = listing(nowhere, timeout=0.4)
    with pytest.raises(Unavailable):
        client.status()
    assert len(client.warnings) == 1


def test_a_frozen_server_is_warned_of(impatient, frozen):
    with pytest.raises(Heard, match=f"{frozen} does not answer"):
        Client(frozen, on_warning=raise_heard).status()


def test_a_resolver_that_hangs_is_warned_of(impatient, monkeypatch, stack):
    stack.callback((over := threading.Event()).set)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: over.wait() and [])
    with pytest.raises(Heard, match="has not resolved"):
        Client("localhost:1", on_warning=raise_heard).status()


def test_a_spool_cannot_say_none_for_a_server_that_is_down(listing, server, nowhere, target):
    client = listing(nowhere, server, timeout=0)
    calls = (
        client.jobs,
        lambda: client.restore("sim", target),
        lambda: client.start("sim"),
        lambda: client.list("sim"),  # the job exists by now, and is empty
        lambda: client.remove("other"),
    )
    for call in calls:
        with pytest.raises(Unavailable, match=f"{nowhere} does not answer, and may have"):
            call()


def test_a_start_waits_for_the_server_that_may_have_its_checkpoint(impatient, serve, tree):
    full, empty = serve(), serve()
    full.client(None).store("sim", tree({"a": "1"}))
    full.stop()
    both = f"{full.address},{empty.address}"
    client = Client(both, on_warning=lambda _: full.start())
    with client, pytest.raises(Invalid, match="different checkpoints"):
        client.start("sim")


def test_a_store_or_resume_on_one_of_two_spools_is_warned_of(listing, serve, tree, target):
    servers = serve(), serve()
    storing, resuming = listing(*servers), listing(*servers)
    storing.store("sim", tree({"a": "1"}))
    resuming.restore("sim", target)
    resuming.start("sim")
    for client in (storing, resuming):
        assert ["hold different checkpoints" in each for each in client.warnings] == [True]


def test_two_names_of_one_spool_may_say_none(listing, server, proxy):
    client = listing(proxy(server), server, token=server.token())
    assert (client.start("sim").resume_from, client.warnings) == (None, [])


def test_the_last_server_of_a_fleet_may_say_none(listing, fleet, nowhere):
    client = listing(nowhere, fleet[0])
    assert (client.jobs(), client.start("sim").resume_from, client.warnings) == ([], None, [])


def test_servers_that_do_not_say_so_show_a_fleet_by_agreeing(listing, fleet, nowhere, monkeypatch):
    hello = Greeter._hello
    monkeypatch.setattr(Greeter, "_hello", lambda *call: hello(*call) | {"shared": None})
    with pytest.raises(NotFound):
        listing(nowhere, *fleet).list("sim")
    with pytest.raises(Unavailable):
        listing(nowhere, fleet[0], timeout=0).list("sim")


@pytest.mark.parametrize("action", ["reset", "flip"])
def test_a_streams_retry_goes_to_its_own_server(listing, fleet, proxy, target, action):
    home, other = fleet
    client = listing(proxy(home, Fault(UP, action, after=36 * MIB)), other, token=home.token())
    data = noise(MIB) * 40
    with client.upload("sim") as upload, upload.open("a") as file:
        file.write(data)
    assert other.transfers() == []
    client.restore("sim", target)
    assert contents(target) == {"a": data}


def test_a_stream_waits_for_its_server_through_a_restart(listing, fleet):
    (home, other), retries = fleet, []

    def start_at_the_third(progress):
        retries.extend([progress] * (progress.phase == "retrying"))
        if progress.phase == "retrying" and len(retries) == 3:
            home.start()

    client = listing(home, other, token=home.token())
    with client.upload("sim", progress=start_at_the_third) as upload, upload.open("a") as file:
        file.write(noise(MIB) * 34)
        home.stop()
    assert (upload.result.bytes, other.transfers()) == (34 * MIB, [])


def test_a_store_leaves_a_server_that_keeps_breaking(listing, fleet, proxy, tree):
    breaking = proxy(fleet[0], *(Fault(UP, at="store") for _ in range(50)))
    client = listing(breaking, fleet[1], token=fleet[0].token())
    assert client.store("sim", tree({"a": noise(MIB)})).number == 1
    assert len(fleet[1].transfers(1)) == 1


def test_bad_digests_do_not_end_a_transfer_that_gains_ground(server, proxy, tree, target):
    files = {"a": noise(6 * MIB)}

    def over(direction, after):
        faults = [Fault(direction, "flip", after=after) for _ in range(4)]
        return server.client(via=proxy(server, *faults))

    assert over(UP, MIB + 9).store("sim", tree(files)).number == 1
    over(DOWN, MIB + 9).restore("sim", target)
    assert contents(target) == files
    assert [each.get("cause") for each in server.transfers(10)].count("bad-digest") == 8
    with pytest.raises(CheckpointError) as caught:
        over(DOWN, 9).restore("sim", target / "again")
    assert caught.value.code == "bad-digest"
