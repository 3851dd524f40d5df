"""What a job must look like after a crash, given the answers that its client got."""

import os
import random
import shutil
from contextlib import closing
from typing import NamedTuple

from ckptserver.model.manifest import read_entries
from ckptserver.model.names import Job
from ckptserver.storage.spool.storage import Spool
from ckptserver.system.disk.buffers import BufferPool
from tests.support.trees import MIB, make_tree, noise

KEEP = 2
_UNCHANGING_BLOCK = noise(MIB)


def files_of(label):
    """A checkpoint's label decides its files. Large ones share a block, which makes deltas."""
    chance = random.Random(label)
    files = {"state": chance.randbytes(chance.randrange(1, 9000)), "a/b/step": label.encode()}
    if label.endswith("large"):
        files["a/model"] = _UNCHANGING_BLOCK + bytes(MIB) + chance.randbytes(MIB + 17)
    return files


class Facts(NamedTuple):
    run: int = 0
    finished: bool = False
    highest: int = 0
    kept: tuple = ()
    """Numbers and labels, oldest first."""
    pruned: frozenset = frozenset()
    """A crash may undo a prune."""
    key: str | None = None

    def allows(self, seen):
        counters = self.run, self.finished, self.highest
        return counters == seen[:3] and {*self.kept} <= {*seen.kept} <= {*self.kept, *self.pruned}

    def _keeping(self, kept, count):
        return self._replace(kept=kept[-count:], pruned=self.pruned | {*kept[:-count]})

    def store(self, label):
        number = self.highest + 1
        return self._replace(highest=number)._keeping((*self.kept, (number, label)), KEEP)

    def start(self, key):
        if key == self.key:
            return self
        return self._replace(run=self.run + 1, finished=False, key=key)

    def finish(self, _):
        return self._replace(finished=True)._keeping(self.kept, 1)

    def remove(self, number):
        if number is None:
            return Facts(run=self.run + 1, highest=self.highest)
        return self._replace(kept=tuple(each for each in self.kept if each[0] != number))

    def forget(self, _):
        return Facts()


class Expectation:
    """The states that one job may be in. An operation without an answer may have happened."""

    def __init__(self, job):
        self.job = job
        self.possible = frozenset({Facts()})

    def perform(self, operation, argument, do):
        after = {getattr(facts, operation)(argument) for facts in self.possible}
        self.possible |= after
        answer = do()
        if operation in ("store", "start"):
            counter = "highest" if operation == "store" else "run"
            after = {facts for facts in after if getattr(facts, counter) == answer.number}
            assert after, f"{operation} gave {self.job} the number {answer.number}"
        self.possible = frozenset(after)


def check(possible, seen):
    assert any(facts.allows(seen) for facts in possible), f"found {seen}, not one of {possible}"


def call(client, job, operation, argument, scratch):
    if operation == "store":
        shutil.rmtree(scratch, ignore_errors=True)
        return client.store(job, make_tree(scratch, files_of(argument)), label=argument)
    if operation == "start":
        return client.start(job, key=argument, reopen=True)
    if operation == "finish":
        return client.finish(job)
    return client.remove(job, number=argument)


def observe(root, jobs):
    """The facts of these jobs in a stopped spool. Every checkpoint in it must be whole."""
    with closing(Spool(str(root), BufferPool(1))) as spool:
        return [_observe(spool, Job(*job.split("/", 1))) for job in jobs]


def _observe(spool, job):
    state = spool.load(job)
    assert not state.unreadable, state.unreadable
    assert state.good == list(state.checkpoints), f"{job} has a damaged checkpoint"
    kept = tuple((number, summary.label) for number, summary in state.summaries.items())
    for number, label in kept:
        with closing(spool.open_checkpoint(job, number)) as reader:
            entries = [each for each in read_entries(reader.manifest()) if each.kind == "file"]
            found = {os.fsdecode(each.path): _read(reader, each.path) for each in entries}
        assert found == files_of(label), f"checkpoint {number} of {job} is not whole"
    return Facts(state.record.run, state.record.finished is not None, state.highest, kept)


def _read(reader, path):
    with open(reader.open_file(path), "rb") as file:
        return file.read()
