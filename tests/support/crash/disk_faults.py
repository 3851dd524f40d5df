"""Making one disk call of a store fail, and checking what is left."""

import errno
import itertools
import os
import sys
import threading
from contextlib import suppress

from xxhash import xxh3_128_digest

from tests.support import wire
from tests.support.crash.calls import CHANGING, READING, intercepted, open_files_in, os_error
from tests.support.servers import eventually
from tests.support.trees import MIB, contents, noise

EARLIER = {"model": noise(MIB) + b"earlier", "logs/out": b"step 1"}
LATER = {"model": noise(MIB) + bytes(MIB) + noise(MIB, 1) + b"later", "logs/out": b"step 2"}
CALLS = (*CHANGING, *READING, "close", "posix_fadvise", "sync_file_range")
_STORE_MODULES = (
    "ckptserver.service.jobs",
    "ckptserver.service.stores",
    "ckptserver.service.reporting.recorder",
    "ckptserver.service.transfer.incoming",
    "ckptserver.system.disk.syncbatch",
    "ckptserver.system.disk.writequeue",
)


def within_a_store():
    frame = sys._getframe()
    while frame and frame.f_globals["__name__"] not in _STORE_MODULES:
        frame = frame.f_back
    return frame is not None and threading.current_thread() is not threading.main_thread()


class Fault:
    def __init__(self, step, number, lasting):
        self.struck, self.passed = [], []
        self._steps = itertools.count()
        self._step, self._number, self._lasting = step, number, lasting

    def __call__(self, name, call):
        if not within_a_store():
            return call()
        step = next(self._steps)
        if step < self._step or (step > self._step and not self._lasting):
            self.passed.append(name)
            return call()
        if name == "close":  # Linux closes the descriptor even when it reports an error
            call()
        self.struck.append(name)
        raise os_error(self._number)


def send_store(server, upload, kind, commit=True):
    """By hand, so that no retry hides an answer. A `plain` store sends its first block too."""
    first, zeros, *rest = (LATER["model"][at : at + MIB] for at in range(0, 4 * MIB, MIB))
    with wire.logged_in(server) as peer:
        answer = peer.begin_store("sim", upload=upload, delta=kind == "delta")
        if answer["type"] != "ready":
            return answer
        with suppress(ConnectionError):
            peer.send("folder", path="logs", mode=0o755, mtime_ns=0)
            peer.send_file("logs/out", LATER["logs/out"])
            peer.send("file", path="model", mode=0o644, mtime_ns=0, size=len(LATER["model"]))
            held = wire.frame(wire.HELD, size=MIB, digest=xxh3_128_digest(first))
            peer.socket.sendall(wire.frame(wire.DATA, first) if kind == "plain" else held)
            if not commit:
                return None
            peer.socket.sendall(wire.frame(wire.ZEROS, size=MIB, digest=xxh3_128_digest(zeros)))
            peer.socket.sendall(b"".join(wire.frame(wire.DATA, block) for block in rest))
            peer.send("commit", files=2, bytes=sum(map(len, LATER.values())))
        while (answer := peer.receive())["type"] not in ("ok", "error"):
            pass
        return answer


def check_nothing_is_held(server, client, resumable):
    spool, pool = server.daemon.spool, server.daemon._opened.pool
    spool.drop_uploads(0 if resumable else 3600)  # as the daemon does every half minute
    spool.reclaim()
    assert os.listdir(spool.layout.uploads) == os.listdir(spool.layout.trash) == []
    assert client.status()["stores_active"] == 0
    assert not server.daemon.service._space.ledger._held
    assert len(pool._free) == pool._blocks
    eventually(lambda: open_files_in(server.spool) == ["lock"], 5)


def inject_at(steps, server, source, target, kind, number, lasting):
    client, service = server.client(), server.daemon.service
    refusals = 0

    def settle():
        eventually(lambda: not service.transfers)

    earlier = client.store("sim", source).number
    for step in steps:
        upload = f"{step:032}"
        if kind == "resumed":
            logged = len(server.transfers())
            send_store(server, upload, "plain", commit=False)
            server.transfers(logged + 1)
        settle()
        with intercepted(CALLS, fault := Fault(step, number, lasting)):
            answer = send_store(server, upload, kind)
            settle()
        print(step, fault.struck[:3], answer)
        if answer["type"] == "error":
            refusals += 1
            # Stored data that cannot be read is damage, or a block that must be sent after all.
            codes = {
                errno.ENOSPC: ["no-space"],
                errno.EIO: ["disk-error", "damaged", "stale-block"],
            }
            assert answer["code"] in codes[number] + ["stale-block"] * (kind == "resumed")
            assert answer["code"] == "stale-block" or os.strerror(number) in answer["message"]
        else:
            assert {"fsync", "pwritev"}.isdisjoint(fault.struck[:1]) or number == errno.ENOSPC
        # An upload that failed before it was opened again is still there to be resumed.
        unopened = kind == "resumed" and "mkdir" not in fault.passed + fault.struck
        check_nothing_is_held(server, client, unopened or answer.get("code") == "stale-block")
        if answer["type"] == "ok":
            client.verify("sim")
        newest = client.restore("sim", target).number
        if answer["type"] == "ok":
            assert newest == answer["number"]
        elif not lasting:  # a disk that stays broken cannot take a rename back
            assert newest == earlier
        assert contents(target) == (EARLIER if newest == earlier else LATER)
        if newest != earlier:
            earlier = client.store("sim", source).number
        settle()
        if not fault.struck:
            break
    return refusals


KINDS = ("plain", "delta", "resumed")
ERRORS = {"ENOSPC": errno.ENOSPC, "EIO": errno.EIO}
