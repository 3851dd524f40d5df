"""The commands of the guide to training, as they stand there. test_dcp_ranks.py has the last."""

import subprocess

import pytest

from tests.support.commands import running
from tests.support.manual import ROOT, blocks
from tests.support.programs import ends_with
from tests.support.servers import BIN, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def start(server, job, cwd):
    [line] = [each for each in blocks("jobs/training", "sh") if f"run {job} " in each]
    line = line.replace("/tmp/", f"{server.spool.parent}/")
    env = server.env() | {"PATH": f"{BIN}:/usr/bin:/bin", "OMP_NUM_THREADS": "1"}
    return running(["sh", "-c", f"exec {line}"], env, cwd=cwd, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize(("job", "result"), [("lightning", "best.pt"), ("trainer", "model")])
def test_a_frameworks_example_finishes_with_its_result(server, client, target, job, result):
    with start(server, job, ROOT) as process:
        ends_with(process, 0)
    assert client.restore(job, to=target).finished
    assert (target / result).exists()


def test_the_plain_loop_saves_at_an_eviction_and_goes_on_from_there(server, client, tmp_path):
    [script] = [each for each in blocks("jobs/training", "python") if "background=True" in each]
    (tmp_path / "loop.py").write_text(script)
    with start(server, "loop", tmp_path) as process:
        eventually(lambda: any(each.checkpoints for each in client.jobs()), 200)
        process.terminate()
        ends_with(process, 99)
    evicted = client.list("loop")[-1]
    with start(server, "loop", tmp_path) as process:
        ends_with(process, 0)
    [last] = client.list("loop")
    saves_left = 20 - int(evicted.label.removeprefix("step-")) // 1000
    assert (last.label, last.number) == ("step-20000", evicted.number + saves_left)
