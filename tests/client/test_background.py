"""Uploads that are sent while the program goes on."""

import argparse
import io
import os
import pickle
import signal
import subprocess
import sys
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptserver import CheckpointError, Invalid, NoSpace, Superseded, Unavailable
from ckptserver.client.net import connection
from ckptserver.client.store import saves
from tests.support.proxy import DOWN, UP, Fault
from tests.support.servers import ProcessServer, ThreadServer, eventually
from tests.support.spools import get, put
from tests.support.trees import MIB, noise

TOO_LARGE = noise(3 * MIB)


def hand_over(client, content=b"state", job="sim", **options):
    with client.upload(job, background=True, **options) as upload, upload.open("data") as file:
        file.write(content)
    return upload


def stalled(server, proxy, count=1):
    """A client whose first stores stand still until their faults are released."""
    faults = [Fault(UP, "stall", at="commit") for _ in range(count)]
    return server.client(via=proxy(server, *faults)), *faults


@pytest.fixture
def cramped(serve):
    return serve("--quota", "2MiB")


def test_the_block_ends_before_the_save_does_and_later_changes_do_not_reach_it(
    server, client, proxy
):
    slow, fault = stalled(server, proxy)
    state = bytearray(noise(2 * MIB + 5))
    upload = hand_over(slow, state, label="one")
    state[:] = bytes(len(state))
    with pytest.raises(TimeoutError, match="save one of sim is still under way"):
        upload.wait(timeout=0.01)
    assert upload.result is None
    fault.release.set()
    assert upload.wait() is upload.result
    assert (upload.result.number, upload.result.label) == (1, "one")
    assert get(client) == noise(2 * MIB + 5)


def test_zipfile_writes_and_reads_back_beside_another_open_file(client):
    upload = client.upload("sim", background=True)
    with upload, upload.open("a/b.zip") as file, upload.open("a/list") as other:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("big", noise(2 * MIB))
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr("small", archive.read("big")[:9])
        pickle.dump([1], other)
    upload.wait()
    with client.checkpoint("sim") as saved, zipfile.ZipFile(saved.open("a/b.zip")) as archive:
        assert (archive.read("big"), archive.read("small")) == (noise(2 * MIB), noise(2 * MIB)[:9])
        assert pickle.load(saved.open("a/list")) == [1]


