"""Blocking a signal in another process, which only a debugger can do. It takes a moment."""

import ctypes
import os
from contextlib import suppress

_DETACH, _SEIZE, _INTERRUPT, _GET_MASK, _SET_MASK = 17, 0x4206, 0x4207, 0x420A, 0x420B
_ALL_THREADS = 0x40000000
_libc = ctypes.CDLL(None)


def _trace(request: int, thread: int, address: int = 0, data: int = 0) -> bool:
    return not _libc.ptrace(request, thread, ctypes.c_void_p(address), ctypes.c_void_p(data))


def block(pid: int, number: int) -> None:
    """Nothing happens where tracing is forbidden, or the process has a debugger already."""
    with suppress(OSError):
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            if _trace(_SEIZE, thread) and _trace(_INTERRUPT, thread):
                _block_when_stopped(thread, number)


def _block_when_stopped(thread: int, number: int) -> None:
    # Without collecting it: if it has ended, its status may be what the runner waits for.
    flags = os.WEXITED | os.WSTOPPED | os.WNOWAIT | _ALL_THREADS
    event = os.waitid(os.P_PID, thread, flags)
    if event is None or event.si_code != os.CLD_TRAPPED:
        return
    mask = ctypes.c_uint64()
    if _trace(_GET_MASK, thread, 8, ctypes.addressof(mask)):
        mask.value |= 1 << (number - 1)
        _trace(_SET_MASK, thread, 8, ctypes.addressof(mask))
    # It may have stopped for a signal of its own, which it must still get.
    _trace(_DETACH, thread, 0, 0 if event.si_status >> 8 else event.si_status)
