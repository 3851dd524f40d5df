"""Making a pending upload, through the service as a front door does."""

import os

import trio

from ckptserver.model.blocks import digest_of
from ckptserver.model.names import Job
from ckptserver.model.tree import FILE, Entry
from ckptserver.protocol.requests import Store
from ckptserver.service.access import Caller, Identity
from ckptserver.service.transfer.record import STORE, Transfer

JOB, ALICE = Job("alice", "sim"), Caller("127.0.0.1", Identity("alice"))


def set_aside(server, content):
    async def fill(block):
        block[:] = content
        return len(content)

    async def receive(incoming):
        incoming.add_entry(Entry(FILE, b"data", 0o644, 0, len(content)))
        await incoming.add_data(len(content), fill, digest_of(content))
        incoming.end(1, len(content))

    async def store(service):
        request = Store(job=str(JOB), upload=os.urandom(16).hex())
        return await service.store(Transfer(STORE, JOB, ALICE), request, receive, "tmp")

    return trio.from_thread.run(store, server.daemon.service, trio_token=server._token)