PLACES = st.builds(
    lambda half, off: max(half * MIB // 2 + off, 0), st.integers(0, 6), st.integers(-2, 2)
)
STEPS = st.lists(
    st.tuples(st.sampled_from(["seek", "write", "truncate", "read"]), PLACES), max_size=7
)


@pytest.mark.lengthy
def test_a_file_in_used_memory_behaves_as_one_on_a_disk(client, tmp_path):
    source = noise(4 * MIB)

    @settings(max_examples=100)
    @given(STEPS)
    def check(steps):
        for block in client._stock._free[-8:]:
            block[:] = source[:MIB]
        upload = client.upload("sim", background=True, part=(0, 1), label="x")
        with upload, upload.open("data") as ours, open(tmp_path / "real", "w+b") as real:
            for name, number in steps:
                argument = source[:number] if name == "write" else number
                assert getattr(ours, name)(argument) == getattr(real, name)(argument)
                assert ours.tell() == real.tell()
        upload.wait()
        assert get(client, part=0) == (tmp_path / "real").read_bytes()

    check()


def test_memory_is_used_again_and_a_small_file_holds_no_block(client):
    for seed in range(3):
        with client.upload("sim", background=True) as upload:
            for index in range(100):
                with upload.open(f"small{index}") as file:
                    file.write(b"x")
            with upload.open("data") as file:
                file.write(noise(9 * MIB, seed))
    upload.wait()
    assert len(client._stock._free) == 16
    client.close()
    assert not client._stock._free


@pytest.mark.parametrize("way", ["background", "stream", "store"])
def test_a_later_save_waits_for_it_even_through_another_client(server, proxy, tree, way):
    fault = Fault(UP, "stall", at="commit")
    via = proxy(server, fault)
    first, second = server.client(via=via), server.client(via=via)
    hand_over(first, label="1")
    later = {
        "background": lambda **options: hand_over(second, job="alice/sim", **options).wait(),
        "stream": lambda **options: put(second, **options),
        "store": lambda **options: second.store("sim", tree({"data": b"x"}), **options),
    }[way]
    with pytest.raises(Unavailable, match="deadline"):
        later(label="overtakes", deadline=0.05)
    fault.release.set()
    later(label="2")
    assert [each.label for each in second.list("sim")] == ["1", "2"]


def test_saves_that_were_open_at_once_commit_as_they_were_handed_over(server, proxy):
    client, fault = stalled(server, proxy)
    with client.upload("sim", background=True, label="2", run=0) as outer:
        outer.open("data").close()
        hand_over(client, label="1")
    with pytest.raises(TimeoutError):
        outer.wait(0.1)
    fault.release.set()
    assert (outer.wait().number, outer.wait().label) == (2, "2")


def test_only_a_few_jobs_hold_a_copy_at_once(server, proxy):
    client, *faults = stalled(server, proxy, saves.MOST_UNDER_WAY)
    for index in range(saves.MOST_UNDER_WAY):
        hand_over(client, job=f"job{index}")
    with pytest.raises(Unavailable, match="deadline"):
        hand_over(client, deadline=0.05)
    for fault in faults:
        fault.release.set()
    assert hand_over(client).wait().number == 1


def test_an_error_is_warned_of_at_once_and_raised_by_wait_and_then_by_nothing_else(cramped):
    warnings = []
    client = cramped.client(on_warning=warnings.append)
    upload = hand_over(client, TOO_LARGE, label="big")
    assert "the background save big of sim failed" in eventually(lambda: warnings)[0]
    for _ in range(2):
        with pytest.raises(NoSpace, match="quota"):
            upload.wait()
    assert hand_over(client).wait().number == 1
    client.finish("sim")


@pytest.mark.parametrize("way", ["background", "stream", "store"])
def test_the_next_save_raises_an_unheard_error_and_is_made_all_the_same(cramped, tree, way):
    client = cramped.client()
    hand_over(client, TOO_LARGE)
    later = {
        "background": lambda: hand_over(client, b"later"),
        "stream": lambda: put(client, content=b"later"),
        "store": lambda: client.store("sim", tree({"data": b"later"})),
    }[way]
    with pytest.raises(NoSpace, match=r"save of sim failed.*a later one is"):
        later()
    client.close()
    assert get(client) == b"later"


def test_finish_and_close_raise_an_unheard_error_and_other_callers_do_not(cramped):
    client, bob = cramped.client(), cramped.client("bob")
    put(client)
    hand_over(client, TOO_LARGE)
    put(bob)
    bob.close()
    with pytest.raises(NoSpace):
        client.finish("sim")
    assert client.jobs()[0].state == "open"
    hand_over(client, TOO_LARGE)
    with pytest.raises(NoSpace):
        client.close()


def test_finish_waits_for_the_last_save(client):
    hand_over(client, noise(4 * MIB))
    assert client.finish("sim").newest == 1


def test_a_save_cannot_slip_into_a_run_that_starts_after_it_was_handed_over(server, client, proxy):
    client.start("sim")
    fault = Fault(UP, "stall", at="commit")
    upload = hand_over(server.client(via=proxy(server, fault)))
    fault.struck.wait()
    client.start("sim")
    fault.release.set()
    with pytest.raises(Superseded):
        upload.wait()


@pytest.mark.parametrize(
    "fault", [{"direction": UP, "after": MIB}, {"direction": DOWN, "at": "ok"}]
)
def test_it_commits_once_through_a_broken_connection(server, client, proxy, fault):
    upload = hand_over(server.client(via=proxy(server, Fault(**fault))), noise(3 * MIB))
    assert upload.wait().number == 1
    assert (len(client.list("sim")), get(client)) == (1, noise(3 * MIB))


@pytest.mark.lengthy
def test_it_completes_on_another_server_when_its_own_is_killed(stack, tmp_path, proxy):
    (bucket := tmp_path / "bucket").mkdir()
    flags = "--remote", f"file://{bucket}", "--no-auth"
    first = stack.enter_context(ProcessServer(tmp_path / "first", *flags))
    second = stack.enter_context(ThreadServer(tmp_path / "second", *flags))
    # Far more than a stream keeps, which could therefore not move.
    content, fault = noise(64 * MIB), Fault(UP, "stall", after=48 * MIB)
    both = argparse.Namespace(address=f"{proxy(first, fault).address},{second.address}")
    upload = hand_over(second.client(None, via=both), content)
    fault.struck.wait()
    first.stop()
    fault.release.set()
    assert upload.wait().bytes_transferred > len(content)
    assert get(second.client(None)) == content


@pytest.mark.lengthy
@pytest.mark.parametrize("part", [None, (0, 1)])
def test_a_server_that_thaws_does_not_put_an_old_step_on_top(stack, tmp_path, monkeypatch, part):
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 2)
    (bucket := tmp_path / "bucket").mkdir()
    flags = "--remote", f"file://{bucket}", "--no-auth"
    servers = [stack.enter_context(ProcessServer(tmp_path / name, *flags)) for name in "ab"]
    client = servers[0].client(
        None, argparse.Namespace(address=",".join(s.address for s in servers))
    )
    frozen = []

    def freeze(_):
        if not frozen:
            frozen.extend(s for s in servers if s.metric("ckptserver_transfers_active"))
            frozen[0].process.send_signal(signal.SIGSTOP)

    for step in range(1, 5):
        hand_over(client, b"%d" % step, part=part, label="same", pin="best", progress=freeze).wait()
    frozen[0].process.send_signal(signal.SIGCONT)
    assert frozen[0].transfers(at_least=1)[0].get("cause") == "peer-reset"
    assert get(client, part=part and 0, pin="best") == get(client, part=part and 0) == b"4"


