"""Keeping the scheduler's warnings from the program, by tracing it.

Ignoring or blocking them would not do. A program may install a handler, and many send TERM to their
own workers and wait for them to die. A tracer sees who sent each signal, and drops only those from
outside. It is not involved in system calls, so the program runs at full speed.
"""

import ctypes
import math
import os
import re
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from ...model.errors import CheckpointError
from ..processes.tree import read_proc
from ..signals import INTERRUPTS, WARNINGS

SHIELDED = (*WARNINGS, *INTERRUPTS)

_CONT, _DETACH = 7, 17
_GETEVENTMSG, _GETSIGINFO = 0x4201, 0x4202
_SEIZE, _INTERRUPT, _LISTEN, _GETSIGMASK, _SETSIGMASK = 0x4206, 0x4207, 0x4208, 0x420A, 0x420B
_OPTIONS = 0x10001E  # follow fork, vfork, clone and exec, and kill them all if we die
_EVENT_EXEC, _EVENT_STOP = 4, 128
_WALL = 0x40000000
_SENT_BY_A_PROCESS = (0, -1)  # SI_USER and SI_QUEUE
_SENDER = 4 if ctypes.sizeof(ctypes.c_long) == 8 else 3  # si_pid among the ints of a siginfo_t
_ALL_SIGNALS = (1 << 64) - 1
LATELY_SECONDS = 10.0
_HOLD_SECONDS = (0.1, 0.1, 0.2, 0.5, 1, 2, 4, 8)

_libc = ctypes.CDLL(None)
_libc.ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)


def _ptrace(request: int, thread: int, data: object = 0, address: int = 0) -> bool:
    """A thread may be killed at any moment, so a failure is mostly no matter."""
    return bool(_libc.ptrace(request, thread, address, data) == 0)


def _event_message(thread: int) -> int:
    message = ctypes.c_ulong()
    _ptrace(_GETEVENTMSG, thread, ctypes.byref(message))
    return message.value


def _set_mask(thread: int, mask: int) -> None:
    _ptrace(_SETSIGMASK, thread, ctypes.byref(ctypes.c_uint64(mask)), 8)


def _signal(thread: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(thread, number)


class Shield:
    def __init__(self) -> None:
        self.threads: set[int] = set()
        """All of the program's. It is empty where tracing is forbidden."""
        self.is_up = True
        self._seen: set[int] = set()
        self._dropped: dict[int, set[int]] = {}
        """For each living process."""
        self._missed_at: dict[int, float] = dict.fromkeys(SHIELDED, -math.inf)
        """When a process last ended without that signal having been dropped for it."""
        self._held: dict[int, bool] | None = None
        """During a hold: whether each thread that has come to it was stopped by a signal."""

    def cover(self, thread: int) -> bool:
        """With all that it starts from now on."""
        if is_traced := _ptrace(_SEIZE, thread, _OPTIONS):
            self._add(thread)
        return is_traced

    def _add(self, thread: int) -> None:
        if thread not in self.threads and _process_of(thread) == thread:
            self._dropped.setdefault(thread, set())
        self.threads.add(thread)
        self._seen.add(thread)

    @property
    def processes(self) -> list[int]:
        return sorted(each for each in self.threads if _process_of(each) == each)

    @property
    def dropped(self) -> list[int]:
        """The signals that were kept from every process that has ended lately.

        One that is taken with `sigwait` or `signalfd` does not come past a tracer.
        """
        since = time.monotonic() - LATELY_SECONDS
        return [number for number, at in self._missed_at.items() if self._seen and at < since]

    def serve(self) -> Iterator[tuple[int, int]]:
        """Deal with all that has happened. Yields each process that has ended, with its status."""
        with suppress(ChildProcessError):
            while (event := os.waitpid(-1, os.WNOHANG | _WALL))[0]:
                thread, status = event
                if os.WIFSTOPPED(status):
                    self._on_stop(thread, status >> 16, os.WSTOPSIG(status))
                else:
                    self.threads.discard(thread)
                    for number in set(SHIELDED) - self._dropped.pop(thread, set(SHIELDED)):
                        self._missed_at[number] = time.monotonic()
                    yield thread, os.waitstatus_to_exitcode(status)

    def _on_stop(self, thread: int, event: int, number: int) -> None:
        self._add(thread)
        if event == _EVENT_STOP:
            is_stopped = number != signal.SIGTRAP
            if self._held is None:
                _ptrace(_LISTEN if is_stopped else _CONT, thread)
            else:
                self._held[thread] = is_stopped
            return
        if event == _EVENT_EXEC:
            self.threads -= {_event_message(thread)} - {thread}
        elif event:
            self._add_unless_ended(_event_message(thread))
        if self._held is not None:  # any stop uses up an interrupt
            _ptrace(_INTERRUPT, thread)
        _ptrace(_CONT, thread, 0 if event or self._drops(thread, number) else number)

    def _add_unless_ended(self, new: int) -> None:
        """A hold must wait for it. But it may have come and gone before we hear of its birth."""
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, new, os.WEXITED | os.WNOHANG | os.WNOWAIT | _WALL)
            self._add(new)

    def _drops(self, thread: int, number: int) -> bool:
        if not self.is_up or number not in (*SHIELDED, signal.SIGCONT):
            return False
        info = (ctypes.c_int * 32)()
        _ptrace(_GETSIGINFO, thread, info)
        if is_from_outside := info[2] in _SENT_BY_A_PROCESS and info[_SENDER] not in self._seen:
            self._dropped.get(_process_of(thread), set()).add(number)
        return is_from_outside

    def hold(self, wait: Callable[[Callable[[], bool], float], bool]) -> None:
        # The caller of vfork cannot stop until its child has gone on, so it takes several tries.
        for seconds in _HOLD_SECONDS:
            self._held = {}
            for thread in self.threads:
                _ptrace(_INTERRUPT, thread)
            if wait(lambda: self.threads <= (self._held or {}).keys(), seconds):
                return
            self.let_go()
        raise CheckpointError(
            "one of its threads does not come to a stop; it may be waiting for a file server"
        )

    def let_go(self) -> None:
        held, self._held = self._held or {}, None
        for thread, is_stopped in held.items():
            _ptrace(_LISTEN if is_stopped else _CONT, thread)

    def hand_over(self) -> dict[int, tuple[int, bool]]:
        """End a hold so that another tracer can come: stopped, and with every signal blocked.

        Returns each thread's own mask, and whether it had been stopped before.
        """
        held, self._held, states = self._held or {}, None, {}
        for thread in self.threads:
            mask = ctypes.c_uint64()
            _ptrace(_GETSIGMASK, thread, ctypes.byref(mask), 8)
            _set_mask(thread, _ALL_SIGNALS)
            states[thread] = mask.value, held[thread]
        for process in self.processes:
            _signal(process, signal.SIGSTOP)
        for thread in self.threads:
            _ptrace(_DETACH, thread)
        self.threads = set()
        return states

    def take_back(self, states: Mapping[int, tuple[int, bool]]) -> bool:
        """Undo `hand_over`, with the threads covered and held again.

        Returns whether they have stood still all the time.
        """
        held = self._held or {}
        stood_still = held.keys() == states.keys() and all(held.values())
        for thread in held:
            mask, held[thread] = states.get(thread, (0, False))
            _set_mask(thread, mask)
        for process in self.processes:
            if not held[process]:
                _signal(process, signal.SIGCONT)
        return stood_still


def _process_of(thread: int) -> int:
    """0 if it has gone."""
    found = re.search(rb"\nTgid:\t(\d+)", read_proc(thread, "status"))
    return int(found[1]) if found else 0
