"""Honest but unusual uses that must neither lose data nor claim a false success."""

import errno
import io
import os
import signal
import socket
import struct
import subprocess
import time

import pytest
import trio

from ckptserver import AsyncClient, CheckpointError, Denied, Invalid, Superseded
from ckptserver.client import sources
from ckptserver.server.channel import Channel
from ckptserver.service.transfer import Ended
from tests.support.proxy import DOWN, UP, Fault, Proxy
from tests.support.servers import BIN, eventually
from tests.support.trees import MIB, contents, noise
from tests.support.wire import logged_in


def test_an_upload_whose_fsync_failed_is_not_kept_for_a_retry(server, monkeypatch):
    real, failed = os.fsync, []

    def fsync(fd):
        if os.readlink(f"/proc/self/fd/{fd}").endswith("/small10"):
            failed.append(fd)
            raise OSError(errno.EIO, "Input/output error")
        real(fd)

    monkeypatch.setattr(os, "fsync", fsync)
    with logged_in(server) as peer:
        peer.begin_store("sim")
        for index in range(40):
            peer.send_file(f"small{index}", b"data")
        peer.send_file("large", noise(2 * MIB))
        eventually(lambda: failed)
    server.transfers(1)
    assert not os.listdir(server.spool / "uploads")


def test_a_retry_stays_in_its_run_even_if_it_never_heard_of_it(server, client, tree):
    client.start("sim")

    def replace_the_run(progress):
        if progress.phase == "retrying":
            client.start("sim")

    with Proxy(server, Fault(UP, at="commit")) as proxy, logged_in(server) as peer:
        upload = os.urandom(16).hex()
        peer.send("store", job="sim", upload=upload)
        peer.send_file("state", b"of run 1")
        peer.socket.close()
        server.transfers(1)
        client.start("sim")
        with logged_in(server) as again:
            assert again.begin_store("sim", upload=upload)["code"] == "superseded"
        with pytest.raises(Superseded):
            server.client(via=proxy).store("sim", tree({"a": "a"}), progress=replace_the_run)


def test_a_link_alone_is_refused_since_its_data_would_be_left_behind(
    server, client, tree, tmp_path
):
    (tmp_path / "state").symlink_to(tree({"data": "real"}))
    with pytest.raises(Invalid, match="only the link would be stored"):
        client.store("sim", tmp_path / "state")
    assert server.ckpt("store", "sim", "/dev/stdin", input="piped").returncode == 2
    assert client.store("sim", f"{tmp_path}/state/").bytes == 4


def test_one_inode_number_on_two_devices_is_two_files(client, tree, monkeypatch):
    describe, devices = sources.describe, iter(range(2))
    monkeypatch.setattr(
        sources, "describe", lambda *where: describe(*where)._replace(inode=(next(devices), 2))
    )
    with pytest.raises(Invalid, match="would both be stored"):
        client.store("sim", [tree({"f": "1"}) + "/f", tree({"f": "2"}) + "/f"])


def test_a_file_with_more_content_than_size_is_not_stored_empty(client):
    with pytest.raises(CheckpointError, match="/proc/version changed"):
        client.store("sim", "/proc/version")


def test_a_file_left_open_fails_the_upload(client):
    def leave_open():
        with client.upload("sim") as upload:
            text = io.TextIOWrapper(upload.open("state.json"))
            text.write('{"step": 7}')

    with pytest.raises(Invalid, match=r"close state\.json"):
        leave_open()
    assert client.jobs() == []


@pytest.mark.parametrize("command", ["exec sleep 60", "exec sleep 60 >&-"])
def test_the_deadline_holds_while_a_command_hangs(server, client, command):
    stream = ("--name", "dump", "--from-command", "--deadline", "1s")
    result = server.ckpt("store", "sim", *stream, "--", "sh", "-c", command, timeout=30)
    assert (result.returncode, "deadline" in result.stderr) == (4, True)
    assert client.jobs() == []


async def test_a_read_that_was_cancelled_cannot_go_on_from_the_wrong_place(server, client, tree):
    client.store("sim", tree({"image": noise(20 * MIB)}))
    stall = Fault(DOWN, "stall", after=18 * MIB)
    with Proxy(server, stall) as proxy:
        async with (
            AsyncClient(proxy.address, token=server.token()) as reader,
            reader.checkpoint("sim") as saved,
            saved.open("image") as file,
        ):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(file.read, 20 * MIB)
                await trio.to_thread.run_sync(stall.struck.wait)
                nursery.cancel_scope.cancel()
            with pytest.raises(Invalid, match="open it again"):
                await file.read(MIB)


