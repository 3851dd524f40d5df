"""`ckpt cp`."""

import os
import signal
import threading
from pathlib import Path

import pytest
import trio

from ckptserver import (
    AsyncClient,
    CheckpointError,
    Damaged,
    Denied,
    Incompatible,
    Invalid,
    NoSpace,
    NotFound,
    Superseded,
)
from ckptserver.daemon.native.handlers import HANDLERS
from ckptserver.service.transfer import feed
from ckptserver.service.transfer.record import Ended
from tests.support.commands import BIN, assert_fails, ended, running, succeeded
from tests.support.proxy import DOWN, Fault
from tests.support.servers import eventually
from tests.support.sites import client_of, folder_fleet
from tests.support.spools import fill, get, put, states, stored_file
from tests.support.trees import MIB, contents, flip_bit, noise, snapshot


@pytest.fixture(params=["spool", pytest.param("fleet", marks=pytest.mark.lengthy)])
def servers(request, serve, tmp_path):
    """Two that have the same jobs."""
    if request.param == "spool":
        return [serve()] * 2
    flags = ["--remote", f"file://{tmp_path}/bucket", "--key-file", tmp_path / "spool/key"]
    both = [serve(*flags), serve(*flags)]
    (both[1].spool / "key").symlink_to(both[0].spool / "key")
    return both


def put_parts(client, job, text, count=3):
    for part in range(count):
        put(
            client,
            job,
            b"%s%d" % (text, part),
            part=(part, count),
            label="step",
            meta={"p": str(part)},
        )


def parts_of(client, job, count=3):
    return [get(client, job, part=part) for part in range(count)]


class Pause:
    """Holds copies up before they read their `nth` part, until `go` is set."""

    def __init__(self, monkeypatch, nth):
        self.reached, self.go, real, calls = (
            threading.Event(),
            threading.Event(),
            feed._contents,
            [],
        )

        def contents(source):
            calls.append(source)
            if len(calls) == nth:
                self.reached.set()
                assert self.go.wait(20)
            yield from real(source)

        monkeypatch.setattr(feed, "_contents", contents)


