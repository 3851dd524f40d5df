"""The thread that open calls share for their pings."""

import os
import threading
import warnings

from ckptserver.client.net import pings


def test_stopping_one_calls_pings_leaves_the_others():
    first, second = [], threading.Semaphore(0)
    stop_first = pings.start(lambda: first.append(1), 0.001)
    stop_second = pings.start(second.release, 0.001)
    stop_first()
    before = len(first) + 1  # one may be under way
    assert all(second.acquire(timeout=20) for _ in range(20))
    stop_second()
    assert len(first) <= before


def test_a_forked_child_pings_for_itself_and_not_for_its_parent():
    pinged_by, own = set(), threading.Semaphore(0)
    stop = pings.start(lambda: pinged_by.add(os.getpid()), 0.002)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        pings.start(own.release, 0.002)
        pinged = all(own.acquire(timeout=20) for _ in range(3))
        os._exit(0 if pinged and os.getpid() not in pinged_by else 1)
    stop()
    assert os.waitpid(child, 0)[1] == 0
