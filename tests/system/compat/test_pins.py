"""The release never prunes what a pin or a job's own count protects, and never feigns either."""

import pytest

from ckptserver import CheckpointError, Client
from tests.support.servers import eventually
from tests.support.spools import fill, get, pins, put
from tests.support.trees import make_tree
from tests.system.compat.fleets import Fleet
from tests.system.compat.users import User
from tests.system.compat.versions import CHECKOUT, Daemon

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PROTECTIONS = [{"pin": "best"}, {"keep": 100}]


@pytest.fixture
def connect(stack):
    return lambda daemon: stack.enter_context(
        Client(daemon.address, token=daemon.admin("token", "alice"))
    )


def test_the_releases_server_refuses_pins_and_counts_and_does_nothing(release, tmp_path, connect):
    with Daemon(release, tmp_path / "spool") as daemon:
        fill(client := connect(daemon), 2)
        for call in (
            lambda: put(client, pin="best"),
            lambda: put(client, keep=3),
            lambda: client.store("sim", __file__, pin="best"),
            lambda: client.start("sim", keep=3),
            lambda: client.pin("sim", "best"),
            lambda: client.unpin("sim", "best"),
            lambda: client.restore("sim", tmp_path / "target", pin="best"),
            lambda: get(client, pin="best"),
        ):
            with pytest.raises(CheckpointError, match=r"lacks (pins|keep); upgrade it"):
                call()
        assert (pins(client), client.jobs()[0].run) == ({1: [], 2: []}, 0)
        env = {"CKPT_SERVER": daemon.address}
        assert "PINS" not in CHECKOUT.run("ckpt", "ls", "alice/sim", env=env)


@pytest.mark.parametrize("asked", [*PROTECTIONS, {"pin": "best", "label": "s", "part": (0, 2)}])
def test_a_site_can_go_back_until_a_job_protects_a_checkpoint(release, tmp_path, connect, asked):
    spool = tmp_path / "spool"
    with Daemon(CHECKOUT, spool) as new:
        put(connect(new), keep=2)
    with Daemon(release, spool) as old:
        assert fill(connect(old), 1) == 2
    with Daemon(CHECKOUT, spool, "--max-keep", 100) as new:
        put(connect(new), **asked)
        assert len(new.events("format-raised")) == 1
    with pytest.raises(AssertionError, match="has format 2"), Daemon(release, spool):
        pass
    release.run("ckptserver", "check", "--repair", "--spool", spool, status=1)


def test_the_releases_client_works_beside_pins_and_removes_none(release, tmp_path, connect):
    with Daemon(CHECKOUT, tmp_path / "spool") as daemon:
        put(client := connect(daemon), pin="best", keep=1)
        user = User([release], tmp_path / "alice", [daemon.address], daemon.admin("token", "alice"))
        for step in "ab":
            user.ckpt("store sim", make_tree(user.folder / "state", {"f": step}))
        user.ckpt("rm sim --number 1", status=2)
        for line in ("finish sim", "history sim", "ls", "ls sim"):
            user.ckpt(line)
        assert pins(client) == {1: ["best"], 3: []}


@pytest.mark.parametrize("asked", PROTECTIONS)
def test_a_running_server_of_the_release_harms_nothing_and_stops(
    release, tmp_path, stack, new_bucket, monkeypatch, connect, asked
):
    """At first the old FORMAT is put back, as for a server that has not yet read the new one."""
    fleet = Fleet(tmp_path, stack, new_bucket(), monkeypatch)
    flags = "--collect-after", "2s", "--keep", 1
    old = stack.enter_context(Daemon(release, tmp_path / "a", *flags, env=fleet.env))
    lagging, first_format = connect(old), fleet.bucket.get("FORMAT").content
    fill(lagging, 1)
    with Daemon(CHECKOUT, tmp_path / "b", "--max-keep", 100, env=fleet.env) as new:
        put(client := connect(new), content=b"best", **asked)
        fill(client, 1)
        assert len(new.events("format-raised")) == 1
    raised = fleet.bucket.get("FORMAT").content
    fleet.bucket.put("FORMAT", first_format)
    fill(lagging, 1, "control")
    for call in (put, lambda it: it.finish("sim"), lambda it: it.remove("sim", number=2)):
        with pytest.raises(CheckpointError, match="cannot be read"):
            call(lagging)
    for _ in range(2):  # so that a whole sweep has passed the other job too
        fleet.bucket.put(f"data/alice/control/{'0' * 24}/pack-00000000", b"garbage")
        eventually(lambda: len(fleet.data_ids("control")) == 1, 120)
    lost = len(old.events("bucket-lost"))
    fleet.bucket.put("FORMAT", raised)
    eventually(lambda: len(old.events("bucket-lost")) > lost, 60)
    assert get(connect(fleet.start(CHECKOUT, "c")), number=2) == b"best"
