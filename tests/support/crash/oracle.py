"""What a job must look like after a crash, given the answers that its client got."""

import json
import os
import random
import shutil
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from ckptserver.model.manifest import read_entries
from ckptserver.model.names import Job
from ckptserver.storage.spool.storage import Spool
from ckptserver.system.disk.buffers import BufferPool
from tests.support.trees import MIB, make_tree, noise

KEEP, MORE = 2, 3
PIN = "best"
_UNCHANGING_BLOCK = noise(MIB)


def files_of(label):
    """A checkpoint's label decides its files. Large ones share a block, which makes deltas."""
    chance = random.Random(label)
    files = {"state": chance.randbytes(chance.randrange(1, 9000)), "a/b/step": label.encode()}
    if label.endswith("large"):
        files["a/model"] = _UNCHANGING_BLOCK + bytes(MIB) + chance.randbytes(MIB + 17)
    if label.endswith("many"):  # enough for a `syncfs`, and at times for a second
        count = chance.choice((20, 150))
        files |= {f"a/{index % 3}/{index}": chance.randbytes(500) for index in range(count)}
    return files


def asked_by(label):
    """A label also decides whether its store takes the pin, and asks to keep more."""
    return {"pin": PIN if "pinned" in label else None, "keep": MORE if "more" in label else None}


class Facts(NamedTuple):
    run: int = 0
    finished: bool = False
    highest: int = 0
    pinned: int | None = None
    keep: int = KEEP
    kept: tuple = ()
    """Numbers and labels, oldest first."""
    pruned: frozenset = frozenset()
    """A crash may undo a prune."""
    key: str | None = None

    def allows(self, seen):
        return self[:5] == seen[:5] and {*self.kept} <= {*seen.kept} <= {*self.kept, *self.pruned}

    def _keeping(self, kept, count, uncounted=None):
        counted = [each for each in kept if each[0] != uncounted]
        pruned = {each for each in counted[:-count] if each[0] != self.pinned}
        kept = tuple(each for each in kept if each not in pruned)
        return self._replace(kept=kept, pruned=self.pruned | pruned)

    def store(self, label):
        number, asked = self.highest + 1, asked_by(label)
        pinned, keep = number if asked["pin"] else self.pinned, asked["keep"] or self.keep
        after = self._replace(highest=number, pinned=pinned, keep=keep)
        return after._keeping((*self.kept, (number, label)), keep, pinned)

    def pin(self, number):
        """With no number, it takes the pin off."""
        return self._replace(pinned=number)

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
        return client.store(
            job, make_tree(scratch, files_of(argument)), label=argument, **asked_by(argument)
        )
    if operation == "pin":
        return client.pin(job, PIN, number=argument) if argument else client.unpin(job, PIN)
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
    pinned, keep, finished = state.pins.get(PIN), state.keep(KEEP), state.record.finished
    if pinned or keep > KEEP:
        version = json.loads(Path(spool.layout.format).read_bytes())["format"]
        assert version == 2, f"the FORMAT lets the first release prune {job}"
    return Facts(state.record.run, finished is not None, state.highest, pinned, keep, kept)


def _read(reader, path):
    with open(reader.open_file(path), "rb") as file:
        return file.read()
