"""A whole upload that is sealed now and committed later, as a front door uses the service."""

from functools import partial

import pytest
import trio

from ckptserver import Denied, NotFound
from ckptserver.protocol.requests import Restore
from ckptserver.service.access import Caller, Identity
from ckptserver.service.transfer.outgoing import Range
from ckptserver.service.transfer.record import RESTORE, Transfer
from tests.support.pending import ALICE, JOB, set_aside
from tests.support.spools import get, put, states


def test_it_is_unseen_and_survives_a_restart_until_its_commit(server, client):
    put(client, content=b"old")
    assert [set_aside(server, content).number for content in (b"first", b"second")] == [None] * 2
    server.restart()
    jobs = server.daemon.service.jobs
    assert (get(client), jobs.find_pending(ALICE, JOB, "tmp").bytes) == (b"old", 6)
    assert jobs.commit_pending(ALICE, JOB, "tmp") == 2
    assert (get(client), jobs.find_pending(ALICE, JOB, "tmp")) == (b"second", None)
    assert [each.state for each in client.verify("sim")] == ["good", "good"]


@pytest.mark.parametrize("how", ["dropped", "fenced"])
def test_once_it_has_gone_there_is_nothing_to_commit(server, client, how):
    jobs = server.daemon.service.jobs
    set_aside(server, b"new")
    if how == "fenced":
        client.start("sim")
    assert jobs.drop_pending(ALICE, JOB, "tmp") == (how == "dropped")
    with pytest.raises(NotFound):
        jobs.commit_pending(ALICE, JOB, "tmp")
    assert states(client) == {}


def test_it_can_be_read_by_its_name(server):
    async def read(service):
        request = Restore(job=str(JOB))
        async with service.restore(Transfer(RESTORE, JOB, ALICE), request, "tmp") as outgoing:
            size = outgoing.summary.bytes
            return b"".join(outgoing.pieces([Range(b"data", 0, size)], spans=False))

    read = partial(trio.from_thread.run, read, server.daemon.service, trio_token=server._token)
    with pytest.raises(NotFound):
        read()
    set_aside(server, b"new")
    assert read() == b"new"


@pytest.mark.parametrize("call", ["find_pending", "commit_pending", "drop_pending"])
def test_it_is_its_owners_alone(server, call):
    with pytest.raises(Denied):
        getattr(server.daemon.service.jobs, call)(Caller("::1", Identity("bob")), JOB, "tmp")
