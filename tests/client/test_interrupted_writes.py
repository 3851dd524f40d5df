"""Ctrl-C can come wherever a Python function begins, and a restore must still end."""

import itertools
import sys
import threading

from ckptserver.system.disk.buffers import BufferPool
from ckptserver.system.disk.writequeue import WriteQueue


def is_interrupted(action, nth):
    calls = itertools.count()

    def interrupt(frame, event, argument):
        if next(calls) == nth:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(interrupt)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def test_the_queue_can_be_drained_after_an_interrupt_at_any_call():
    for nth in itertools.count():
        queue = WriteQueue(BufferPool(1), lambda: None, lambda: None)
        if not is_interrupted(lambda queue=queue: queue.put(lambda: None), nth):
            break
        (draining := threading.Thread(target=queue.drain, daemon=True)).start()
        draining.join(10)
        assert not draining.is_alive(), nth
    assert nth > 2
