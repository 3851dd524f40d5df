"""ENOSPC and EIO at each disk call of a store, and of a change of pins, in turn."""

import itertools

import pytest

from ckptserver import CheckpointError
from tests.support.crash.calls import intercepted
from tests.support.crash.disk_faults import CALLS, EARLIER, ERRORS, KINDS, Fault, inject_at
from tests.support.servers import ThreadServer, eventually
from tests.support.spools import fill, format_of, pins, put


@pytest.mark.slow
@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_at_each_disk_call_of_a_store_harms_nothing(
    server, tree, target, kind, error, lasting
):
    steps = itertools.count()
    assert inject_at(steps, server, tree(EARLIER), target, kind, ERRORS[error], lasting) >= 20


# Whether checkpoint 1 has the pin at first, what is done, and the pins once that has succeeded.
PIN_CHANGES = {
    "first": (False, lambda client: put(client, pin="best"), {1: [], 2: ["best"]}),
    "moved": (True, lambda client: put(client, pin="best"), {1: [], 2: ["best"]}),
    "pin": (False, lambda client: client.pin("sim", "best"), {1: ["best"]}),
    "unpin": (True, lambda client: client.unpin("sim", "best"), {1: []}),
}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("change", PIN_CHANGES)
def test_a_fault_at_each_disk_call_leaves_a_pin_changed_or_not(tmp_path, change, error, lasting):
    had_pin, act, after = PIN_CHANGES[change]
    refusals = 0
    for step in itertools.count():
        with ThreadServer(tmp_path / str(step)) as server:  # so that the format is raised anew
            client = server.client(timeout=0)
            put(client, content=b"1", pin="best" if had_pin else None)
            allowed = [after, pins(client)]
            with intercepted(CALLS, fault := Fault(step, ERRORS[error], lasting)):
                try:
                    act(client)
                    allowed.pop()
                except CheckpointError:
                    refusals += 1
                eventually(lambda: not server.daemon.service.transfers)
            assert (seen := pins(client)) in allowed
            assert format_of(server) == 2 or not any(seen.values())
            # What a failed commit has staged must not pass to the next with its number.
            number = fill(client, 1)
            assert pins(client) == seen | {number: []}
        if not fault.struck:
            break
    assert refusals >= 5
