"""A whole upload that is sealed now and committed later, as a front door uses the service."""

import os
from functools import partial

import pytest
import trio

from ckptserver import Denied, NotFound
from ckptserver.model.blocks import digest_of
from ckptserver.model.names import Job
from ckptserver.model.tree import FILE, Entry
from ckptserver.service.access import Caller, Identity
from ckptserver.service.incoming import StoreRequest
from ckptserver.service.outgoing import Range, RestoreRequest
from ckptserver.service.transfer import RESTORE, STORE, Transfer
from tests.support.spools import get, put, states

JOB, ALICE = Job("alice", "sim"), Caller("127.0.0.1", Identity("alice"))


def set_aside(server, content):
    async def store(service):
        request = StoreRequest(upload=os.urandom(16).hex(), group="tmp")
        async with service.store(Transfer(STORE, JOB, ALICE), request) as incoming:
            await incoming.begin()
            incoming.add_entry(Entry(FILE, b"data", 0o644, 0, len(content)))
            (block := service.context.pool.take_block(len(content)))[:] = content
            await incoming.add_data(block, digest_of(content))
            return await incoming.commit(1, len(content))

    return trio.from_thread.run(store, server.daemon.service, trio_token=server._token)


def test_it_is_unseen_and_survives_a_restart_until_its_commit(server, client):
    put(client, content=b"old")
    assert [set_aside(server, content).number for content in (b"first", b"second")] == [None] * 2
    server.restart()
    jobs = server.daemon.service.jobs
    assert (get(client), jobs.find_aside(ALICE, JOB, "tmp").bytes) == (b"old", 6)
    assert jobs.commit_aside(ALICE, JOB, "tmp") == 2
    assert (get(client), jobs.find_aside(ALICE, JOB, "tmp")) == (b"second", None)
    assert [each.state for each in client.verify("sim")] == ["good", "good"]


@pytest.mark.parametrize("how", ["dropped", "fenced"])
def test_once_it_has_gone_there_is_nothing_to_commit(server, client, how):
    jobs = server.daemon.service.jobs
    set_aside(server, b"new")
    if how == "fenced":
        client.start("sim")
    assert jobs.drop_aside(ALICE, JOB, "tmp") == (how == "dropped")
    with pytest.raises(NotFound):
        jobs.commit_aside(ALICE, JOB, "tmp")
    assert states(client) == {}


def test_it_can_be_read_by_its_name(server):
    async def read(service):
        request = RestoreRequest(group="tmp")
        async with service.restore(Transfer(RESTORE, JOB, ALICE), request) as outgoing:
            size = (await outgoing.open()).summary.bytes
            return b"".join(outgoing.pieces([Range(b"data", 0, size)], spans=False))

    read = partial(trio.from_thread.run, read, server.daemon.service, trio_token=server._token)
    with pytest.raises(NotFound):
        read()
    set_aside(server, b"new")
    assert read() == b"new"


@pytest.mark.parametrize("call", ["find_aside", "commit_aside", "drop_aside"])
def test_it_is_its_owners_alone(server, call):
    with pytest.raises(Denied):
        getattr(server.daemon.service.jobs, call)(Caller("::1", Identity("bob")), JOB, "tmp")
