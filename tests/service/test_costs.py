"""Work that must not grow with what the server already holds. It is counted, never timed."""

import os
import sys
from collections import Counter

import pytest

from ckptserver.model.names import Job
from ckptserver.service.access import Caller, Identity
from ckptserver.service.transfer.record import STORE, Transfer
from ckptserver.service.transfer.reservations import Reservation
from ckptserver.storage.spool import jobfolder
from ckptserver.storage.usage import Usage
from tests.support.spools import get, put, states, stored_file


@pytest.fixture
def few_read_afresh(monkeypatch):
    monkeypatch.setattr(jobfolder, "ALWAYS_READ", 2)


def test_a_store_reads_no_more_manifests_when_more_are_kept(few_read_afresh, serve, monkeypatch):
    client, read = serve("--keep", 100, "--quota", "1G").client(), jobfolder.read_summary
    reads = Counter()

    def counted(folder):
        reads[number] += 1
        return read(folder)

    monkeypatch.setattr(jobfolder, "read_summary", counted)
    for number in range(1, 25):
        assert put(client, content=b"%d" % number) == number
    assert 0 < reads[24] <= 1.5 * reads[6]


def test_a_job_with_many_checkpoints_still_follows_its_files(few_read_afresh, serve):
    server = serve("--keep", 5)
    client = server.client()
    for number in range(1, 7):
        put(client, content=b"%d" % number)
    client.remove("sim", number=4), states(client)
    assert list(states(client)) == [2, 3, 5, 6]
    os.truncate(stored_file(server, 6, "manifest.jsonl"), 10)
    assert states(client)[6] == "damaged"
    os.rename(stored_file(server, 3, ""), server.spool / "elsewhere")
    assert list(states(client)) == [2, 5, 6]
    os.truncate(stored_file(server, 2, "manifest.jsonl"), 10)
    assert [each.state for each in client.verify("sim")] == ["damaged", "good", "damaged"]
    assert get(client) == b"5"


def test_a_reservation_takes_no_more_steps_beside_many_others(serve):
    space = serve("--quota", "1G", "--min-free", 0).daemon.service._space

    def reserve(name):
        transfer = Transfer(STORE, Job("alice", name), Caller("127.0.0.1", Identity("alice")))
        space.reserve(Reservation(transfer), Usage(100, 100))

    def lines_run(name):
        lines = []
        tracer = sys.gettrace()

        def trace(*_):
            lines.append(None)
            return trace

        sys.settrace(trace)
        try:
            reserve(name)
        finally:
            sys.settrace(tracer)
        return len(lines)

    reserve("first")
    alone = lines_run("second")
    for index in range(300):
        reserve(f"job{index}")
    assert lines_run("last") < alone + 100
    assert space.outstanding == 303 * 100
