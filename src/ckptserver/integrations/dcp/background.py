"""Holding `dcp.async_save` to the rules of every background save."""

import functools
import inspect
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from torch.distributed.checkpoint import CheckpointException

from ...client.config import Config
from ...client.store.saves import JobSaves, Save
from ...client.store.sources import Warn
from ...model.errors import CheckpointError
from .staging import Stager


class AsyncSaves:
    """A process has one under way, since all use the same memory."""

    def __init__(self) -> None:
        self.stager = Stager()
        self._last: Save | None = None
        self.caller: threading.Thread | None = None
        """The thread that has staged the last one, and which is not the one that stores it."""

    def wait(self) -> None:
        if self._last is not None:
            self._last.wait()

    def follow(self, config: Config, job: str, label: str, warn: Warn) -> None:
        """Call from within `async_save`, once it has begun the save."""
        if (future := _future_of_caller()) is None:
            self.stager.release()  # there is no telling when its memory is free again
            warn("with this release of PyTorch, wait for each async_save before the next one")
            return
        self._last = save = Save(config, job, label)
        for name in ("result", "exception"):
            setattr(future, name, functools.partial(_hear, save, future, getattr(future, name)))
        future.add_done_callback(lambda _: save.end(_cause(Future.exception(future)), warn))
        if earlier := JobSaves(config, job).unheard("a later one is under way", besides=save):
            raise earlier


def _future_of_caller() -> Future[Any] | None:
    """No hook tells a writer that its save has ended, or that it has failed on another rank."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "async_save":
            return next(
                (each for each in frame.f_locals.values() if isinstance(each, Future)), None
            )
    return None


def _hear(save: Save, future: Future[Any], ask: Callable[..., Any], *args: Any, **how: Any) -> Any:
    try:
        answer = ask(*args, **how)
    except BaseException as error:
        save.heard |= future.done() and error is Future.exception(future)
        raise
    save.heard = True
    return answer


def _cause(error: BaseException | None) -> BaseException | None:
    if not isinstance(error, CheckpointException):
        return error
    causes: list[BaseException] = [cause for cause, _ in error.failures.values()]
    return next((each for each in causes if isinstance(each, CheckpointError)), causes[0])
