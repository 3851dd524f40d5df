"""What cannot work is said early and with its cause, and never ends in a fresh start."""

import shutil

import pytest

from tests.support.servers import BIN
from tests.system.images.scripts import evict, python, refused, says

pytestmark = pytest.mark.slow
only_criu = pytest.mark.parametrize("engine", ["criu"], indirect=True)


def test_a_missing_engine_is_named(start, client, engine):
    refused(start("true", env={"PATH": str(BIN)}), 1, f"--image {engine} needs", "PATH")
    assert client.jobs() == []


@only_criu
def test_an_old_criu_is_named(start, root):
    (root / "criu").write_text("#!/bin/sh\necho Version: 3.17.1\n")
    (root / "criu").chmod(0o755)
    refused(start("true", env={"PATH": f"{root}:{BIN}"}), 1, "CRIU 3.17.1", "4.0 or later")


@only_criu
def test_missing_rights_are_named(start, client):
    forbid = 'echo 0 >/proc/sys/user/max_pid_namespaces; exec "$@"'
    before = ["unshare", "--map-root-user", "sh", "-c", forbid, "-"]
    refused(start("true", before=before), 1, "needs root or user namespaces")
    assert client.jobs() == []


@only_criu
def test_mpirun_is_refused(start):
    refused(start("mpirun", "-n", "2", "true"), 2, "cannot carry mpirun")


def test_a_missing_program_is_named(start):
    with start("./no-such") as leg:
        leg.ends_with(127)
    assert "no-such" in leg.stderr


def test_nothing_makes_a_checkpoint_with_no_image(start, root, client):
    refused(start("true", flags=["--watch", "state"]), 2, "--watch", "--image")
    with start("sh", "-c", "echo 1 >state; ckpt commit") as leg:
        leg.ends_with(2)
    assert "use --every in place of `commit`" in leg.stderr
    assert client.list("job") == []


def test_a_checkpoint_with_no_image_is_refused(start, root):
    with start("sh", "-c", "echo 1 >state; ckpt commit; exit 3", image=None) as leg:
        leg.ends_with(3)
    refused(start("echo", "fresh"), 10, "checkpoint 1", "holds no process image")


def test_a_run_that_cannot_use_the_image_leaves_the_healthy_one_alone(start, root, engine):
    command = python(root, "pause('go')")
    evict(start(*command))
    with start(*command) as healthy:
        healthy.wait_until(lambda leg: leg.resumed_from)
        refused(start(*command, image=None), 10, f"needs `--image {engine}`")
        refused(start(*command, before=["linux32"]), 10, "architecture", "this host is")
        other = {"criu": "dmtcp", "dmtcp": "criu"}[engine]
        if shutil.which({"criu": "criu", "dmtcp": "dmtcp_launch"}[other]):
            refused(start(*command, image=other), 10, f"needs `--image {engine}`")
        (root / "go").touch()
        healthy.ends_with(0)


def test_an_image_that_cannot_be_restarted_is_kept_until_it_can(start, root):
    (data := root / "input").write_text("data")
    command = python(root, "file = open(gates / 'input'); pause('go'); say(file.read())")
    evict(start(*command))
    (root / "go").touch()
    data.rename(root / "away")
    refused(start(*command), 10, "checkpoint 1 cannot be restarted", str(data).lstrip("/"))
    (root / "away").rename(data)
    with start(*command) as leg:
        leg.ends_with(0)
    assert leg.stdout == "data\n"


def test_a_file_written_outside_is_named_while_the_program_runs(start, root):
    with start(*python(root, "file = open(gates / 'outside', 'w'); pause('go')")) as leg:
        leg.wait_until(lambda leg: f"writes to {root}/outside, which is outside" in leg.stderr)


CONNECTED = (
    "with socket.create_server(('127.0.0.1', 0)) as server:\n"
    "    with socket.create_connection(server.getsockname()): pause('one')\n"
    "pause('go')"
)


@only_criu
def test_a_socket_is_named_before_any_eviction(start, root):
    with start(*python(root, CONNECTED)) as leg:
        leg.wait_until(lambda leg: "has a network socket open" in leg.stderr)


@only_criu
def test_what_only_the_engine_can_see_is_named_before_any_eviction(start, root):
    code = "import ctypes; ctypes.CDLL(None).unshare(0x10000000); pause('go')"  # CLONE_NEWUSER
    with start(*python(root, code)) as leg:
        leg.wait_until(lambda leg: "an eviction would now lose" in leg.stderr)
    assert "criu says" in leg.stderr


@only_criu
def test_the_program_goes_on_after_an_image_has_failed(start, root):
    with start(*python(root, CONNECTED), flags=["--every", "0.2s"]) as leg:
        leg.wait_until(lambda leg: "goes on: criu says" in leg.stderr)
        count = len(leg.stored)
        (root / "one").touch()
        leg.wait_until(lambda leg: says("at go")(leg) and len(leg.stored) > count)
        (root / "go").touch()
        leg.ends_with(0)


@only_criu
def test_what_a_restored_folder_would_upset_is_named(start, root):
    code = (
        "import sqlite3; database = sqlite3.connect('db'); database.execute('create table t(x)')\n"
        "listing = os.scandir(); next(listing); pause('go')"
    )
    with start(*python(root, code)) as leg:
        leg.wait_until(lambda leg: "has the SQLite database db open" in leg.stderr)
        leg.wait_until(lambda leg: "is reading the list of files in" in leg.stderr)
