"""Keeping PyTorch's saving process alive through a warning that goes to every process."""

import os
import signal
import threading
from functools import cache
from multiprocessing.reduction import DupFd
from multiprocessing.util import Finalize
from typing import Any

from ..training.signals import meanings


class Lifeline:
    """The process that unpickles it ignores the warnings, and ends when this process does."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _hold, (DupFd(_far_end(os.getpid())),)


@cache
def _far_end(pid: int) -> int:
    far, near = os.pipe()
    # At the exit, multiprocessing sends its children TERM, and waits for them. This comes first.
    Finalize(None, os.write, (near, b"."), exitpriority=0)
    return far


_held: list[int] = []


def _hold(descriptor: Any) -> None:
    if _held:
        os.close(descriptor.detach())
        return
    _held.append(descriptor.detach())
    for number in {signal.SIGTERM, *meanings()}:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, args=_held, daemon=True).start()


def _end_with_parent(fd: int) -> None:
    os.read(fd, 1)
    os._exit(0)
