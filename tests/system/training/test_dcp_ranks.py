"""Writer and Reader under torchrun."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import running
from tests.support.manual import ROOT, blocks
from tests.support.programs import ends_with
from tests.support.servers import BIN, eventually
from tests.support.trees import MIB

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PET_LOCAL_ADDR": "127.0.0.1"}


def torchrun(server, ranks, *arguments):
    script = Path(__file__).with_name("ranks.py")
    command = [BIN / "torchrun", "--standalone", f"--nproc-per-node={ranks}", script, *arguments]
    env = os.environ | LOOPBACK | server.env() | {"CKPT_JOB": "train"}
    return subprocess.run(command, env=env, capture_output=True, text=True)


def results(server, ranks, *arguments):
    done = torchrun(server, ranks, *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_four_ranks_save_in_every_way_and_two_or_three_load_their_shares(serve):
    server = serve("--keep", "9")
    assert results(server, 4, "save_every_way") == [[1, 2, 3, 4, 5, 6]] * 4
    found = [(each.label, each.parts) for each in server.client().list("train")]
    assert found == [(f"step-{step}", 5) for step in range(1, 7)]
    for ranks in (2, 3):
        before = len(server.transfers())
        assert results(server, ranks, "load") == [6] * ranks
        assert max(each["bytes"] for each in server.transfers()[before:]) < (24 / ranks + 4) * MIB
    assert results(server, 2, "load_while_one_rank_has_chosen_an_older_checkpoint") == [6, 6]


def test_a_rank_that_dies_in_a_save_leaves_the_earlier_checkpoint_as_the_newest(server, client):
    assert results(server, 2, "save_again") == [8, 8]
    assert "SIGKILL" in torchrun(server, 2, "die_in_a_save").stderr
    assert [each.number for each in client.list("train")] == [1]
    assert client.jobs()[0].pending
    assert results(server, 2, "save_again") == [8, 8]


def test_every_rank_hears_of_one_ranks_failure_in_the_saving_process(server, client, nowhere):
    assert results(server, 2, "fail_unheard_in_the_saving_process", nowhere) == [True, True]
    assert not any(each.checkpoints for each in client.jobs())


@pytest.mark.parametrize(
    ("case", "step"),
    [
        ("raise_one_ranks_unheard_error_in_a_plain_save", 1),
        ("save_after_a_warning_to_every_process", 2),
    ],
)
def test_a_save_is_made_despite_trouble(server, case, step):
    assert results(server, 2, case) == [step, step]


def test_the_guides_sharded_training_is_evicted_and_killed_and_ends_with_the_same_weights(
    server, client
):
    [script] = [each for each in blocks("jobs/training", "sh") if "train_sharded" in each]

    def start(job):
        line = script.replace("run train", f"run {job}").replace("-node 4", "-node 2")
        env = LOOPBACK | server.env() | {"PATH": f"{BIN}:/usr/bin:/bin"}
        return running(["sh", "-c", f"exec {line}"], env, cwd=ROOT, stdout=subprocess.PIPE)

    def newest():
        return sum(each.newest or 0 for each in client.jobs() if each.job == "alice/train")

    def ending(job, status):
        ends_with(job, status)
        return job.stdout.read()

    with start("calm") as job:
        [weights] = re.findall("weights .*", ending(job, 0))
    with start("train") as job:
        eventually(newest, 300)
        job.terminate()
        ending(job, 99)
    evicted_at, seen = client.list("train")[-1].label.removeprefix("step-"), newest()
    with start("train") as job:
        assert job.stdout.readline() == f"training from step {evicted_at}\n"
        eventually(lambda: newest() > seen, 300)
        job.kill()
    with start("train") as job:
        assert weights in ending(job, 0)
    assert {each.state for each in client.jobs()} == {"finished"}
