"""ENOSPC and EIO at each disk call of a store, and of a change of pins, in turn."""

import itertools

import pytest

from ckptserver import CheckpointError
from ckptserver.system.disk import syncfs
from tests.support.crash.calls import SYNCING, intercepted
from tests.support.crash.disk_faults import (
    CALLS,
    EARLIER,
    ERRORS,
    KINDS,
    Fault,
    check_nothing_is_held,
    inject_at,
)
from tests.support.servers import ThreadServer, eventually
from tests.support.spools import fill, format_of, pins, put
from tests.support.trees import contents, make_tree


@pytest.mark.slow
@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_at_each_disk_call_of_a_store_harms_nothing(
    server, tree, target, kind, error, lasting
):
    steps = itertools.count()
    assert inject_at(steps, server, tree(EARLIER), target, kind, ERRORS[error], lasting) >= 20


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("count", [1, 16], ids=["in one trip", "with syncfs"])
def test_a_fault_at_each_disk_call_of_small_files_harms_nothing(
    server, tmp_path, target, monkeypatch, count, error, lasting
):
    monkeypatch.setattr(syncfs, "suits", lambda fd: True)
    client, struck = server.client(timeout=0), set()
    client.store("sim", make_tree(tmp_path / "first", newest := {"first": b""}))
    for step in itertools.count():
        files = {f"{index}": f"{step} {index}".encode() for index in range(count)}
        source = make_tree(tmp_path / "source", files)
        with intercepted(CALLS, fault := Fault(step, ERRORS[error], lasting)):
            try:
                client.store("sim", source)
                allowed = [files]
                assert {*SYNCING, "sync_file_range"}.isdisjoint(fault.struck) or error == "ENOSPC"
            except CheckpointError:  # a disk that stays broken cannot take a rename back
                allowed = [newest, files][: 1 + lasting]
            eventually(lambda: not server.daemon.service.transfers)
        check_nothing_is_held(server, client, resumable=True)
        client.restore("sim", target, exact=True)
        newest = contents(target)
        assert newest in allowed
        struck.update(fault.struck[:1])
        if not fault.struck:
            break
    assert {"mkdir", "fsync", "rename"} <= struck
    assert ({"syncfs", "sync_file_range"} <= struck) == (count > 1)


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
