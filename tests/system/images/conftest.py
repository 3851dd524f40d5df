"""The engines come from the PATH. Under root the jobs run as an ordinary user."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

from tests.support import carrying

COMMANDS = {"criu": "criu", "dmtcp": "dmtcp_launch"}
ORDINARY = {"user": 54321, "group": 54321, "extra_groups": [54322]} if os.geteuid() == 0 else {}


@pytest.fixture(params=COMMANDS)
def engine(request):
    if not shutil.which(COMMANDS[request.param]):
        pytest.skip(f"{COMMANDS[request.param]} is not on the PATH")
    return request.param


@pytest.fixture
def root():
    """A folder that any user can reach and write to, unlike pytest's own."""
    with tempfile.TemporaryDirectory(prefix="ckpt-images-") as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


@pytest.fixture
def as_user():
    """Popen's options for the job."""
    return dict(ORDINARY)


@pytest.fixture
def compile_c(root):
    def build(name, *flags):
        source = Path(__file__).with_name("programs") / f"{name}.c"
        subprocess.run(["cc", "-O1", *flags, "-o", root / name, source], check=True)
        return str(root / name)

    return build


@pytest.fixture
def start(server, root, engine, as_user):
    """Starts the next run of one job, in a new folder, and gives its Leg."""
    indexes = count()

    @contextmanager
    def started(*command, flags=(), before=(), image=engine, **options):
        def line(scratch):
            own = ["--dir", scratch / "work", *(["--image", image] if image else []), *flags]
            return [*before, "ckpt", "run", "job", *own, "--", *command]

        with carrying.started(server, root, line, next(indexes), **as_user | options) as leg:
            yield leg

    return started
