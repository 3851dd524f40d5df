"""Running the commands as a user would, and judging how they end."""

import errno
import fcntl
import json
import os
import pty
import shutil
import struct
import subprocess
import termios
from contextlib import contextmanager

import pytest

from tests.support.servers import BIN


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def as_json(result):
    return json.loads(succeeded(result))


def assert_fails(result, status, *words):
    """With that status, and with one line on stderr that has the words."""
    assert result.returncode == status, result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith(("ckpt: ", "ckptserver: "))
    assert line.isprintable()
    for word in words:
        assert str(word) in line


def run_daemon_command(*arguments, env=(), **options):
    """For calls of `ckptserver` that end by themselves."""
    loopback = {"CKPTSERVER_LISTEN": "127.0.0.1:0", "CKPTSERVER_METRICS": "off"}
    options = {"capture_output": True, "text": True, "timeout": 60} | options
    command = [BIN / "ckptserver", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | loopback | dict(env), **options)


@contextmanager
def running(command, env=(), **options):
    """A process that does not outlive the block."""
    options = {"stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen(command, env=os.environ | dict(env), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def running_ckpt(server, *arguments, via=None, **options):
    return running([BIN / "ckpt", *arguments], server.env(via=via), **options)


def ended(process):
    # Not `communicate`, which would close stdin and so end a stream.
    status = process.wait(60)
    return subprocess.CompletedProcess(process.args, status, None, process.stderr.read())


class Terminal:
    """A pseudo-terminal. Give `device` to one process, and then read what it shows."""

    def __init__(self, columns=80):
        self._screen, self.device = pty.openpty()
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        self._shown = b""

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        os.close(self._screen)

    def read(self, until=None):
        """All that was shown, once that holds `until` or the process has gone."""
        if self.device is not None:
            os.close(self.device)
            self.device = None
        try:
            while until is None or until.encode() not in self._shown:
                self._shown += os.read(self._screen, 1 << 16)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
        return self._shown.decode()


def program(name):
    """An outside program. Its absence skips the test, except in CI."""
    if found := shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin"):
        return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
