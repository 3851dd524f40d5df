"""A small model of the rules of a job, and a state machine that holds a daemon against it."""

import itertools
from contextlib import ExitStack

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from ckptserver import CheckpointError, Damaged, Finished, Invalid, NotFound, Superseded
from tests.support.spools import get, pins, put, states, stored_file
from tests.support.trees import flip_bit

KEEP = 2


class Model:
    """Shares no code with the product."""

    def __init__(self):
        self.exists = self.finished = False
        self.run = self.last_number = 0
        self.data, self.keys = {}, {}
        self.rejected, self.damaged = set(), set()
        self.pins, self.keep = {}, KEEP

    def good(self):
        return sorted(self.data.keys() - self.rejected - self.damaged)

    def prune(self, keep, counting_pins=False):
        pinned = {number: self.data[number] for number in self.pins.values()}
        good = [n for n in self.good() if counting_pins or n not in pinned]
        while len(good) > keep:
            repeated = [n for n in good if any(self.data[n] == self.data[m] for m in good if m > n)]
            good.remove(victim := (repeated or good)[0])
            del self.data[victim]
        for number in self.data.keys() - good:
            newer = [self.data[each] for each in good if each > number]
            if len(newer) == keep and (len(set(newer)) == keep or self.data[number] in newer):
                del self.data[number]
        self.data |= pinned

    def fence(self, run):
        if run is not None and run != self.run:
            raise (Superseded if run < self.run else Invalid)("")

    def need(self, number=None):
        if not self.exists or number not in (None, *self.data):
            raise NotFound("")

    def newest(self):
        if not self.good():
            raise (Damaged if self.data else NotFound)("")
        return self.good()[-1]

    def may_write(self, run):
        self.fence(run)
        if self.finished:
            raise Finished("")
        return self.run

    def store(self, data, run, pin=None, keep=None):
        self.may_write(run)
        self.exists = True
        self.last_number += 1
        self.data[self.last_number] = data
        self.pins |= {pin: self.last_number} if pin else {}
        self.keep = keep or self.keep
        self.prune(self.keep)
        return self.last_number

    def restore(self, number):
        self.need(number)
        if number in self.damaged:
            raise Damaged("")
        return self.data[number or self.newest()]

    def restore_pinned(self, name):
        if name not in self.pins:
            raise NotFound("")
        if self.pins[name] not in self.good():
            raise Damaged("")
        return self.data[self.pins[name]]

    def pin(self, name, number, run):
        self.fence(run)
        self.restore(number)
        self.pins[name] = number or self.newest()
        return self.pins[name]

    def unpin(self, name, run):
        self.fence(run)
        if name not in self.pins:
            raise NotFound("")
        return self.pins.pop(name)

    def pins_by_number(self):
        self.need()
        return {n: sorted(name for name in self.pins if self.pins[name] == n) for n in self.data}

    def start(self, key, reopen):
        if self.finished and not reopen:
            raise Finished("")
        if key in self.keys and not self.finished:
            self.fence(self.keys[key][0])
            return self.keys[key]
        answer = self.run + 1, self.newest() if self.data else None
        self.run, self.exists, self.finished = self.run + 1, True, False
        if key:
            self.keys[key] = answer
        self.keys = {key: run for key, run in self.keys.items() if run[0] > self.run - 16}
        return answer

    def finish(self, run):
        self.fence(run)
        self.exists = self.finished = True
        self.prune(1, counting_pins=True)

    def reject(self, number, undo):
        self.need(number)
        (self.rejected.discard if undo else self.rejected.add)(number)

    def remove(self, number):
        self.need(number)
        if number in self.pins.values():
            raise Invalid("")
        if number:
            del self.data[number]
        else:
            self.run, self.exists, self.finished = self.run + 1, False, False
            self.data, self.keys, self.pins, self.keep = {}, {}, {}, KEEP

    def states(self):
        self.need()
        marks = dict.fromkeys(self.rejected, "rejected") | dict.fromkeys(self.damaged, "damaged")
        return {number: marks.get(number, "good") for number in self.data}


def outcome(call):
    try:
        return call()
    except CheckpointError as error:
        return type(error)


def agree(real, modelled):
    answer = outcome(real)
    assert answer == outcome(modelled)
    return answer


# Runs and numbers are drawn as distances from the latest, so that most of them hit something.
RUNS = st.sampled_from([None, None, 0, 0, -1, 1])
NUMBERS = st.sampled_from([0, 0, -1, -2, 1])
PINS = st.sampled_from(["best", "paper"])
KEEPS = st.sampled_from([None, None, None, 1, 3])