def is_asleep(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "S"


def in_thread(call):
    def run():
        try:
            outcome.append(call())
        except CheckpointError as error:
            outcome.append(error)

    outcome = []
    threading.Thread(target=run).start()
    return lambda: eventually(lambda: outcome)[0]


def test_a_copy_is_the_same_and_outlives_its_source(servers, tree, tmp_path, target):
    sparse = noise(MIB) + bytes(2 * MIB) + noise(MIB + 5, 1)
    source = tree({"a/b": "text", "empty": "", "sparse": sparse, "small zeros": bytes(9)})
    os.symlink("a/b", f"{source}/link")
    os.chmod(f"{source}/a/b", 0o751)
    one, other = (each.client() for each in servers)
    one.store("sim", source, label="step-7", meta={"loss": "0.1"}, pin="best")
    copied = other.copy("sim", "fork", progress=(seen := []).append)
    assert (copied.job, copied.number, copied.label) == ("alice/fork", 1, "step-7")
    assert (copied.files, copied.bytes, copied.bytes_transferred) == (5, len(sparse) + 13, 0)
    assert seen[0].total == copied.bytes
    one.remove("sim")
    one.restore("fork", target)
    assert snapshot(target) == snapshot(tmp_path / "source0")
    [info] = one.verify("fork")
    assert (info.state, info.pins) == ("good", [])
    assert info.meta == {"loss": "0.1", "ckpt.copied-from": "1 alice/sim"}
    assert one.jobs()[0].bytes < 3 * MIB


@pytest.mark.lengthy
def test_a_copy_of_many_files_and_large_ones_is_whole(servers, tree, target):
    files = {f"{index}": noise(index * 37, index) for index in range(400)}
    files |= {f"{index}x": noise(9 * MIB + index, index) for index in (1, 200, 399)}
    one, other = (each.client() for each in servers)
    one.store("sim", tree(files))
    other.copy("sim", "fork")
    one.restore("fork", target)
    assert contents(target) == files


def test_parts_are_copied_as_parts(servers):
    one, other = (each.client() for each in servers)
    put_parts(one, "sim", b"x")
    assert other.copy("sim", "fork").bytes == 6
    assert parts_of(one, "fork") == [b"x0", b"x1", b"x2"]
    with one.checkpoint("fork", part=2) as saved:
        assert (saved.parts, saved.meta["p"]) == (3, "2")


@pytest.mark.lengthy
def test_the_command_takes_a_number_or_a_pin_and_is_on_record(server, client):
    put(client, content=b"best", pin="best")
    fill(client, 2)
    said = succeeded(server.ckpt("cp", "sim", "a", "--pin", "best"))
    assert said == "copied sim to checkpoint 1 of alice/a: 1 file, 4 B\n"
    client.copy("sim", "b", number=2)
    assert [get(client, job) for job in "ab"] == [b"best", b"2"]
    assert not stored_file(server, 1, job="alice/a").samefile(stored_file(server, 1))
    assert_fails(server.ckpt("cp", "sim", "a"), 2, "alice/a exists", "--force")
    assert_fails(server.ckpt("cp", "sim", "."), 2, "is no job", "ckpt restore")

    line = server.transfers()[3]
    assert (line["kind"], line["job"], line["source"], line["source_number"]) == (
        *("R S", "alice/a", "alice/sim", "1"),
    )
    [run] = client.history("a")
    assert (run.checkpoints, run.ending) == ([1], "copied")
    events = [each for each in client.history("sim")[0].events if each["event"] == "copy"]
    assert [(each["number"], each["target"]) for each in events] == [(1, "alice/a"), (2, "alice/b")]


def test_what_is_missing_or_wrong_makes_no_job(client):
    put(client)
    for source, how in [("none", {}), ("sim", {"number": 9}), ("sim", {"pin": "best"})]:
        with pytest.raises(NotFound):
            client.copy(source, "fork", **how)
    for source, how in [("", {}), ("/sim", {}), ("sim", {"number": 1, "pin": "best"})]:
        with pytest.raises(Invalid):
            client.copy(source, "fork", **how)
    assert [each.job for each in client.jobs()] == ["alice/sim"]


def test_only_force_disturbs_a_job_and_its_run_is_then_told(client):
    put(client, content=b"copy")
    run = client.start("busy")
    with pytest.raises(Invalid, match="stops any run"):
        client.copy("sim", "busy")
    put(client, "busy", run=run.number)
    assert client.copy("sim", "busy", force=True).number == 2
    with pytest.raises(Superseded):
        put(client, "busy", run=run.number)
    client.finish("busy")
    assert client.copy("sim", "busy", force=True).number == 3
    assert get(client, "busy") == b"copy"


def test_a_copy_that_cannot_fit_fences_no_run(serve):
    client = serve("--quota", "150KiB").client()
    put(client, content=noise(100 << 10))
    run = client.start("busy")
    with pytest.raises(NoSpace, match="quota"):
        client.copy("sim", "busy", force=True)
    assert put(client, "busy", run=run.number) == 1


@pytest.mark.lengthy
def test_a_colleague_needs_a_token_for_the_source_and_pays_for_the_copy(serve, tmp_path):
    server = serve("--quotas", "alice=110KiB")
    alice, bob = server.client(), server.client("bob")
    put(alice, content=(data := noise(100 << 10)))
    put(alice, "other")
    token = tmp_path / "token"
    token.write_text(succeeded(server.ckpt("token", "--job", "sim", "--read-only")))
    for source, job, file in [
        ("alice/sim", "mine", None),
        ("alice/other", "mine", token),
        ("alice/sim", "alice/sim", token),
    ]:
        with pytest.raises(Denied):
            bob.copy(source, job, from_token_file=file, force=True)
    with pytest.raises(Denied):
        server.client(token=token.read_text()).copy("sim", "sim", force=True)
    assert bob.copy("alice/sim", "mine", from_token_file=token).job == "bob/mine"
    assert get(bob, "mine") == data
    assert [each["event"] for each in alice.history("sim")[0].events] == ["store"]
    assert {"user": "bob", "source": "alice/sim"}.items() <= server.transfers()[2].items()


def test_a_copy_keeps_the_platform_of_its_source(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("ckptserver.client.net.dial.this_platform", lambda: {"arch": "sparc"})
        put(server.client())
    (client := server.client()).copy("sim", "fork")
    with pytest.raises(Incompatible, match="sparc"):
        get(client, "fork", require=["arch"])


@pytest.mark.parametrize("harm", [flip_bit, os.remove, lambda path: os.truncate(path, 5)])
@pytest.mark.lengthy
def test_damage_is_marked_and_never_copied(server, client, harm):
    put(client, content=b"older")
    put(client, content=noise(MIB + 9))
    harm(stored_file(server, 2))
    with pytest.raises(Damaged, match="checkpoint 2 of alice/sim"):
        client.copy("sim", "fork")
    assert (states(client), states(client, "fork")) == ({1: "good", 2: "damaged"}, {})
    server.client(on_warning=(warnings := []).append).copy("sim", "fork")
    assert (get(client, "fork"), len(warnings)) == (b"older", 1)
    assert [run.ending for run in client.history("fork")] == ["failed", "copied"]


def test_a_retry_after_a_lost_answer_copies_nothing_even_if_the_source_has_gone(servers, proxy):
    put_parts(client := servers[0].client(), "sim", b"x")
    between = servers[1].client(via=proxy(servers[1], Fault(DOWN, at="ok")))
    copied = between.copy("sim", "fork", progress=lambda p: p.error and client.remove("sim"))
    assert [each.job for each in client.jobs()] == ["alice/fork"]
    assert (copied.number, states(client, "fork")) == (1, {1: "good"})


@pytest.mark.lengthy
def test_a_copy_keeps_to_its_checkpoint_through_a_restart(server, client, monkeypatch):
    put_parts(client, "sim", b"x")
    pause = Pause(monkeypatch, nth=2)
    result = in_thread(lambda: server.client().copy("sim", "fork"))
    assert pause.reached.wait(20)
    put_parts(client, "sim", b"y")
    in_thread(lambda: eventually(server.daemon.cut_off.is_set) and pause.go.set())
    server.restart()
    assert result().number == 1
    assert parts_of(client, "fork") == [b"x0", b"x1", b"x2"]


@pytest.mark.lengthy
def test_the_parts_of_two_copies_never_mix(server, client, monkeypatch):
    put_parts(client, "x", b"x")
    put_parts(client, "y", b"y")
    pause = Pause(monkeypatch, nth=3)
    first = in_thread(lambda: server.client().copy("x", "fork"))
    assert pause.reached.wait(20)
    client.copy("y", "fork")
    pause.go.set()
    assert isinstance(first(), Superseded)
    assert (states(client, "fork"), parts_of(client, "fork")) == (
        {1: "good"},
        [b"y0", b"y1", b"y2"],
    )


@pytest.mark.lengthy
def test_a_copy_waits_for_a_slot_and_survives_pruning(serve, monkeypatch):
    server = serve("--max-stores", "1", "--keep", "1")
    put(client := server.client(), content=(data := noise(MIB)))
    pause, seen = Pause(monkeypatch, nth=1), []
    first = in_thread(lambda: server.client().copy("sim", "a"))
    assert pause.reached.wait(20)
    second = in_thread(lambda: server.client().copy("sim", "b", progress=seen.append))
    eventually(lambda: "queued" in [each.phase for each in seen])
    client.remove("sim")
    pause.go.set()
    assert (first().number, second().number) == (1, 1)
    assert get(client, "b") == data


@pytest.mark.lengthy
def test_a_cancelled_copy_is_not_tried_again_and_leaves_no_checkpoint(server, client, monkeypatch):
    put_parts(client, "sim", b"x")
    pause = Pause(monkeypatch, nth=2)
    result = in_thread(lambda: server.client().copy("sim", "fork"))
    assert pause.reached.wait(20)
    [transfer] = client.transfers()
    cancelled = in_thread(lambda: server.client().cancel(transfer.id))
    eventually(lambda: client.transfers()[0].state == "cancelled")
    pause.go.set()
    assert not isinstance(cancelled(), CheckpointError)
    assert (result().code, states(client, "fork")) == ("cancelled", {})


@pytest.mark.lengthy
def test_a_cancel_is_the_cause_even_if_the_client_has_heard_and_gone_first(
    server, client, monkeypatch
):
    put(client)
    reached, gone = threading.Event(), threading.Event()

    async def busy(self, incoming):
        reached.set()
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(gone.wait, 20)
        raise Ended("peer-reset")

    monkeypatch.setattr(feed.Feed, "receive", busy)
    result = in_thread(lambda: server.client().copy("sim", "fork"))
    assert reached.wait(20)
    client.cancel(client.transfers()[0].id)
    assert result().code == "cancelled"
    gone.set()
    assert server.transfers(2)[1]["cause"] == "cancelled"
    assert eventually(lambda: client.history("fork")[0].ending) == "failed"


@pytest.mark.lengthy
def test_ctrl_c_ends_the_copy_and_its_run(servers, monkeypatch):
    put(client := servers[0].client())
    pause, copier = Pause(monkeypatch, nth=1), servers[1]
    monkeypatch.setattr(feed, "_REPORT_SECONDS", 0)
    with running([BIN / "ckpt", "cp", "sim", "fork"], copier.env()) as copying:
        assert pause.reached.wait(20)
        eventually(lambda: is_asleep(copying.pid))  # so it has read all that it was told
        copying.send_signal(signal.SIGINT)
        assert ended(copying).returncode == 130
    pause.go.set()
    [failed] = eventually(lambda: [each for each in copier.transfers() if "cause" in each])
    assert failed["cause"] == "cancelled"
    assert eventually(lambda: client.history("fork")[0].ending) == "interrupted"
    assert states(client, "fork") == {}
    assert client.copy("sim", "fork").number == 1


@pytest.mark.lengthy
def test_another_server_of_a_fleet_completes_a_copy(serve, stack, tmp_path, monkeypatch):
    first, second = folder_fleet(serve, tmp_path, 2)
    put_parts(client := second.client(), "sim", b"x")
    pause = Pause(monkeypatch, nth=2)
    result = in_thread(lambda: client_of(stack, first.token(), first, second).copy("sim", "fork"))
    assert pause.reached.wait(20)
    put_parts(client, "sim", b"y")
    [busy] = [each for each in (first, second) if each.client().transfers()]
    client = (second if busy is first else first).client()
    in_thread(lambda: eventually(busy.daemon.cut_off.is_set) and pause.go.set())
    busy.stop()
    assert result().number == 1
    assert parts_of(client, "fork") == [b"x0", b"x1", b"x2"]
    assert [run.ending for run in client.history("fork")] == ["copied"]


def test_a_server_that_cannot_copy_says_what_to_do(client, monkeypatch):
    monkeypatch.delitem(HANDLERS, "copy")
    with pytest.raises(CheckpointError, match=r"too old to copy.*ckpt restore") as refusal:
        client.copy("sim", "fork")
    assert refusal.value.code == "unsupported"


async def test_the_async_client_copies(server, client):
    put(client)
    async with AsyncClient(server.address, token=server.token()) as other:
        assert (await other.copy("sim", "fork")).number == 1
