"""The release's server knows no activities and no filters, so the client makes up for it."""

import pytest

from ckptserver import Client, Denied
from ckptserver.cli.ckpt.completion.names import job_names
from ckptserver.client.listing import list_jobs
from ckptserver.protocol.requests import Jobs
from tests.support.pasts import leave
from tests.support.spools import put
from tests.system.compat.versions import CHECKOUT, Daemon

pytestmark = pytest.mark.slow

FILTERS = [
    {},
    {"match": "f*"},
    {"match": "alice/?[vu]*", "owner": "alice"},
    {"activity": ["failed", "finished"]},
    {"newer_than": "1h"},
    {"older_than": "1h"},
]


def listings(client):
    fields = ("job", "activity", "heard", "host", "detail", "trouble", "saved")
    return [
        [
            [getattr(job, name) for name in fields if (name, job.state) != ("heard", "finished")]
            for job in client.jobs(**filters)
        ]
        for filters in FILTERS
    ]


def test_both_servers_give_the_same_lists_and_a_report(release, tmp_path, monkeypatch):
    with Daemon(release, tmp_path / "spool") as old:
        env = {"CKPT_SERVER": old.address, "CKPT_TOKEN": old.admin("token", "alice")}
        with Client(old.address, token=env["CKPT_TOKEN"]) as client:
            for ending in ("evicted", "failed"):
                run = client.start(ending)
                put(client, ending), leave(client, run, ending, "exited 3")
            put(client, "finished"), client.finish("finished"), put(client, "no-run")
            for _ in range(3):
                client.start("running")
            made_up = listings(client)
            assert [f"alice/{job[1]}" for job in made_up[0]] == [job[0] for job in made_up[0]]
            assert [*map(len, made_up)] == [5, 2, 2, 2, 4, 0]
            beyond = [job.activity for job in list_jobs(client._ops, Jobs(), look_up=1)]
            assert beyond == [None, None, "finished", None, "running"]
            with pytest.raises(Denied):
                client.jobs(owner="bob")
        for job, words in {(): "1 of 5 jobs is at risk", ("evicted",): "Safe up to"}.items():
            assert words in CHECKOUT.run("ckpt", "report", *job, "--output", "-", env=env)
        monkeypatch.setenv("CKPT_TOKEN", env["CKPT_TOKEN"])
        assert job_names("f", old.address).keys() == {"failed", "finished"}
    with (
        Daemon(CHECKOUT, tmp_path / "spool") as new,
        Client(new.address, token=env["CKPT_TOKEN"]) as client,
    ):
        assert listings(client) == made_up
