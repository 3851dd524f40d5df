"""ENOSPC and EIO at some disk calls of a store. `make crash-test` tries every call."""

import itertools

import pytest

from tests.support.crash.disk_faults import EARLIER, ERRORS, KINDS, inject_at


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_at_some_disk_calls_of_a_store_harms_nothing(server, tree, target, kind, error):
    steps = itertools.count(2 * KINDS.index(kind) + (error == "EIO"), 7)
    assert inject_at(steps, server, tree(EARLIER), target, kind, ERRORS[error], False) >= 3