def test_a_warnings_callback_may_save_again_and_one_for_progress_is_told_that_it_cannot(cramped):
    client = cramped.client(on_warning=lambda _: warned.append(hand_over_despite_error()))
    warned = []

    def hand_over_despite_error():
        with pytest.raises(NoSpace):
            hand_over(client, b"smaller")

    hand_over(client, TOO_LARGE)
    eventually(lambda: warned)
    client.close()
    other = cramped.client()
    with pytest.raises(Invalid, match="cannot wait for it"):
        hand_over(other, progress=lambda _: hand_over(other)).wait()
    assert get(client) == b"smaller"


def swallow_a_failed_write(upload):
    with pytest.raises(ZeroDivisionError), upload.open("data") as file:
        file.write(b"%d" % (1 // 0))


@pytest.mark.parametrize(
    ("mistake", "options", "words"),
    [
        (lambda upload: upload.open("data"), {}, "close data before"),
        (lambda upload: upload.open("data").close(), {"size": 1}, "announced as 1 bytes, but 0"),
        (lambda upload: upload.open("data", size=1).write(b"ab"), {}, "1 bytes, but more"),
        (lambda upload: [upload.open("data"), upload.open("data")], {}, "twice"),
        (swallow_a_failed_write, {}, "writing a file failed"),
    ],
)
def test_a_mistake_in_the_block_stores_nothing(client, mistake, options, words):
    upload = client.upload("sim", background=True, **options)
    with pytest.raises(CheckpointError, match=words), upload:
        mistake(upload)
    with pytest.raises(CheckpointError):
        upload.wait()
    client.close()
    assert client.jobs() == []


def test_wait_is_for_after_the_block_of_any_upload(client):
    for background in (False, True):
        with client.upload("sim", background=background) as upload:
            with pytest.raises(Invalid, match="after its `with` block"):
                upload.wait()
            with upload.open("data") as file, io.TextIOWrapper(file) as text:
                text.write("state")
        assert upload.wait().bytes == 5


PROGRAM = """
import atexit, multiprocessing, os, sys, ckptserver
def save():
    with ckptserver.Client().upload("sim", background=True) as upload, upload.open("data") as file:
        file.write(os.urandom(int(sys.argv[1])))
def in_a_child():
    (child := multiprocessing.get_context("fork").Process(target=save)).start()
    child.join()
    sys.exit(child.exitcode)
log = open(sys.argv[2], "w")
log.write("never flushed")
"""


@pytest.mark.parametrize("call", ["save()", "in_a_child()", "atexit.register(save)"])
@pytest.mark.lengthy
def test_the_interpreters_exit_waits_and_fails_if_the_save_does(cramped, tmp_path, call):
    def run(size):
        command = [sys.executable, "-c", PROGRAM + call, str(size), tmp_path / "log"]
        return subprocess.run(
            command, env=os.environ | cramped.env(), capture_output=True, text=True
        )

    assert (run(MIB).returncode, len(get(cramped.client()))) == (0, MIB)
    failed = run(3 * MIB)
    assert failed.returncode == NoSpace.exit_status
    assert "the background save of sim failed" in failed.stderr
    assert (tmp_path / "log").read_text() == "never flushed"