def test_a_job_that_was_suspended_past_both_timeouts_goes_on(serve, tree):
    server, stall = serve("--idle-timeout", "1s"), Fault(UP, "stall", after=MIB)
    with Proxy(server, stall) as proxy:
        command = [BIN / "ckpt", "store", "sim", tree({"image": noise(2 * MIB)}), "-q"]
        env = os.environ | server.env(via=proxy) | {"CKPT_TIMEOUT": "3s"}
        with subprocess.Popen(command, env=env) as job:
            assert stall.struck.wait(30)
            job.send_signal(signal.SIGSTOP)
            time.sleep(3.5)
            job.send_signal(signal.SIGCONT)
    assert job.returncode == 0


def test_a_restore_cut_by_a_shutdown_counts_only_what_arrived(server, client, tree):
    client.store("sim", tree({"image": noise(16 * MIB)}))
    with logged_in(server) as peer:
        peer.call("restore", job="sim")
        peer.receive()
        peer.send("read", ranges=[["image", 0, 16 * MIB]])
        eventually(lambda: server.metric("ckptserver_transfers_slow"))
        server.stop()
    line = server.transfers(2)[1]
    assert (line["cause"], line["bytes"] < MIB) == ("shutdown", True)


@pytest.mark.parametrize("name", ["CKPT_TOKEN", "CKPT_TOKEN_FILE"])
def test_an_empty_token_variable_is_not_taken_for_the_local_user(server, name):
    result = server.ckpt("restore", "sim", owner=None, env={name: ""})
    assert (result.returncode, f"{name} is set but empty" in result.stderr) == (5, True)


def test_a_target_that_does_not_exist_may_end_in_a_dot(client, tree, target):
    client.store("sim", tree({"a": "a"}))
    client.restore("sim", f"{target}/.")
    assert contents(target) == {"a": b"a"}


@pytest.mark.parametrize(("named", "job"), [("sim", "alice/sim"), ("alice/sim", "sim")])
def test_a_run_holds_however_its_job_is_spelt(client, tree, monkeypatch, named, job):
    client.start("sim")
    client.start("sim")
    monkeypatch.setenv("CKPT_RUN", "1")
    monkeypatch.setenv("CKPT_JOB", named)
    with pytest.raises(Superseded):
        client.store(job, tree({"a": "a"}))


def test_a_commit_repeated_after_its_pruning_does_not_come_back_as_the_newest(server, client, tree):
    upload = os.urandom(16).hex()
    with logged_in(server) as peer:
        peer.begin_store("sim", upload=upload)
        peer.call("commit", files=0, bytes=0)
        for _ in range(2):
            client.store("sim", tree({"a": "newer"}))
        assert peer.begin_store("sim", upload=upload)["number"] == 1
    assert [each.number for each in client.list("sim")] == [2, 3]


def test_a_hopeless_store_costs_nobody_a_broken_upload(server):
    with logged_in(server, "bob") as bob:
        bob.begin_store("sim")
        bob.send_file("image", noise(MIB))
    server.transfers(1)
    status = server.client().status()
    with logged_in(server) as alice:
        assert alice.begin_store("sim", size=status["total_bytes"] - 1)["code"] == "no-space"
    assert len(os.listdir(server.spool / "uploads")) == 1


def test_resuming_under_new_names_cannot_outgrow_the_quota(serve):
    server, upload, answers = serve("--quota", "2M"), os.urandom(16).hex(), []
    for index in range(3):
        with logged_in(server) as peer:
            answers.append(peer.begin_store("sim", upload=upload, size=2 * MIB)["type"])
            if answers[-1] == "ready":
                if index:
                    peer.receive()
                peer.send_file(f"name{index}", noise(2 * MIB))
        server.transfers(index + 1)
    assert answers == ["ready", "ready", "error"]


def test_every_token_on_standard_input_is_revoked(server):
    given = [server.token(), server.token("bob")]
    command = [BIN / "ckptserver", "revoke", "-", "--spool", server.spool]
    subprocess.run(command, input="\n".join(given), text=True, check=True, capture_output=True)
    for token in given:
        with pytest.raises(Denied, match="revoked"):
            server.client(token=token).status()


async def test_a_reset_that_a_notice_met_first_is_still_called_a_reset():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        peer = socket.create_connection(listener.getsockname())
        channel = Channel(listener.accept()[0], idle_timeout=20)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    peer.close()
    await channel.wait(writable=False)
    assert not channel.post(b"notice")
    with pytest.raises(Ended) as ending:
        await channel.header()
    channel.close()
    assert ending.value.cause == "peer-reset"
