"""Jobs go only when their owner, or a policy that the admin switched on, says so."""

import time

import pytest

from ckptserver import NotFound, Superseded
from tests.support.servers import eventually
from tests.support.spools import get, put
from tests.support.trees import flip_bit


@pytest.fixture
def pass_days(monkeypatch):
    """With `truly=False`, only the wall clock jumps."""
    wall, steady, shifts = time.time, time.monotonic, [(0, 0)]

    def read():
        return tuple(clock() + by for clock, by in zip((wall, steady), shifts[-1], strict=True))

    def step(days, truly=True):
        shifts.append((shifts[-1][0] + days * 86400, shifts[-1][1] + days * 86400 * truly))

    monkeypatch.setattr(time, "time", lambda: read()[0])
    monkeypatch.setattr("ckptserver.service.maintenance.clock._read", read)
    return step


def left_after_sweep(server):
    server.daemon.service.expiry.sweep()
    return [job.job.removeprefix("alice/") for job in server.client().jobs()]


def test_nothing_expires_by_default(server, client, pass_days):
    put(client, "done")
    put(client, "idle")
    client.finish("done")
    pass_days(10_000)
    assert left_after_sweep(server) == ["done", "idle"]


def test_a_finished_job_expires_counted_from_its_finish(serve, pass_days):
    server = serve("--expire-finished", "7d")
    client = server.client()
    for job in ("done", "open", "reopened"):
        put(client, job)
    pass_days(30)
    client.finish("done")
    client.finish("reopened")
    client.start("reopened", reopen=True)
    pass_days(6)
    assert left_after_sweep(server) == ["done", "open", "reopened"]
    pass_days(2)
    assert left_after_sweep(server) == ["open", "reopened"]
    assert server.metric("ckptserver_expired_total", kind="finished") == 1
    with pytest.raises(Superseded):
        put(client, "done", run=0)


def test_pinning_is_a_use_and_pins_expire_with_their_job(serve, pass_days):
    server = serve("--expire-idle", "7d")
    put(client := server.client())
    pass_days(6)
    client.pin("sim", "best")
    pass_days(6)
    assert left_after_sweep(server) == ["sim"]
    pass_days(2)
    assert left_after_sweep(server) == []


def test_any_use_keeps_a_job_from_being_idle(serve, pass_days):
    server = serve("--expire-idle", "7d")
    client = server.client()
    for job in ("held", "idle", "restored", "started", "stored", "unreadable"):
        put(client, job)
    flip_bit(server.job_folder("alice/unreadable") / "job.json")
    with open(server.job_folder("alice/idle") / "history", "a") as history:
        history.write('{"event": "store", "time": "garbled"}\n')
    pass_days(6)
    get(client, "restored")
    client.start("started")
    put(client, "stored")
    pass_days(2)
    with client.checkpoint("held"):
        assert left_after_sweep(server) == ["held", "restored", "started", "stored", "unreadable"]


def test_a_job_that_is_stored_to_during_the_sweep_stays(server, client):
    put(client)
    (seen,) = server.daemon.spool.jobs("alice")
    put(client)
    assert not server.daemon.service.jobs.remove_unchanged(seen)
    assert get(client) == b"state"


def test_a_tombstone_fences_for_its_time_and_then_leaves_nothing(server, client, pass_days):
    put(client, run=client.start("sim").number)
    client.remove("sim")
    pass_days(29)
    left_after_sweep(server)
    with pytest.raises(Superseded):
        put(client, run=1)
    pass_days(2)
    left_after_sweep(server)
    assert not server.job_folder("alice/sim").exists()
    assert put(client) == 1


def test_the_daemon_sweeps_by_itself(serve):
    server = serve("--expire-idle", "100ms", "--expire-tombstones", "100ms")
    put(server.client())
    eventually(lambda: not server.job_folder("alice/sim").exists())
    assert server.metric("ckptserver_expired_total", kind="idle") == 1


def test_rm_idle_takes_only_the_callers_idle_jobs(server, client, pass_days):
    put(client, "old")
    put(bob := server.client("bob"), "old")
    pass_days(31)
    put(client, "new")
    dry = server.ckpt("rm", "--idle", "30d", "--dry-run").stdout
    assert "alice/old" in dry
    assert "would remove 1 job" in dry
    assert len(client.list("old")) == 1
    assert server.client(token=server.token(job="new")).remove_idle("30d") == []
    assert "removed 1 job" in server.ckpt("rm", "--idle", "30d").stdout
    with pytest.raises(NotFound):
        get(client, "old")
    assert get(client, "new") == get(bob, "old") == b"state"


EXPIRING = ("--expire-idle", "30d", "--expire-finished", "30d")


def make_one_of_each(client):
    put(client, "done")
    client.finish("done")
    put(client, "live")
    put(client, "removed", run=client.start("removed").number)
    client.remove("removed")
    put(client, "parts", label="step", part=(0, 2))


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(("before", "after"), [(0, 90), (-90, 90), (-90, 200), (90, 90)])
def test_a_clock_that_jumps_expires_nothing(serve, pass_days, before, after, restart):
    server = serve(*EXPIRING)
    client = server.client()
    pass_days(before, truly=False)
    make_one_of_each(client)
    if restart:
        server.stop()
    pass_days(after, truly=False)
    if restart:
        server.start()
    assert left_after_sweep(server) == ["done", "live", "parts"]
    assert client.remove_idle("30d") == []
    with pytest.raises(Superseded):
        put(client, "removed", run=1)
    assert put(client, "parts", label="step", part=(1, 2)) == 1


@pytest.mark.parametrize("jump", [90, -90])
def test_after_a_jump_jobs_expire_by_the_time_that_has_truly_passed(serve, pass_days, jump):
    server = serve(*EXPIRING)
    pass_days(jump, truly=False)
    put(server.client())
    pass_days(29)
    server.restart()
    assert left_after_sweep(server) == ["sim"]
    pass_days(2)
    assert left_after_sweep(server) == []


def test_a_jump_that_is_taken_back_delays_no_expiry(serve, pass_days):
    server = serve(*EXPIRING)
    put(server.client())
    pass_days(90, truly=False)
    assert left_after_sweep(server) == ["sim"]
    pass_days(-90, truly=False)
    pass_days(31)
    assert left_after_sweep(server) == []
