"""Jobs with a past, on a real daemon that runs in the test's process."""

import os
import time
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from ckptserver.protocol.requests import Leave
from tests.support.platforms import elsewhere
from tests.support.spools import get, put
from tests.support.wire import logged_in


@contextmanager
def ago(seconds):
    """The clock of the client and of a daemon in a thread is set back."""
    real = time.time
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: real() - seconds)
        yield


def leave(client, run, ending, detail=None):
    """As `ckpt run` does."""
    client._ops.ask(Leave(job=run.job, run=run.number, ending=ending, detail=detail))


def broken_store(server, job, owner="alice"):
    logged = len(server.transfers())
    with logged_in(server, owner) as peer:
        peer.begin_store(job, size=4096)
    server.transfers(logged + 1)


def play_run(server, job, host, began, saves, ending=None, size=1000, source="127.0.0.1"):
    """The times are minutes ago. `ending` is a time and a word, and for a failure its cause."""
    owner = job.partition("/")[0]
    with elsewhere(server, owner, source, host=host) as client:
        with ago(60 * began):
            run = client.start(job)
            if run.resume_from:
                get(client, job)
        for minutes in saves:
            with ago(60 * minutes):
                put(client, job, os.urandom(size), label=f"step-{100 * (2000 - minutes)}")
        if ending:
            with ago(60 * ending[0]):
                client.finish(job) if ending[1] == "finished" else leave(client, run, *ending[1:])


def play_a_day(server, size=1000):
    """Three owners' jobs, which between them meet with all that a report tells of."""
    play = partial(play_run, server, size=size)
    play("alice/climate", "node03", 700, [660, 620, 580], (562, "evicted"))
    play("alice/climate", "node17", 540, [500, 460])
    with ago(60 * 425):
        broken_store(server, "alice/climate")
    play("alice/climate", "node08", 370, [330, 290, 250, 210], (178, "failed", "solver exited 3"))
    play("alice/climate", "gpu02", 150, [110, 70, 30])
    play("bob/protein-fold", "node11", 420, [], (290, "evicted"))
    play("bob/protein-fold", "node05", 260, [], (95, "evicted"))
    play("carol/llm-7b", "gpu01", 900, [840, 780, 720], (715, "evicted"), size=4 * size)
    play("carol/llm-7b", "gpu04", 640, [580, 520, 460, 400], size=4 * size)
    play("bob/mesh", "node21", 1300, [1200, 1100], (1090, "finished"))
    play("bob/lattice", "node09", 200, [160, 120], (119, "evicted"), size=2 * size)
    for task in range(8):
        play(f"alice/sweep.task{task}", f"node3{task}", 50, [35 - task, 20 - task, 8 - task])
    for minutes in (1010, 415, 400, 390, 380, 350, 340, 290):
        with ago(60 * minutes), elsewhere(server, "bob", "127.0.4.1", os="rocky-8") as client:
            with suppress(ZeroDivisionError), client.upload("lattice") as upload:
                logged = len(server.transfers())
                with upload.open("data") as file:
                    file.write(os.urandom(5 << 20))
                raise ZeroDivisionError
            server.transfers(logged + 1)
