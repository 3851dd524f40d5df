"""Hearing the signals that ask for a save, and keeping them from the data loader's workers."""

import atexit
import json
import os
import signal
import threading
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from ...model.errors import Invalid
from ...runner.commit import SIGNALS_VARIABLE


class Need(IntEnum):
    NOTHING = 0
    SAVE = 1
    STOP = 2
    """After a save."""


def meanings() -> dict[int, Need]:
    """Of the signals that `ckpt run` names, or else of TERM."""
    given = json.loads(os.environ.get(SIGNALS_VARIABLE) or "{}")
    stop = dict.fromkeys(given.get("stop", [signal.SIGTERM]), Need.STOP)
    return stop | dict.fromkeys(given.get("save", []), Need.SAVE)


class _Listener:
    """It only takes note, since in the middle of a step the state does not belong together."""

    def __init__(self) -> None:
        self.needs: set[Need] = set()
        self._meanings: dict[int, Need] = {}
        self._before: dict[int, Any] = {}
        os.register_at_fork(after_in_child=self._shield_worker)

    def listen(self) -> None:
        """It may be called again, when a framework has put handlers of its own in our place."""
        if threading.current_thread() is not threading.main_thread():
            return
        self._meanings = meanings()
        for number in self._meanings:
            self._before.setdefault(number, signal.signal(number, self._note))

    def close(self) -> None:
        while self._before:
            number, handler = self._before.popitem()
            signal.signal(number, handler or signal.SIG_DFL)

    def ignore(self) -> None:
        """Python drops its handlers as it exits, and a second signal would replace the status."""
        for number in self._before:
            signal.signal(number, signal.SIG_IGN)
        self._before = {}

    def _note(self, number: int, frame: object) -> None:
        self.needs.add(self._meanings[number])
        if Need.STOP in self.needs:
            # PyTorch's handler raises wherever the step is, if the signal has killed a worker.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def _shield_worker(self) -> None:
        """Schedulers and torchrun signal every process, and a worker's death would end the step.

        PyTorch gives its workers a handler of its own for TERM, so ignoring that is not enough.
        """
        if numbers := {*self._before}:
            signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            self._before = {}
            threading.Thread(target=_obey_only, args=(os.getppid(), numbers), daemon=True).start()


def _obey_only(parent: int, numbers: set[int]) -> None:
    while signal.sigwaitinfo(numbers).si_pid != parent:
        pass
    os._exit(0)  # as a worker of PyTorch does when its parent ends it


listener = _Listener()


def listen_for_eviction() -> Callable[[], bool]:
    """From now on, an eviction's warning ends neither this process nor those that it forks.

    The function that it returns says whether a warning has come. Call this in the main thread.
    """
    if threading.current_thread() is not threading.main_thread():
        raise Invalid("only the main thread can listen for an eviction")
    listener.listen()
    atexit.register(listener.ignore)
    return lambda: Need.STOP in listener.needs
