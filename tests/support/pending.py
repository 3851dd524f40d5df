"""Making a pending upload, through the service as a front door does."""

import os

import trio

from ckptserver.model.blocks import digest_of
from ckptserver.model.names import Job
from ckptserver.model.tree import FILE, Entry
from ckptserver.service.access import Caller, Identity
from ckptserver.service.transfer.incoming import StoreRequest
from ckptserver.service.transfer.record import STORE, Transfer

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
