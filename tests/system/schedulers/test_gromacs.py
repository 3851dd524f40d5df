"""The manual's GROMACS script, on a box of water."""

import re
import signal
import subprocess

import pytest

from tests.support.commands import program, running, succeeded
from tests.support.manual import recipe
from tests.support.programs import ends_with, hear_line
from tests.support.servers import BIN, eventually

pytestmark = pytest.mark.slow

STEPS = 12000
TOPOLOGY = """\
#include "oplsaa.ff/forcefield.itp"
#include "oplsaa.ff/spce.itp"
[ system ]
water
[ molecules ]
SOL 216
"""
PARAMETERS = f"""\
nsteps = {STEPS}
dt = 0.002
coulombtype = reaction-field
rcoulomb = 0.7
rvdw = 0.7
tcoupl = v-rescale
tc-grps = System
tau-t = 0.1
ref-t = 300
ld-seed = 1
gen-vel = yes
gen-seed = 1
nstxout = 200
nstxout-compressed = 100
nstenergy = 100
"""
RESULTS = ("confout.gro", "ener.edr", "traj.trr", "traj_comp.xtc")
MDRUN = "-reprod -nt 1 -cpt 0.01"


def test_gromacs_evicted_twice_ends_with_the_bytes_of_an_undisturbed_run(server, tmp_path):
    def gmx(*arguments):
        command = [program("gmx"), *arguments]
        succeeded(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True))

    def start(node):
        (tmp_path / node).mkdir()
        (tmp_path / node / "topol.tpr").symlink_to(tmp_path / "topol.tpr")
        env = server.env() | {"PATH": f"{BIN}:/usr/bin:/bin"}
        line = f"{recipe('GROMACS').strip()} {MDRUN}"
        return running(["sh", "-c", line], env, cwd=tmp_path / node)

    (tmp_path / "topol.top").write_text(TOPOLOGY)
    (tmp_path / "grompp.mdp").write_text(PARAMETERS)
    gmx("grompp", "-c", "/usr/share/gromacs/top/spc216.gro")
    gmx("mdrun", "-reprod", "-nt", "1")

    # First with a warning, and then with none, when its outputs are ahead of its checkpoint.
    with start("first") as job:
        hear_line(job, "stored checkpoint")
        job.terminate()
        assert "Received the TERM signal" in ends_with(job, 99)
    with start("second") as job:
        hear_line(job, "stored checkpoint")
        trajectory = tmp_path / "second/work/traj.trr"
        size = trajectory.stat().st_size
        eventually(lambda: trajectory.stat().st_size > size, 100)
        job.kill()
        ends_with(job, -signal.SIGKILL)
    with start("third") as job:
        said = ends_with(job, 0)
    (step,) = re.findall(r"continuing from step (\d+)", said)
    assert 0 < int(step) < STEPS

    server.client().restore("md", tmp_path / "results")
    for name in RESULTS:
        assert (tmp_path / "results" / name).read_bytes() == (tmp_path / name).read_bytes(), name
