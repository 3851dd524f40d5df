"""LAMMPS and CP2K, carried by the guide's own lines."""

import re
import subprocess

import pytest

from tests.support.carrying import PATIENCE, carry
from tests.support.commands import program, running
from tests.support.manual import blocks, recipe

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

GUIDE = "jobs/applications"
ENV = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OMPI_MCA_btl": "self",
    "OMPI_MCA_ess_singleton_isolated": "1",
}
LAMMPS_START = """\
units lj
lattice fcc 0.8442
region box block 0 6 0 6 0 6
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create 1.44 87287
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0
"""
# Sorted atoms and new neighbour lists at each restart file make the sums repeat to the last bit.
LAMMPS_SETTINGS = """\
atom_modify sort 20 0.0
neigh_modify every 20 delay 0 check no
thermo 20
thermo_modify flush yes
dump 1 all atom 20 atoms.dump
"""
LAMMPS_END = "write_dump all custom result id x y z vx vy vz modify sort id format float %.17g\n"
SOLVER = """\
#!/bin/sh
step=0 sum=0
[ "$CKPT_RESUMED" ] && read step sum < "$CKPT_SAVED"
while [ $step -lt 60 ]; do
    sleep 0.2
    step=$((step + 1)) sum=$((sum + step))
    echo $step $sum > state
done
"""
CP2K = """\
&GLOBAL
  PROJECT md
  RUN_TYPE MD
  PRINT_LEVEL LOW
&END GLOBAL
&MOTION
  &MD
    STEPS 32
    MAX_STEPS 32
    TIMESTEP 0.2
    TEMPERATURE 300
  &END MD
  &PRINT
    &RESTART
      &EACH
        MD 1
      &END EACH
    &END RESTART
  &END PRINT
&END MOTION
&FORCE_EVAL
  &DFT
    BASIS_SET_FILE_NAME GTH_BASIS_SETS
    POTENTIAL_FILE_NAME GTH_POTENTIALS
    &MGRID
      CUTOFF 50
      NGRIDS 1
    &END MGRID
    &SCF
      EPS_SCF 1e-9
      SCF_GUESS RESTART
    &END SCF
    &XC
      &XC_FUNCTIONAL PADE
      &END XC_FUNCTIONAL
    &END XC
  &END DFT
  &SUBSYS
    &CELL
      ABC 4 4 4
    &END CELL
    &COORD
      H 0 0 0
      H 0 0 0.8
    &END COORD
    &KIND H
      BASIS_SET DZV-GTH
      POTENTIAL GTH-PADE
    &END KIND
  &END SUBSYS
&END FORCE_EVAL
"""


def both_ways(server, root, line, inputs, name, flag):
    """The runs of the carried job, and the folders of its results and of an undisturbed run's."""

    def prepare(folder):
        for name, text in inputs.items():
            (folder / name).write_text(text)
        return ["sh", "-c", line]

    (alone := root / "alone/work").mkdir(parents=True)
    prepare(alone.parent)
    command = [program(name), flag, alone.parent / next(iter(inputs))]
    with running(command, ENV, cwd=alone, stdout=subprocess.DEVNULL) as undisturbed:
        legs = carry(server, root, prepare, in_scratch=True, env=ENV)
        assert undisturbed.wait(PATIENCE) == 0
    assert not any("no checkpoint" in leg.stderr for leg in legs[1:])
    server.client().restore("md", root / "results")
    return legs, root / "results", alone


def test_lammps_ends_with_the_atoms_of_an_undisturbed_run(server, tmp_path):
    [text] = blocks(GUIDE, "lammps")
    text = text.replace("restart 10000", LAMMPS_SETTINGS + "restart 200").replace(
        "1000000", "12000"
    )
    inputs = {"in.md": text + LAMMPS_END, "start.md": LAMMPS_START}
    legs, results, alone = both_ways(server, tmp_path, recipe("LAMMPS"), inputs, "lmp", "-in")
    assert int(re.search(r"Current step *: (\d+)", legs[-1].stdout)[1]) >= 600
    assert (results / "result").read_bytes() == (alone / "result").read_bytes()


def test_cp2k_ends_with_the_energies_of_an_undisturbed_run(server, tmp_path):
    def energies(folder):
        lines = (folder / "md-1.ener").read_text().splitlines()
        rows = [line.split() for line in lines if not line.startswith("#")]
        return {int(row[0]): [*map(float, row[2:6:2])] for row in rows}

    legs, results, alone = both_ways(
        server, tmp_path, recipe("CP2K"), {"md.inp": CP2K}, "cp2k", "-i"
    )
    assert int(re.search(r"Step number +(\d+)", legs[-1].stdout)[1]) > 3
    carried, expected = energies(results), energies(alone)
    assert carried.keys() == expected.keys()
    for step, row in expected.items():
        assert carried[step] == pytest.approx(row, abs=1e-6), step


def test_the_guides_line_for_any_program_that_writes_in_place(server, tmp_path):
    def prepare(folder):
        (folder / "solver").write_text(SOLVER)
        (folder / "solver").chmod(0o755)
        return ["sh", "-c", recipe("It writes in place")]

    legs = carry(server, tmp_path, prepare, in_scratch=True)
    assert (legs[-1].scratch / "work/state").read_text() == f"60 {sum(range(61))}\n"
