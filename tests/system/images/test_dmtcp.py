"""What is particular to DMTCP. The other tests here run with both engines."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.carrying import PATIENCE, carry, family
from tests.support.manual import recipe
from tests.support.servers import BIN
from tests.system.images.scripts import evict, python, refused, says

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("engine", ["dmtcp"], indirect=True)]
FORBID = "echo 0 >/proc/sys/user/max_user_namespaces"
NO_NAMESPACES = [
    *("unshare", "--map-current-user", "--keep-caps", "sh", "-c", f'{FORBID}; exec "$@"', "-"),
    *("setpriv", "--inh-caps=-all", "--ambient-caps=-all"),
]
TWO_DESCRIPTORS = (
    "import ctypes; libc = ctypes.CDLL(None); libc.tmpfile.restype = ctypes.c_void_p\n"
    "copy = os.dup(os.open('file', os.O_RDWR | os.O_CREAT))\n"
    "temporary = libc.fileno(ctypes.c_void_p(libc.tmpfile()))\n"
    "os.write(copy, b'one'); os.write(temporary, b'two'); pause('go')\n"
    "say(os.pread(copy, 9, 0).decode() + os.pread(temporary, 9, 0).decode())"
)


def test_the_guides_line_carries_a_script(server, root, engine, as_user):
    (root / "solver").write_text(
        "#!/bin/bash\n"
        "sum=0; for ((step = 1; ; step++)); do\n"
        f"  sum=$(expr $sum + $step); echo $step $sum; [ -e {root}/node3 ] && break; sleep 0.1\n"
        "done\n"
    )
    (root / "solver").chmod(0o755)

    def command(scratch):
        (scratch / "solver").symlink_to(root / "solver")
        return ["sh", "-c", recipe("DMTCP")]

    legs = carry(server, root, command, in_scratch=True, **as_user)
    step, total = map(int, legs[-1].stdout.split()[-2:])
    assert step > 3
    assert total == sum(range(step + 1))


@pytest.mark.parametrize(
    ("kind", "words"),
    [("static", "linked statically"), ("setuid", "setuid"), ("script", "is run by")],
)
def test_a_program_that_it_cannot_get_into_is_refused(start, root, client, compile_c, kind, words):
    program = Path(compile_c("ledger", *([] if kind == "setuid" else ["-static"])))
    if kind == "script":
        (root / "script").write_text(f"#! {program} option\n")
        program = root / "script"
    program.chmod(0o4755 if kind == "setuid" else 0o755)
    refused(start(program), 2, f"cannot carry {program}", words)
    assert client.jobs() == []


def test_another_version_is_refused(start, root):
    for name in ("dmtcp_launch", "dmtcp_restart"):
        (root / name).write_text(f"#!/bin/sh\necho '{name} (DMTCP) 3.2.0'\n")
        (root / name).chmod(0o755)
    refused(start("true", env={"PATH": f"{root}:{BIN}"}), 1, "DMTCP 3.2.0", "needs 4.2")


def test_its_own_failure_is_named_and_asks_for_no_requeue(start, root):
    (root / "link").symlink_to("elsewhere")
    with start(*python(root, "os.open(gates / 'link', os.O_PATH | os.O_NOFOLLOW)")) as leg:
        leg.ends_with(70)
    assert "ended by DMTCP, which says: Unimplemented file type" in leg.stderr


def listening(pids):
    own = {os.readlink(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()}
    tables = (Path(f"/proc/net/{name}").read_text() for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    return [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs two users")
def test_the_coordinator_is_on_loopback_and_only_for_the_jobs_user(start, root, as_user):
    with start(*python(root, "pause('go')")) as leg:
        leg.wait_until(says("at go"))
        [(address, port)] = listening(family(leg.process.pid)[1:])
        assert socket.inet_ntoa(int(address, 16).to_bytes(4, sys.byteorder)) == "127.0.0.1"
        with socket.create_connection(("127.0.0.1", int(port, 16)), PATIENCE) as stranger:
            assert stranger.recv(1) == b""
        kill = ["dmtcp_command", "--coord-host", "127.0.0.1", "-p", str(int(port, 16)), "--kill"]
        subprocess.run(kill, check=True, timeout=PATIENCE, **as_user)
        leg.process.terminate()
        leg.ends_with(99)
    assert leg.stored


def test_with_no_user_namespaces_it_resumes_at_the_same_path_only(start, root):
    command = python(root, "say(os.getcwd()); pause('go'); os.system('echo on >file; cat file')")
    same = {"flags": ["--dir", root / "work"], "before": NO_NAMESPACES}
    assert evict(start(*command, **same)).stdout.startswith(f"{root}/work\n")
    shutil.rmtree(root / "work")
    (root / "go").touch()
    refused(start(*command, before=NO_NAMESPACES), 10, f"{root}/work", "the same --dir")
    with start(*command, **same) as leg:
        leg.ends_with(0)
    assert leg.stdout == "on\n"
    assert os.listdir(root / "work") == ["file"]


def test_copied_descriptors_and_temporary_files_are_restored(start, root):
    evict(start(*python(root, TWO_DESCRIPTORS)))
    (root / "go").touch()
    with start(*python(root, TWO_DESCRIPTORS)) as leg:
        leg.ends_with(0)
    assert leg.stdout == "onetwo\n"


def test_a_shared_pipe_whose_writer_has_gone_keeps_its_data(start, root):
    script = (
        f'pause() {{ echo "at $1" >&3; until [ -e {root}/$1 ]; do sleep 0.3; done; }}; exec 3>&1\n'
        "seq 9000 | { pause one; read -r x; echo $x; pause two; head -c 99; pause go; cat; } >copy"
    )
    for gate in ("one", "two"):
        with start("sh", "-c", script, flags=["--every", "0.1s"]) as leg:
            leg.wait_until(says(f"at {gate}"))
            count = len(leg.stored)
            leg.wait_until(lambda leg, count=count: len(leg.stored) > count + 2)
            leg.process.terminate()
            leg.ends_with(99)
        (root / gate).touch()
    (root / "go").touch()
    with start("sh", "-c", script) as leg:
        leg.ends_with(0)
    assert (leg.scratch / "work/copy").read_text().split() == [str(n) for n in range(1, 9001)]


def test_with_no_compiler_a_lost_descriptor_is_an_error(start, root):
    command = python(root, "copy = os.dup(os.open('file', os.O_RDWR | os.O_CREAT)); pause('go')")
    env = {"PATH": f"{BIN}:{Path(shutil.which('dmtcp_launch')).parent}"}
    assert "C compiler" in evict(start(*command, env=env)).stderr
    refused(start(*command, env=env), 10, "has not restored descriptor", "/file")


@pytest.mark.parametrize(
    ("begin", "end", "words"),
    [
        ("fd = os.memfd_create('pool')", "os.close(fd)", "memfd:pool (deleted) open"),
        (
            "child = subprocess.Popen([gates / 'ledger', 'file', '1', 'nowhere'])",
            "child.kill(); child.wait()",
            "DMTCP is not loaded into ledger",
        ),
        ("child = subprocess.Popen(['false'])", "child.wait()", "would lose its exit status"),
    ],
    ids=["descriptor", "static child", "zombie"],
)
def test_no_image_is_stored_while_it_would_have_a_gap(start, root, compile_c, begin, end, words):
    compile_c("ledger", "-static")
    command = python(root, f"{begin}; pause('one'); {end}; pause('go'); say('on')")
    with start(*command, flags=["--every", "0.2s"]) as leg:
        leg.wait_until(lambda leg: words in leg.stderr)
        (root / "one").touch()
        leg.wait_until(says("at go"))
        leg.process.terminate()
        leg.ends_with(99)
    (root / "go").touch()
    with start(*command) as leg:
        leg.ends_with(0)
    assert leg.stdout == "on\n"


def test_a_program_that_it_leaves_stuck_is_ended_with_the_cause(start, root):
    code = (
        "ours, theirs = socket.socketpair(); near, far = socket.socketpair()\n"
        "socket.send_fds(ours, [b'.'], [far.fileno()]); far.close()\n"
        "kept = socket.recv_fds(theirs, 1, 1); pause('never')"
    )
    with start(*python(root, code)) as leg:
        leg.ends_with(137)
    assert "whose other end it does not know" in leg.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_the_program_survives_an_image_that_has_no_room(start, root, request):
    (small := root / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=60m", "tmpfs", small], check=True)
    request.addfinalizer(lambda: subprocess.run(["umount", "--lazy", small], check=True))
    command = python(root, "memory = noise(80 << 20); pause('go')")
    with start(*command, flags=["--dir", small / "work"]) as leg:
        leg.wait_until(lambda leg: re.search("it needs .* in the work folder", leg.stderr))
        (root / "go").touch()
        leg.ends_with(0)


MELT = """
units lj
lattice fcc 0.8442
region box block 0 6 0 6 0 6
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create 3.0 87287
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0 2.5
fix 1 all nve
dump 1 all atom 100 trajectory
"""


@pytest.mark.skipif(not shutil.which("lmp"), reason="needs LAMMPS")
def test_lammps_writes_the_undisturbed_trajectory(server, root, engine, as_user):
    (root / "wait").write_text(f"until [ -e {root}/node$1 ]; do sleep 0.1; done\n")
    stages = (f"run 2000\nshell sh {root}/wait {index}\n" for index in (1, 2, 3))
    (root / "melt").write_text(MELT + "".join(stages) + "run 500\n")
    (root / "plain").write_text(MELT + "run 2000\n" * 3 + "run 500\n")
    subprocess.run(["lmp", "-in", "plain", "-screen", "none"], cwd=root, check=True)
    line = f"ckpt run md --dir $SCRATCH/work --image dmtcp --every 1s -- lmp -in {root}/melt"
    legs = carry(server, root, line, **as_user)
    assert (legs[-1].scratch / "work/trajectory").read_bytes() == (root / "trajectory").read_bytes()


def test_shared_memory_that_is_left_open_is_carried(start, root):
    """Open MPI leaves one so, in every program."""
    command = python(
        root,
        "from _posixshmem import shm_open, shm_unlink\n"
        "memory = shm_open('/probe', os.O_RDWR | os.O_CREAT | os.O_EXCL); shm_unlink('/probe')\n"
        "os.write(memory, b'data'); pause('go'); say(os.pread(memory, 9, 0).decode())",
    )
    evict(start(*command))
    (root / "go").touch()
    with start(*command) as leg:
        leg.ends_with(0)
    assert leg.stdout == "data\n"


def test_the_reader_of_a_named_pipe_finds_its_end(start, root):
    command = python(
        root,
        "os.mkfifo('pipe'); reader = os.open('pipe', os.O_RDONLY | os.O_NONBLOCK)\n"
        "writer = os.open('pipe', os.O_WRONLY); os.write(writer, b'data'); pause('go')\n"
        "os.close(writer); say([os.read(reader, 9), os.read(reader, 9)]); os.unlink('pipe')",
    )
    evict(start(*command))
    (root / "go").touch()
    with start(*command) as leg:
        leg.ends_with(0)
    assert leg.stdout == "[b'data', b'']\n"
