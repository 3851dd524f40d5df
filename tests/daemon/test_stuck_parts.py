"""One stuck part stops only what needs it, and shows. `make stuck-test` has the real faults."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from ckptserver import Denied, Invalid, Unavailable
from ckptserver.daemon import logs
from ckptserver.daemon.auth.keyring import edit_keyring
from ckptserver.daemon.http.monitoring import Monitoring
from ckptserver.daemon.native.connections import Connections
from ckptserver.daemon.native.session import Session
from ckptserver.model.errors import CheckpointError
from ckptserver.service.admission import Admission
from ckptserver.system.periodic import PeriodicTasks
from tests.support.crash.calls import intercepted
from tests.support.servers import eventually
from tests.support.spools import get, put
from tests.support.trees import MIB, noise


@pytest.fixture(autouse=True)
def impatience(monkeypatch):
    for name in (
        "service.reporting.health.STUCK_SECONDS",
        "service.reporting.recorder._PATIENCE",
        "service.threads._OVERDUE_SECONDS",
        "service.active._STUCK_READ_SECONDS",
        "storage.spool.joblocks._UPDATE_SECONDS",
        "daemon.disk._WRITE_PAUSE",
        "daemon.tasks._PAUSE_AFTER_BUG",
        "daemon.main._LOOK_SECONDS",
        "daemon.native.connections._NOTICE_SECONDS",
    ):
        monkeypatch.setattr(f"ckptserver.{name}", 0.05)


class Hang:
    """Inside its block, the calls of `os` that `chosen` picks wait for the block's end."""

    def __init__(self, names, chosen):
        self.reached, self._over, self._chosen = threading.Event(), threading.Event(), chosen
        self._patch = intercepted(names, self._hook)

    def _hook(self, name, call):
        if self._chosen(name, call):
            self.reached.set()
            self._over.wait()
        return call()

    def __enter__(self):
        self._patch.__enter__()
        return self

    def __exit__(self, *exception):
        self._over.set()
        self._patch.__exit__(None, None, None)


def hanging(ending):
    def chosen(_, call):
        return not isinstance(call.args[0], int) and os.fsdecode(call.args[0]).endswith(ending)

    return Hang(("open", "stat", "listdir"), chosen)


def told(server, client, part, healthz=503):
    """What `status` says of this part, once the metrics and /healthz show it too."""
    eventually(lambda: server.metric("ckptserver_trouble", part=part))
    assert server.health()[0] == healthz
    return next(each["detail"] for each in client.status()["troubles"] if each["part"] == part)


def test_reads_pass_the_commits_that_wait_for_a_frozen_disk(serve):
    server = serve("--quota", "1G")
    client = server.client()
    put(client)
    put(client, "parts", label="step", part=(0, 2))
    uploads = [client.upload("sim"), client.upload("parts", label="step", part=(1, 2))]
    for upload in uploads:
        upload.__enter__()

    def stuck(name, call):
        return name == "rename" and "/jobs/" in call.args[1]

    with ThreadPoolExecutor(40) as pool, Hang(["rename"], stuck):
        writes = [pool.submit(upload.__exit__, None, None, None) for upload in uploads]
        writes += [pool.submit(put, client) for _ in range(30)]
        eventually(lambda: server.daemon.spool.stopwatch.overdue(0.1))
        assert "alice/sim" in told(server, client, "job")
        assert "alice" not in told(server, server.client("bob"), "job") + server.health()[1]
        assert get(client) == b"state"
        assert [each.number for each in client.list("sim")] == [1]
        assert len(client.jobs()) == 2
        assert client.status(owners=True)["owners"]
    for write in writes:
        write.result()
    eventually(lambda: server.health() == (200, "ok\n"))


def test_a_disk_that_takes_no_write_fails_the_doctor(server, client):
    with Hang(["utime"], lambda *_: True):
        assert told(server, client, "disk") == "the spool's disk does not answer"
        doctor = server.ckpt("doctor")
    assert doctor.returncode == 4
    assert "failed   health      the spool's disk does not answer" in doctor.stdout


def test_a_job_whose_folder_hangs_is_refused_by_name(server, client, monkeypatch):
    put(client, "hung")
    monkeypatch.setattr("ckptserver.storage.spool.joblocks.READ_SECONDS", 0.05)
    with ThreadPoolExecutor() as pool, hanging("alice/hung") as hang:
        first = pool.submit(get, client, "hung")
        assert hang.reached.wait(20)
        with pytest.raises(Unavailable, match="folder of alice/hung does not answer"):
            get(server.client(timeout=0), "hung")
        assert put(client) == 1
        assert [job.state for job in client.jobs()] == ["damaged", "open"]
    assert first.result() == b"state"


def test_a_listing_shows_a_job_whose_name_cannot_even_be_read(server, client, monkeypatch):
    put(client, "alice/runs/hung")
    (folder,) = os.listdir(server.job_folder("alice"))
    monkeypatch.setattr("ckptserver.storage.spool.storage.READ_SECONDS", 0.05)
    with hanging("job.json"):
        assert [(job.job, job.state) for job in client.jobs()] == [(f"alice/{folder}", "damaged")]
        assert folder in told(server, client, "job")


