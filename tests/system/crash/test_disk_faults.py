"""ENOSPC and EIO at each disk call of a store in turn."""

import itertools

import pytest

from tests.support.crash.disk_faults import (
    EARLIER,
    ERRORS,
    KINDS,
    inject_at,
)


@pytest.mark.slow
@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_at_each_disk_call_of_a_store_harms_nothing(
    server, tree, target, kind, error, lasting
):
    steps = itertools.count()
    assert inject_at(steps, server, tree(EARLIER), target, kind, ERRORS[error], lasting) >= 20
