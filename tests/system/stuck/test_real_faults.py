"""The real daemon, with its real time limits, while a part of its machine is stuck."""

import fcntl
import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from ckptserver import NoSpace, NotFound, Superseded, Unavailable
from tests.support.crash.volumes import Volume
from tests.support.servers import BIN, ProcessServer, Server, eventually
from tests.support.spools import get, put
from tests.support.trees import MIB, flip_bit, noise

pytestmark = pytest.mark.slow


def assert_told(server, part, words, since):
    """By /healthz within the promised time, and then by the metrics and the doctor."""
    eventually(lambda: words in server.health()[1], since + 30 - time.monotonic())
    assert server.health()[0] == 503
    assert server.metric("ckptserver_trouble", part=part) == 1
    doctor = server.ckpt("doctor", "--json")
    checks = {each["detail"]: each for each in json.loads(doctor.stdout)["checks"]}
    assert [each["state"] for detail, each in checks.items() if words in detail] == ["failed"]
    assert doctor.returncode != 0
    return {each["check"] for each in checks.values() if each["state"] == "ok"}


def assert_recovers(server):
    eventually(lambda: server.health() == (200, "ok\n"), 30)
    assert server.metric("ckptserver_trouble") == 0


@pytest.fixture
def on_volume(tmp_path, stack):
    def start(*flags, mkfs=()):
        volume = stack.enter_context(Volume(tmp_path, options=mkfs))
        server = ProcessServer(volume.path / "spool", *flags)
        server.log_file = tmp_path / "log"
        return volume, stack.enter_context(server)

    return start


def test_a_frozen_disk_stops_only_the_writes(on_volume):
    volume, server = on_volume("--quota", "1G")
    client, image = server.client(timeout=10), noise(3 * MIB)
    jobs = [f"job{index}" for index in range(20)]
    for job in (*jobs, "damaged"):
        put(client, job)
    put(client, "large", image)
    put(client, "damaged", b"newer")
    flip_bit(server.job_folder("alice/damaged") / "000002/manifest.jsonl")
    put(client, "parts", label="step", part=(0, 2))
    patient = server.client(timeout=100)

    with ThreadPoolExecutor(250) as pool, volume.frozen():
        passed = pool.submit(assert_told, server, "disk", "disk does not answer", time.monotonic())
        # These hold their jobs' locks, as a commit does.
        writes = [pool.submit(patient.reject, job, number=1) for job in jobs]
        writes.append(pool.submit(put, patient, "parts", label="step", part=(1, 2)))
        writes += [pool.submit(put, patient, job, b"later") for job in jobs * 10]
        eventually(lambda: client.status()["stores_queued"] > 150)
        for job in jobs:
            assert get(client, job) == b"state"
            assert [each.number for each in client.list(job)] == [1]
        assert get(client, "large") == image
        assert get(client, "damaged") == b"state"
        assert len(client.jobs()) == 23
        assert client.history("job0")
        assert passed.result() >= {"reach", "space", "transfers"}
        assert client.status(owners=True)["owners"]
        assert [write.result() for write in writes if write.done()] == []

    for write in writes:
        write.result()
    assert {get(client, job) for job in jobs} == {b"later"}
    assert_recovers(server)
    assert sum(line["kind"] == "S S" for line in server.transfers()) == 42


def test_sigterm_is_honoured_on_a_frozen_disk(on_volume):
    volume, server = on_volume("--drain-timeout", "1s")
    client = server.client(timeout=10)
    put(client)
    with ThreadPoolExecutor(20) as pool, volume.frozen():
        stores = [pool.submit(put, client, "sim", b"later") for _ in range(20)]
        eventually(lambda: client.status()["stores_active"])
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.events("stopped"))
        # The kernel keeps the process until its stuck threads return.
        with open(f"/proc/{server.process.pid}/status") as status:
            eventually(lambda: "zombie" in os.pread(status.fileno(), 4096, 0).decode())
        assert {type(store.exception()) for store in stores} == {Unavailable}
    assert server.process.wait(20) == 0
    server.start()
    assert get(client) == b"state"


def test_an_unread_stderr_costs_only_lines(tmp_path, stack):
    server = Server(tmp_path / "spool")
    process = subprocess.Popen([BIN / "ckptserver", *server._arguments()], stderr=subprocess.PIPE)
    stack.enter_context(process)
    stack.callback(process.kill)
    ready = json.loads(process.stderr.readline())
    server.port, server.metrics_port = (
        int(ready[k][0].split(":")[1]) for k in ("listen", "metrics")
    )
    fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
    client, began = stack.enter_context(server.client()), time.monotonic()
    assert [put(client) for _ in range(50)][-1] == 50
    assert_told(server, "stderr", "stderr", began)
    assert get(client) == b"state"
    process.send_signal(signal.SIGTERM)
    assert process.wait(20) == 0


def test_a_job_and_a_transfer_log_that_hang_stop_nothing_else(spawn):
    server = spawn("--quota", "1G", "--drain-timeout", "1s")
    client = server.client()
    put(client, "hung")
    server.restart()  # so that the quota must read all of the owner's jobs
    for path in (server.job_folder("alice/hung") / "job.json", server.spool / "TransferLog"):
        path.unlink()
        os.mkfifo(path)
    began = time.monotonic()
    with ThreadPoolExecutor(100) as pool:
        hasty = server.client(timeout=3)
        calls = [pool.submit(call, hasty, "hung") for call in (put, get) * 50]
        assert put(server.client("bob")) == put(client) == 1
        assert get(client) == b"state"
        assert {type(call.exception()) for call in calls} == {Unavailable}
    assert [job.state for job in client.jobs()] == ["damaged", "open"]
    assert "transfers" in assert_told(server, "job", "job's files do not answer", began)
    assert_told(server, "transfer-log", "TransferLog", began)
    assert server.stop(signal.SIGTERM) == 0


def start_jobs_until_refused(client):
    names = []
    while True:
        try:
            client.start(name := f"empty{len(names)}")
        except NoSpace as refusal:
            assert "inodes" in str(refusal)  # noqa: PT017
            return names
        names.append(name)


def test_one_owner_cannot_use_up_the_inodes(on_volume):
    _, server = on_volume(mkfs=["-N600"])
    alice, bob = server.client(), server.client("bob")
    names = start_jobs_until_refused(alice)
    assert put(alice, names[0]) == put(bob) == 1
    assert_told(server, "inodes", "inodes", time.monotonic())
    for name in names[:40]:
        alice.remove(name)
    assert_recovers(server)
    assert put(alice, "new") == 1


def test_rm_frees_an_inode_at_once_when_there_is_none(on_volume):
    volume, server = on_volume(mkfs=["-N600"])
    client = server.client()
    put(client)
    names = start_jobs_until_refused(client)

    def use_up():
        with suppress(OSError):
            while True:
                (volume.path / os.urandom(8).hex()).touch()
        assert os.statvfs(volume.path).f_favail == 0

    use_up()
    assert_told(server, "inodes", "inodes", time.monotonic())
    assert get(client) == b"state"
    for name in names[:40]:  # far more than the ballast has pieces
        use_up()
        client.remove(name)
        assert os.listdir(server.job_folder(f"alice/{name}")) == ["job.json"]
    for name in names[40:]:
        client.remove(name)
    assert os.statvfs(volume.path).f_favail > len(names) - 40 - 16
    with pytest.raises(NotFound):
        client.list(names[0])
    with pytest.raises(Superseded):
        put(client, names[0], run=1)
    assert_recovers(server)
    assert put(client, "new") == 1
