"""The package works where only it is installed, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.commands import program, succeeded
from tests.support.trees import MIB, contents, noise

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CHECKOUT = Path(__file__).parents[3]
# Taken before the suite replaces HOME, where pip may have its settings.
USERS_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd):
    how = {"cwd": cwd, "env": USERS_ENVIRONMENT, "capture_output": True, "text": True}
    return succeeded(subprocess.run(command, **how))


def copy_checkout(project):
    """What a clone would hold, with the edits that are not yet committed."""
    listed = run(program("git"), "ls-files", "-zco", "--exclude-standard", cwd=CHECKOUT)
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, project / name)


def wheel(project):
    run(sys.executable, "-m", "build", cwd=project)  # by way of the source distribution
    (built,) = project.glob("dist/*.whl")
    return built


def git_url(project):
    git = (program("git"), "-c", "user.name=alice", "-c", "user.email=alice@example.org")
    for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *step, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_stores_and_restores(package, tmp_path, spawn, tree, target, monkeypatch):
    project, bin_ = tmp_path / "project", tmp_path / "venv/bin"
    copy_checkout(project)
    run(sys.executable, "-m", "venv", bin_.parent, cwd=tmp_path)
    run(bin_ / "pip", "install", package(project), cwd=tmp_path)
    shutil.rmtree(project)

    code = "import ckptserver; ckptserver.AsyncClient; print(ckptserver.__path__[0])"
    installed = Path(run(bin_ / "python", "-c", code, cwd=tmp_path).strip())
    assert installed.is_relative_to(bin_.parent)
    assert (installed / "py.typed").exists()

    monkeypatch.setattr(servers, "BIN", bin_)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    server, files = spawn(), {"state/a": noise(2 * MIB), "b": b"text" * MIB}
    assert server.process.args[0] == bin_ / "ckptserver"
    succeeded(server.ckpt("store", "sim", tree(files), "--compress"))
    succeeded(server.ckpt("restore", "sim", "--to", target))
    assert contents(target) == files
