"""What the real daemon tells a service manager, heard on a real notify socket."""

import os
import signal
import socket
import sys
import time
from contextlib import suppress

import pytest

from tests.support.commands import succeeded
from tests.support.servers import eventually

WATCHDOG = {"WATCHDOG_USEC": "100000"}
BEAT = {"WATCHDOG": "1"}
READY = {"READY": "1"}
MANY_BEATS = 0.5

# Runs the daemon on a disk whose fsync hangs or fails while a file of that name exists.
FAULTY_DISK = """
import errno, os, runpy, sys, time
folder, real = sys.argv.pop(1), os.fsync
def fsync(fd):
    while os.path.exists(folder + "/hang"):
        open(folder + "/hanging", "w").close()
        time.sleep(0.01)
    if os.path.exists(folder + "/fail"):
        open(folder + "/failing", "w").close()
        raise OSError(errno.ENOSPC, "No space left on device")
    real(fd)
os.fsync = fsync
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""

# Python runs a signal's handler on the main thread, which is the loop's.
HANGING_LOOP = """
import runpy, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: time.sleep(3600))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


class Manager(socket.socket):
    def __init__(self, name):
        super().__init__(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.bind(name.replace("@", "\0"))
        self.env = {"NOTIFY_SOCKET": name}

    def hear(self, seconds=20):
        self.settimeout(seconds)
        return dict(line.split("=") for line in self.recv(4096).decode().splitlines())

    def next_state(self):
        while (message := self.hear()) == BEAT:
            pass
        return message

    def backlog(self):
        heard = []
        with suppress(BlockingIOError):
            while True:
                heard.append(self.hear(0))
        return heard

    def is_silent(self):
        with suppress(TimeoutError):
            return not self.hear(MANY_BEATS)
        return True


@pytest.fixture
def manager():
    with Manager(f"@notify-{os.urandom(8).hex()}") as manager:
        yield manager


def test_the_daemon_says_when_it_is_ready_reloading_and_stopping(spawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with Manager("notify") as manager:
        server = spawn("--drain-timeout", "10m", env=manager.env)
        assert manager.hear() == READY
        succeeded(server.ckpt("status"))

        before = time.monotonic_ns() // 1000
        server.process.send_signal(signal.SIGHUP)
        reloading = manager.hear()
        assert reloading["RELOADING"] == "1"
        assert before <= int(reloading["MONOTONIC_USEC"]) <= time.monotonic_ns() // 1000
        assert manager.hear() == READY

        assert server.stop(signal.SIGTERM) == 0
        assert manager.backlog() == [{"STOPPING": "1", "EXTEND_TIMEOUT_USEC": "630000000"}]


def test_a_daemon_that_drains_feeds_the_watchdog_and_is_never_ready_again(spawn, manager):
    server = spawn(env=manager.env | WATCHDOG)
    assert manager.next_state() == READY
    with server.client().upload("sim"):
        server.process.send_signal(signal.SIGTERM)
        assert "STOPPING" in manager.next_state()
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.events("reloaded"))
        heard = manager.backlog() + [manager.hear() for _ in range(3)]
        assert heard == [BEAT] * len(heard)
    assert server.process.wait(60) == 0


def test_the_watchdog_starves_while_the_disk_hangs_but_not_while_it_fails(spawn, manager, tmp_path):
    prefix = (sys.executable, "-c", FAULTY_DISK, tmp_path)
    server = spawn(env=manager.env | WATCHDOG, prefix=prefix)
    assert manager.next_state() == READY
    (tmp_path / "hang").touch()
    eventually(lambda: (tmp_path / "hanging").exists() and manager.is_silent())
    assert server.get("/metrics")  # the loop is well

    (tmp_path / "fail").touch()
    (tmp_path / "hang").unlink()
    eventually((tmp_path / "failing").exists)
    manager.backlog()
    assert [manager.hear() for _ in range(3)] == [BEAT] * 3


def test_the_watchdog_starves_while_the_loop_hangs(spawn, manager):
    server = spawn(env=manager.env | WATCHDOG, prefix=(sys.executable, "-c", HANGING_LOOP))
    assert manager.next_state() == READY
    manager.backlog()
    assert manager.hear() == BEAT
    server.process.send_signal(signal.SIGUSR1)
    eventually(manager.is_silent)
    assert server.process.poll() is None


@pytest.mark.parametrize(
    "env", [WATCHDOG | {"WATCHDOG_PID": "1"}, {"WATCHDOG_USEC": "soon"}], ids=["other", "garbled"]
)
def test_a_watchdog_that_is_not_this_daemons_is_not_fed(spawn, manager, env):
    spawn(env=manager.env | env)
    assert manager.hear() == READY
    assert manager.is_silent()


def test_a_busy_manager_holds_up_no_client_and_hears_the_news_later(spawn, manager):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as other, suppress(BlockingIOError):
        while True:
            other.sendto(b"WATCHDOG=1", socket.MSG_DONTWAIT, manager.getsockname())
    server = spawn(env=manager.env)
    assert server.client().jobs() == []
    assert manager.next_state() == READY


def test_a_manager_that_has_gone_is_logged_and_the_daemon_serves(spawn, tmp_path):
    server = spawn(env={"NOTIFY_SOCKET": str(tmp_path / "gone")})
    assert server.client().jobs() == []
    assert server.events("background-error")[0]["doing"] == "notifying systemd"
