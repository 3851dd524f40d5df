"""This process's background saves: they commit in order, and none fails unheard."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import cache

from ...model.errors import CheckpointError, Invalid, failure
from ...model.names import printable
from ...protocol.tokens import parse_claims
from ..config import Config, may_be_same
from ..net.retry import WAIT_SLICE, check_cancelled

# Each holds a copy of its data, so a program that names a new job for every save must wait too.
MOST_UNDER_WAY = 4

_lock = threading.Lock()
_saves: list["Save"] = []
"""Those under way, and those that have failed unheard, in the order of their handing over."""


class Save:
    """One that has been handed over. Its `end` must be called."""

    def __init__(self, config: Config, job: str, label: str | None) -> None:
        self.config, self.job = config, job
        self.name = f"the background save{f' {label}' if label else ''} of {job}"
        self.error: CheckpointError | None = None
        self.heard = False
        self._ended = threading.Event()
        self._sender: threading.Thread | None = None
        _watch_exit(os.getpid())
        with _lock:
            _saves[:] = [each for each in _saves if each.is_under_way or each.is_unheard]
            self._earlier = [each for each in JobSaves(config, job).all() if each.is_under_way]
            _saves.append(self)

    @property
    def is_under_way(self) -> bool:
        return not self._ended.is_set()

    @property
    def is_unheard(self) -> bool:
        return self.error is not None and not self.heard

    def wait_for_turn(self) -> None:
        """For the thread that sends it."""
        self._sender = threading.current_thread()
        while self._earlier:
            self._earlier.pop().wait()

    def end(self, error: BaseException | None, warn: Callable[[str], object]) -> None:
        if error is not None:
            why = error if isinstance(error, CheckpointError) else repr(error)
            self.error = _reworded(error, f"{self.name} failed: {why}")
        self._earlier = []
        self._ended.set()
        if self.error is not None:
            warn(str(self.error))  # the next save may be hours away

    def wait(
        self, check: Callable[[], object] = lambda: None, timeout: float | None = None
    ) -> None:
        until = None if timeout is None else time.monotonic() + timeout
        while self.is_under_way:
            if threading.current_thread() is self._sender:
                raise Invalid(f"a callback of {self.name} cannot wait for it, nor save again")
            check_cancelled.get()()
            check()
            left = WAIT_SLICE if until is None else until - time.monotonic()
            if left <= 0:
                raise TimeoutError(f"{self.name} is still under way")
            self._ended.wait(min(left, WAIT_SLICE))


def _reworded(cause: BaseException, message: str) -> CheckpointError:
    if isinstance(cause, CheckpointError):
        error = type(cause)(message, cause.code, cause.retry)
    else:
        error = failure("failed", message)
    error.__cause__ = cause
    return error


class Saves:
    """A choice of them: by default, all."""

    def _includes(self, save: Save) -> bool:
        return True

    def all(self) -> list[Save]:
        return [each for each in [*_saves] if self._includes(each)]

    def wait(self, check: Callable[[], object] = lambda: None) -> None:
        for each in self.all():
            each.wait(check)

    def unheard(self, but: str = "", besides: Save | None = None) -> CheckpointError | None:
        """The caller must raise it, since it now counts as heard."""
        with _lock:
            failed = [each for each in self.all() if each.is_unheard and each is not besides]
            for each in failed:
                each.heard = True
        errors = [each.error for each in failed if each.error is not None]
        if not errors:
            return None
        return _reworded(errors[-1], "; ".join(map(str, errors)) + f" ({but})" * bool(but))

    def settle(self) -> None:
        """Wait, and raise the errors that nobody has heard of."""
        self.wait()
        if error := self.unheard():
            raise error


class ClientSaves(Saves):
    def __init__(self, config: Config) -> None:
        self._config = config

    def _includes(self, save: Save) -> bool:
        return save.config is self._config


class JobSaves(Saves):
    """Whichever client has made them."""

    def __init__(self, config: Config, job: str) -> None:
        self._config, self._job = config, str(job)

    def _includes(self, save: Save) -> bool:
        names = _with_owner(self._config, self._job), _with_owner(save.config, save.job)
        return may_be_same(*names) and bool({*self._config.endpoints} & {*save.config.endpoints})


def _with_owner(config: Config, job: str) -> str:
    if "/" in job or config.token is None:
        return job
    return f"{parse_claims(config.token.claims).owner}/{job}"


def wait_for_room(check: Callable[[], object]) -> None:
    while len(busy := [each for each in Saves().all() if each.is_under_way]) >= MOST_UNDER_WAY:
        busy[0].wait(check)


def _forget_parents_saves() -> None:
    global _lock
    _lock = threading.Lock()
    _saves.clear()


os.register_at_fork(after_in_child=_forget_parents_saves)


@cache
def _watch_exit(pid: int) -> None:
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None:
        atexit.register(_at_exit, set_exit_status)
    else:  # its children end without atexit
        from multiprocessing.util import Finalize

        Finalize(None, _at_exit, [os._exit], exitpriority=-100)


def _at_exit(fail: Callable[[int], object]) -> None:
    try:
        Saves().settle()
        return
    except CheckpointError as error:
        why, status = str(error), error.exit_status
    except BaseException as error:  # Ctrl-C, or what a signal's handler raises
        why, status = f"a background save was cut off by {error!r}", 1
    try:
        print(f"ckptserver: {printable(why)}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        fail(status)


def set_exit_status(status: int) -> None:
    """Python ignores what atexit raises. The C library calls this when Python has closed all."""
    import ctypes

    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(status), None)