def test_restores_of_a_file_that_hangs_leave_their_slots_to_others(serve, tree):
    server = serve("--max-restores", 1)
    client = server.client()
    client.store("hung", tree({"lost": "far away"}))
    put(client)

    def read():
        with client.checkpoint("hung") as saved, saved.open("lost") as file:
            return file.read()

    with ThreadPoolExecutor() as pool, hanging("lost") as hang:
        restore = pool.submit(read)
        assert hang.reached.wait(20)
        assert get(client) == b"state"
        assert "does not answer" in told(server, client, "reads")
    assert restore.result() == b"far away"


def test_a_transfer_log_that_hangs_gets_its_lines_later_or_counts_them(server, client, monkeypatch):
    with hanging("TransferLog") as hang:
        put(client)
        assert hang.reached.wait(20)
        assert put(client) == 2
        assert "TransferLog" in told(server, client, "transfer-log")
        monkeypatch.setattr("ckptserver.system.stalls._MOST_WAITING", 1)
        assert put(client) == 3
        assert server.metric("ckptserver_log_lines_dropped_total", log="transfer-log") == 1
    assert [line["number"] for line in server.transfers(2)] == ["1", "2"]


def test_an_unread_stderr_drops_and_counts_lines(serve, monkeypatch):
    monkeypatch.setattr("ckptserver.system.stalls._MOST_WAITING", 1)
    monkeypatch.setattr(logs, "stderr", type(logs.stderr)())
    server = serve()
    client = server.client()
    unread, written = os.pipe()
    monkeypatch.setattr(logs, "_STDERR", written)
    try:
        logs.stderr.write("x" * MIB)
        assert "stderr" in told(server, client, "stderr")
        for line in ("waits", "dropped", "dropped"):
            logs.stderr.write(line)
        eventually(lambda: server.metric("ckptserver_log_lines_dropped_total", log="stderr") == 2)
    finally:
        os.close(unread)
        logs.stderr.flush()
        os.close(written)


def test_a_key_file_that_hangs_leaves_the_last_keys_in_use(server, client, monkeypatch):
    monkeypatch.setattr("ckptserver.daemon.auth.keyring._PATIENCE", 0.05)
    edit_keyring(str(server.spool / "key"), lambda ring: ring.with_new_key())
    newer = server.client()
    eventually(lambda: len(server.daemon._greeter.keys._keyring.keys) == 2)
    with hanging("/key"):
        assert told(server, client, "keys") == "the key file does not answer"
        assert put(newer) == 1


def test_a_key_file_that_is_a_fifo_is_never_opened(server, client):
    stranger = server.client(token=server.token()[:-8] + "0" * 8)
    (server.spool / "key").unlink()
    os.mkfifo(server.spool / "key")
    assert put(client) == 1
    with pytest.raises(Denied):
        put(stranger)
    assert "cannot be loaded" in told(server, client, "keys", healthz=200)
    with pytest.raises(CheckpointError, match="not a regular file"):
        server.restart()


@pytest.mark.parametrize("fault", ["hangs", "fifo"])
def test_a_certificate_that_cannot_be_reloaded_stops_nothing(serve, tmp_path, monkeypatch, fault):
    if fault == "hangs":
        monkeypatch.setattr("ckptserver.daemon.main._RELOAD_SECONDS", 0.05)
    pem = tmp_path / "cert.pem"
    trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    server = serve("--tls-cert", pem)
    if fault == "fifo":
        pem.unlink()
        os.mkfifo(pem)
    with hanging("cert.pem" if fault == "hangs" else "nothing"):
        server._token.run_sync_soon(server.daemon.reload)
        healthz = 503 if fault == "hangs" else 200
        assert "could not be reloaded" in told(server, server.client(None), "certificate", healthz)
    if fault == "fifo":
        with pytest.raises(Invalid, match="not a regular file"):
            server.restart()


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        (Admission, "tick"),
        (Connections, "_tidy_after_crowd"),
        (Connections, "_make_room"),
        (Session, "_send_notice"),
        (Session, "_converse"),
        (Monitoring, "_answer"),
    ],
)
def test_a_bug_in_a_task_of_the_loop_ends_nothing_else(server, client, monkeypatch, kind, method):
    real, calls = getattr(kind, method), []

    def once(*arguments):
        calls.append(None)
        if len(calls) == 1:
            raise ZeroDivisionError
        return real(*arguments)

    def use():
        if kind is Monitoring and not calls:
            with pytest.raises(ConnectionError):
                server.health()
        put(server.client(), content=noise(5 * MIB))
        server.health()
        return len(calls) > 1

    monkeypatch.setattr(kind, method, once)
    eventually(use)
    assert "bug" in told(server, client, "bug")
    assert server.metric("ckptserver_background_errors_total") == 1


def test_a_periodic_task_outlives_a_bug_in_its_pauses():
    def pauses():
        yield 0.001
        raise ZeroDivisionError

    errors, rounds = [], []
    tasks = PeriodicTasks(lambda doing, error: errors.append(type(error)))
    tasks.start("testing", pauses(), lambda: rounds.append(None))
    eventually(lambda: len(rounds) > 2)
    tasks.close()
    assert errors == [ZeroDivisionError]
