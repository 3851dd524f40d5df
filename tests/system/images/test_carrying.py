"""Programs with no checkpoint code, each evicted twice and killed once."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.carrying import carry
from tests.support.manual import recipe

pytestmark = pytest.mark.slow

SOURCES = Path(__file__).with_name("programs")
STEPS_A_RUN = 20
STEPS = 4 * STEPS_A_RUN


@pytest.fixture(params=["c", "static", "threads", "pipeline", "pool"])
def program(request, engine, compile_c, as_user):
    """Gives the command line, from the state's file and the gates."""
    name = request.param
    if name == "static" and engine == "dmtcp":
        pytest.skip("DMTCP needs a dynamically linked program")
    if name == "pool" and engine == "criu":
        if not as_user:
            pytest.skip("only as root can CRIU carry multiprocessing's locks")
        as_user.clear()
    if name in ("c", "static"):
        first = [compile_c("ledger", *(["-static"] if name == "static" else []))]
    elif name == "pipeline":
        first = [shutil.which("sh"), SOURCES / "pipeline.sh"]
    elif name == "threads":
        first = [sys.executable, SOURCES / "threads.py"]
    else:
        first = [sys.executable, SOURCES / "pool.py"]
    return lambda state, gates: [*first, state, str(STEPS), gates]


def open_gates(folder, steps):
    folder.mkdir(exist_ok=True)
    for step in range(steps):
        (folder / str(step)).touch()
    return folder


def files_in(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def test_it_ends_with_the_undisturbed_result(server, root, engine, program, as_user):
    (plain := root / "plain").mkdir()
    whole = program("state", open_gates(root / "open", STEPS))
    expected = subprocess.check_output(whole, cwd=plain, text=True).splitlines()

    def command(scratch):
        index, work = int(scratch.name[-1]), scratch / "work"
        gates = open_gates(root / "gates", STEPS_A_RUN * (index + 1))
        every = ["--every", "0.3s"] if index == 2 else []
        own = ["env", f"TMPDIR={scratch}", "ckpt", "run", "job", "--dir", work, "--image", engine]
        return [*own, *every, "--", *program(work / "state", gates)]

    def is_midway(leg):
        return f"step {STEPS_A_RUN * leg.index + 5} " in leg.stdout

    legs = carry(
        server,
        root,
        command,
        evict_when=is_midway,
        kill_when=lambda leg: leg.stored and is_midway(leg),
        **as_user,
    )

    until_kill = "".join(leg.stdout for leg in legs[:3]).splitlines()
    last = legs[3].stdout.splitlines()
    assert until_kill == expected[: len(until_kill)]
    assert last == expected[-len(last) :]
    assert len(until_kill) + len(last) >= STEPS
    assert not [leg.stderr for leg in legs if "warning" in leg.stderr]
    assert files_in(legs[3].scratch / "work") == files_in(plain)
    server.client().restore("job", root / "results")
    assert files_in(root / "results") == files_in(plain)


@pytest.mark.parametrize("engine", ["criu"], indirect=True)
def test_the_guides_line(server, root, engine, compile_c, as_user):
    whole = [compile_c("ledger"), "state", str(STEPS)]
    subprocess.run([*whole, open_gates(root / "open", STEPS)], cwd=root, check=True)
    (solver := root / "solver").write_text(f"#!/bin/sh\nexec {shlex.join(whole)} {root}/gates\n")
    solver.chmod(0o755)

    def command(scratch):
        open_gates(root / "gates", STEPS_A_RUN * (int(scratch.name[-1]) + 1))
        shutil.copy(solver, scratch)
        return recipe("CRIU")

    last = carry(server, root, command, in_scratch=True, **as_user)[-1]
    assert (last.scratch / "work/result").read_text() == (root / "result").read_text()
