"""Work folders that only root can set up, and a user who is not root to work in them."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.commands import program
from tests.support.crash.volumes import Volume, run
from tests.support.servers import BIN

UID, PROJECT = 42001, 42010


class User:
    uid, project = UID, PROJECT

    def __init__(self, server, home):
        self.home = home
        self._env = os.environ | server.env() | {"PATH": f"{BIN}:{os.environ['PATH']}"}
        self._env["HOME"] = str(home)

    def sh(self, script, cwd=None, status=0):
        done = subprocess.run(
            ["sh", "-ec", script],
            cwd=cwd or self.home,
            env=self._env,
            user=UID,
            group=UID,
            extra_groups=[PROJECT],
            umask=0o022,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return done


def owned(path):
    path.mkdir()
    os.chown(path, UID, UID)
    return path


@pytest.fixture
def base(stack):
    """Unlike `tmp_path`, it is open to other users."""
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    path.chmod(0o755)
    return path


@pytest.fixture
def user(server, base):
    return User(server, owned(base / "home"))


@pytest.fixture(params=["plain", "fuse", "setgid", "own volume", "shared volume"])
def kind(request):
    return request.param


@pytest.fixture
def work(kind, base, stack):
    if kind.endswith("volume"):
        path = stack.enter_context(Volume(base, size=64 << 20)).path
        if kind == "own volume":
            os.chown(path, UID, UID)
        else:
            path.chmod(0o1777)
        return path
    path = owned(base / "work")
    if kind == "fuse":
        run(program("bindfs"), "--chmod-deny", "--xattr-none", owned(base / "behind"), path)
        stack.callback(run, "umount", path)
    elif kind == "setgid":
        os.chown(path, 0, PROJECT)
        path.chmod(0o2775)
        run(program("setfacl"), "--default", "--modify", "user:42002:rwx", path)
    return path
