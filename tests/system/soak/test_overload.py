"""The real daemon gives everything back after thousands of idle and stalled clients."""

import os

import pytest

from ckptserver.system.process import raise_descriptor_limit
from tests.support.crowds import (
    crowd,
    descriptors,
    figures,
    prepared,
    quiet_descriptors,
    usage,
)
from tests.support.servers import eventually


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_after_5000_idle_and_200_stalled_all_is_given_back(spawn):
    assert raise_descriptor_limit() >= 10_500, "raise `ulimit -Hn` for this test"
    server = prepared(spawn("--expire-uploads", "1s"))
    before = quiet_descriptors(server)
    threads = usage(server, "Threads")
    print(f"\nbefore: {figures(server)}")
    for _ in range(int(os.environ.get("SOAK_ROUNDS", 3))):
        print(f"during: {crowd(server, idle=5000, stalled=200)}")
        eventually(lambda: descriptors(server) <= before, 60)
        eventually(lambda: usage(server, "Threads") <= threads, 60)
        print(f"after:  {figures(server)}")
    assert not server.events("internal-error")
