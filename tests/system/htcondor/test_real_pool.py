"""Jobs in a real HTCondor pool. `make condor-test` installs it."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.commands import succeeded
from tests.support.manual import blocks
from tests.support.servers import ProcessServer
from tests.support.trees import contents
from tests.system.htcondor.pool import HELD, Pool

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

NAMES = ["a b", "a#b", "a?b", "a?c", "größe-値", "a%20b", 'a"b', "a\\b", "-a", "0000/nested"]


@pytest.fixture(scope="module", params=os.environ.get("CONDOR_SUITES", "trixie").split())
def site(request, tmp_path_factory):
    installed = os.environ.get("CONDOR_INSTALLED") or pytest.skip("run `make condor-test`")
    with (
        ProcessServer(tmp_path_factory.mktemp("site") / "spool", "--keep", 1) as server,
        Pool(installed, request.param, server) as pool,
    ):
        yield server, pool


@pytest.fixture
def server(site):
    server, pool = site
    yield server
    pool.run("condor_rm", "-all")
    server.restart()


@pytest.fixture
def pool(site):
    return site[1]


class Job:
    """job.sh, submitted with the manual's submit file and these further lines."""

    def __init__(self, pool, server, *lines):
        self._pool, self._client = pool, server.client()
        self.folder = folder = Path(tempfile.mkdtemp(prefix="job", dir=pool.folder))
        shutil.copy(Path(__file__).with_name("job.sh"), folder)
        (folder / "names").write_text("".join(f"{name}\n" for name in NAMES))
        (folder / "ckpt.token").write_text(server.token())
        (folder / "trace").touch()
        own = ["executable = job.sh", f"arguments = {folder}", "log = events", "output = out"]
        text = pool.from_the_manual("submit") + "\n".join([*own, *lines, "queue\n"])
        (folder / "submit").write_text(text)
        pool.hand_over(folder, *folder.iterdir())

    def submit(self):
        printed = self._pool.run("condor_submit", "-terse", "submit", cwd=self.folder)
        self.id = succeeded(printed).split()[-1]
        self._global_id = self.ad["GlobalJobId"].replace("#", "_")
        self.wait_for_trace("begins", 0)
        return self

    @property
    def ad(self):
        return self._pool.ad(self.id)

    @property
    def trace(self):
        lines = (self.folder / "trace").read_text().splitlines()
        return [int(line) if line.isdigit() else line for line in lines]

    @property
    def stored(self):
        """The server's name for it, in a list that is empty if it has none."""
        return [job.job for job in self._client.jobs() if job.job.endswith(self._global_id)]

    @property
    def checkpoints(self):
        return {each.label: each for job in self.stored for each in self._client.list(job)}

    def wait_for_trace(self, *end):
        self._pool.wait_for(lambda: self.trace[-len(end) :] == list(end))

    def advance(self, *steps):
        for step in steps:
            (self.folder / f"allow{step}").touch()
            self.wait_for_trace(step)

    def vacate(self):
        succeeded(self._pool.run("condor_vacate_job", self.id))

    def wait_until_held(self):
        return self._pool.wait_for(lambda: (ad := self.ad)["JobStatus"] == HELD and ad)

    def finish(self):
        (self.folder / "finish").touch()
        self._pool.wait_for(lambda: not self.ad)
        assert "Normal termination (return value 0)" in (self.folder / "events").read_text()
        self._pool.wait_for(lambda: not self.stored)


def test_a_job_checkpoints_six_times_is_vacated_resumes_and_leaves_nothing(pool, server):
    job = Job(pool, server).submit()
    job.advance(1, 2, 3, 4, 5, 6)
    pool.wait_for(lambda: "0000" not in job.checkpoints)
    assert list(job.checkpoints)[-2:] == ["0004", "0005"]
    job.vacate()
    job.wait_for_trace("begins", 6)
    job.advance(7)
    job.finish()
    assert job.trace == ["begins", 0, 1, 2, 3, 4, 5, 6, "begins", 6, 7]
    assert "held" not in (job.folder / "events").read_text()
    assert server.client().jobs() == []
    pool.wait_for(lambda: not list(server.spool.rglob("files")))


def test_outages_during_an_upload_and_a_download_lose_no_progress(pool, server):
    job = Job(pool, server, f"checkpoint_destination = ckpt://{server.address}/alice/a/").submit()
    job.advance(1)
    server.stop()
    job.advance(2)
    assert "held" not in (job.folder / "events").read_text()
    server.start()
    assert list(job.checkpoints) == ["0000"]
    job.advance(3)

    server.stop()
    job.vacate()
    pool.wait_for(lambda: "Code 13 Subcode 1024" in (job.folder / "events").read_text())
    assert "cannot reach the server" in (job.folder / "events").read_text()
    server.start()
    job.wait_for_trace("begins", 3)
    job.advance(4)
    job.finish()
    assert job.trace == ["begins", 0, 1, 2, 3, "begins", 3, 4]


def test_a_lost_checkpoint_gives_way_to_the_one_before_or_holds_the_job(pool, server):
    job = Job(pool, server).submit()
    job.advance(1, 2)
    (job.folder / "allow2").rename(job.folder / "withdrawn")
    newest = job.checkpoints["0001"]
    for path in server.spool.glob(f"jobs/alice/*/{newest.number:06}/files/state/step"):
        path.write_text("9\n")
    job.vacate()
    if pool.version >= (25, 14):
        job.wait_for_trace("begins", 1)
        job.advance(2)
        job.finish()
    else:
        ad = job.wait_until_held()
        assert (ad["HoldReasonCode"], ad["HoldReasonSubCode"]) == (13, 7 * 256)
        assert "damaged" in ad["HoldReason"]
        assert list(job.checkpoints) == ["0000", "0001"]
        succeeded(pool.run("condor_rm", job.id))
        pool.wait_for(lambda: not job.stored)


def test_a_job_without_a_token_is_held_at_its_first_checkpoint(pool, server):
    job = Job(pool, server, "transfer_input_files =").submit()
    (job.folder / "allow1").touch()
    assert job.wait_until_held()["HoldReasonCode"] == 36


def test_inputs_and_outputs_travel_beside_checkpoints(pool, server, tree, target):
    client, url = server.client(), f"ckpt://{server.address}/alice"
    client.store("data", tree({"set/input": "42"}))
    job = Job(
        pool,
        server,
        f"transfer_input_files = ckpt.token, {url}/data/set/input",
        f"output_destination = {url}/results/1",
        "transfer_output_files = input, state",
    )
    job.submit().advance(1)
    job.vacate()
    job.wait_for_trace("begins", 1)
    job.finish()
    client.restore("alice/results/1", target)
    assert contents(target).items() >= {"input": b"42", "state/step": b"1\n"}.items()


def test_a_stored_credential_serves_both_directions(pool, server):
    if pool.version < (25, 14):
        pytest.skip("this HTCondor stores no access token without a credential monitor")
    job = Job(pool, server, "use_oauth_services = ckpt", "transfer_input_files =")
    succeeded(pool.run("sh", "-ec", *blocks("jobs/htcondor", "sh"), cwd=job.folder))
    job.submit().advance(1)
    job.vacate()
    job.wait_for_trace("begins", 1)
    job.finish()