class JobMachine(RuleBasedStateMachine):
    def __init__(self, server, job):
        super().__init__()
        self.server, self.client, self.job = server, server.client(), job
        self.model = Model()
        self.contents = (b"content %d" % count for count in itertools.count())
        self.uploads = []

    def teardown(self):
        for stack, *_ in self.uploads:
            outcome(stack.close)
        self.client.close()

    def run_at(self, offset):
        return None if offset is None else max(self.model.run + offset, 0)

    def number_at(self, offset):
        return None if offset is None else max(self.model.last_number + offset, 1)

    @rule(run=RUNS, times=st.integers(1, 3), pin=st.none() | PINS, keep=KEEPS)
    def store(self, run, times, pin, keep):
        data, run = next(self.contents), self.run_at(run)
        for _ in range(times):
            agree(
                lambda: put(self.client, self.job, data, run=run, pin=pin, keep=keep),
                lambda: self.model.store(data, run, pin, keep),
            )

    @rule()
    def begin_upload(self):
        stack, upload, data = ExitStack(), self.client.upload(self.job), next(self.contents)

        def begin():
            stack.enter_context(stack.enter_context(upload).open("data")).write(data)
            return self.model.run

        if isinstance(run := agree(begin, lambda: self.model.may_write(None)), int):
            self.uploads.append((stack, upload, data, run))

    @rule()
    def commit_upload(self):
        if self.uploads:
            stack, upload, data, run = self.uploads.pop(0)
            agree(
                lambda: stack.close() or upload.result.number, lambda: self.model.store(data, run)
            )

    @rule(number=st.none() | NUMBERS)
    def restore(self, number):
        number = self.number_at(number)
        agree(lambda: get(self.client, self.job, number=number), lambda: self.model.restore(number))

    @rule(name=PINS)
    def restore_pinned(self, name):
        agree(lambda: get(self.client, self.job, pin=name), lambda: self.model.restore_pinned(name))

    @rule(name=PINS, number=st.none() | NUMBERS, run=RUNS)
    def pin(self, name, number, run):
        number, run = self.number_at(number), self.run_at(run)
        agree(
            lambda: self.client.pin(self.job, name, number=number, run=run).number,
            lambda: self.model.pin(name, number, run),
        )

    @rule(name=PINS, run=RUNS)
    def unpin(self, name, run):
        run = self.run_at(run)
        agree(
            lambda: self.client.unpin(self.job, name, run=run), lambda: self.model.unpin(name, run)
        )

    @rule(key=st.sampled_from([None, "a", "b"]), reopen=st.booleans())
    def start(self, key, reopen):
        def start():
            run = self.client.start(self.job, key=key, reopen=reopen)
            return run.number, run.resume_from

        agree(start, lambda: self.model.start(key, reopen))

    @rule(run=RUNS)
    def finish(self, run):
        run = self.run_at(run)
        agree(
            lambda: self.client.finish(self.job, run=run) and None, lambda: self.model.finish(run)
        )

    @rule(number=NUMBERS, undo=st.booleans())
    def reject(self, number, undo):
        number = self.number_at(number)
        agree(
            lambda: self.client.reject(self.job, number=number, undo=undo) and None,
            lambda: self.model.reject(number, undo),
        )

    @rule(number=st.none() | NUMBERS)
    def remove(self, number):
        number = self.number_at(number)
        agree(
            lambda: self.client.remove(self.job, number=number) and None,
            lambda: self.model.remove(number),
        )

    @rule(number=NUMBERS)
    def damage_or_mend(self, number):
        if (number := self.number_at(number)) in self.model.data:
            flip_bit(stored_file(self.server, number, job=self.job))
            self.client.verify(self.job)
            self.model.damaged ^= {number}

    @rule()
    def restart(self):
        self.server.restart()

    @invariant()
    def the_listing_and_the_newest_agree(self):
        agree(lambda: states(self.client, self.job), self.model.states)
        agree(lambda: pins(self.client, self.job), self.model.pins_by_number)
        self.restore(None)


def explore(server, examples, steps):
    jobs = (f"alice/job{index}" for index in itertools.count())
    run_state_machine_as_test(
        lambda: JobMachine(server, next(jobs)),
        settings=settings(
            max_examples=examples, stateful_step_count=steps, suppress_health_check=HealthCheck
        ),
    )
    return next(jobs).removeprefix("alice/job")
