"""Ranks under a real mpirun, on this host and on another."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from ckptserver.runner.processes.launchers import among
from ckptserver.runner.processes.tree import Process
from tests.support.carrying import carry, family, has_stored, started
from tests.support.commands import running
from tests.support.manual import recipe
from tests.support.warning import warn_all

pytestmark = pytest.mark.slow

SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_pml": "ob1",
}
RUN = "ckpt run sim --dir work --deadline 10m "


@pytest.fixture(scope="module")
def solver(tmp_path_factory):
    program = tmp_path_factory.mktemp("mpi") / "solver"
    subprocess.run(["mpicc", Path(__file__).with_name("slow_saver.c"), "-o", program], check=True)
    return program


@pytest.fixture
def how(tmp_path):
    return {"in_scratch": True, "env": SETTINGS | {"OUTSIDE": str(tmp_path)}}


def steps(root):
    file = root / "steps"
    return [int(line.split()[0]) for line in file.read_text().splitlines()] if file.exists() else []


def undisturbed():
    values = [1, 2]
    for step in range(1, 401):
        values = [(value * 31 + sum(values) + step) % 2**64 for value in values]
    return f"400 {values[0]}\n"


def test_the_guides_line_carries_ranks_that_need_three_seconds(server, tmp_path, solver, how):
    reached, warned_at = [], {}

    def line(scratch):
        shutil.copy(solver, scratch)
        reached.append(len(steps(tmp_path)))
        if len(reached) == 4:
            (tmp_path / "may-finish").touch()
        return recipe("MPI", every="1s" if len(reached) == 3 else "1h")

    def has_worked(leg):
        taken = steps(tmp_path)
        warned_at[leg.index] = taken[-1] if taken else 0
        return len(taken) > reached[-1] + 10

    legs = carry(server, tmp_path, line, evict_when=has_worked, kill_when=has_stored, **how)
    assert (legs[-1].scratch / "work/result").read_text() == undisturbed()
    taken = steps(tmp_path)
    assert all(taken[reached[index + 1]] > warned_at[index] for index in (0, 1))


def is_shielded(leg):
    """An mpirun that a script has started is found only after a while."""
    found = [Process(pid, "", 0, 0, False, 0) for pid in family(leg.process.pid)]
    return all(each.process.blocks(signal.SIGTERM) for each in among(found).values())


def evict(server, root, line, how, warn):
    """Checks that the run stores the step at which the warning came."""
    with started(server, root, line, **how) as leg:
        leg.wait_until(lambda _: steps(root) and is_shielded(leg))
        reached = steps(root)[-1]
        warn(leg.process.pid)
        leg.ends_with(99)
    with server.client().checkpoint("sim") as saved:
        for name in ("rank0", "rank1"):
            step, _ = saved.open(name).read().split()
            assert int(step) >= reached
    assert "warning:" not in leg.stderr


def only_us(pid):
    os.kill(pid, signal.SIGUSR2)


def everyone(pid):
    warn_all(pid, signal.SIGTERM)


@pytest.mark.parametrize("warn", [only_us, everyone])
@pytest.mark.parametrize(
    "rest",
    [
        "-- mpirun -n 2 {} 15 85",
        "--watch state -- sh -c 'mpirun -n 2 {} 15 0; echo done'",
        "-- sh -c 'mpirun -n 2 {} 15 85 & trap \"kill $!\" TERM; wait; wait $!'",
        "--save-signal USR1 --watch state -- mpirun -n 2 {}",
        "--save-signal USR1 --watch state -- sh -c 'mpirun -n 2 {}; echo done'",
    ],
)
def test_the_ranks_get_their_whole_deadline(server, tmp_path, solver, how, rest, warn):
    line = RUN + rest.format(solver)
    evict(server, tmp_path, line, how, warn)


def test_a_rank_that_is_done_first_does_not_have_the_others_killed(server, tmp_path, how):
    (tmp_path / "rank.sh").write_text("""
        r=$OMPI_COMM_WORLD_RANK
        trap 'sleep $((r * 4)); echo 1 1 > rank$r; exit 85' TERM
        touch ready$r
        until [ -e ready0 ] && [ -e ready1 ]; do sleep 0.05; done
        echo 1 >> "$OUTSIDE/steps"
        while :; do sleep 0.05; done""")
    evict(server, tmp_path, RUN + f"-- mpirun -n 2 sh {tmp_path}/rank.sh", how, only_us)


def test_a_shielded_rank_is_still_found_in_the_working_directory(server, tmp_path, solver, how):
    (tmp_path / "may-finish").touch()
    line = RUN + f"--save-signal USR1 --cwd {solver.parent} -- mpirun -n 1 solver"
    with started(server, tmp_path, line, **how) as leg:
        leg.ends_with(0)


@pytest.fixture
def other_host(stack, tmp_path, how):
    """It runs what mpirun gives to ssh, under another name and as no descendant of the job's."""
    if os.geteuid():
        pytest.skip("a second host name needs root")
    os.mkfifo(pipe := tmp_path / "commands")
    (ssh := tmp_path / "rsh").write_text(f'#!/bin/sh\nshift; echo "$*" > {pipe}; exec sleep 600\n')
    ssh.chmod(0o755)
    how["env"] |= {"OMPI_MCA_plm_rsh_agent": str(ssh), "OMPI_MCA_orte_leave_session_attached": "1"}
    how["env"] |= {"PRTE_MCA_plm_ssh_agent": str(ssh), "PRTE_MCA_prte_leave_session_attached": "1"}
    how["env"] |= {"PRTE_MCA_prte_if_include": "lo"}
    server = ["unshare", "--uts", "sh", "-c", f'hostname other; sh -c "$(cat {pipe})"; true']
    return stack.enter_context(running(server, how["env"]))


def test_ranks_on_another_host_are_shielded_and_asked(server, tmp_path, solver, how, other_host):
    def warn(pid):
        for daemon in family(other_host.pid)[1:]:
            if Path(f"/proc/{daemon}/comm").read_text() not in ("sh\n",):
                os.kill(daemon, signal.SIGTERM)
        os.kill(pid, signal.SIGTERM)

    flags = f"--save-signal USR1 --watch state -- mpirun -H localhost,other {solver}"
    evict(server, tmp_path, RUN + flags, how, warn)
    other_host.wait(60)
