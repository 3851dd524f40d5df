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
    """The process's own. Each waits for the others, so that it can use their memory."""

    def __init__(self) -> None:
        self.stager = Stager()
        self._under_way: set[Save] = set()
        self._unclaimed: dict[threading.Thread, object] = {}
        """For each thread that has begun one, its writer, until another thread stores it."""
        self._own = threading.local()

    def wait(self) -> None:
        for each in [*self._under_way]:
            each.wait()

    def stage(self, writer: object, state: dict[str, Any]) -> dict[str, Any]:
        self.wait()
        staged = self.stager.stage(state)
        self._own.area, self._unclaimed[threading.current_thread()] = staged.area, writer
        return staged

    def claim(self, writer: object) -> bool:
        """Whether the save that this thread begins is an `async_save`, and not a plain one."""
        for caller, its_writer in [*self._unclaimed.items()]:
            if its_writer is writer and caller is not threading.current_thread():
                return self._unclaimed.pop(caller, None) is not None
        return False

    def follow(self, config: Config, job: str, label: str, warn: Warn) -> None:
        """Call from within `async_save`, once it has begun the save."""
        # In a list, since the future keeps its callbacks, and the program may keep the future.
        lent, caller = [vars(self._own).pop("area")], threading.current_thread()
        if (future := _future_of_caller()) is None:
            warn("with this release of PyTorch, wait for each async_save before the next one")
            return
        self._under_way.add(save := Save(config, job, label))

        def end(_: object) -> None:
            self._unclaimed.pop(caller, None)
            self.stager.give_back(lent.pop())
            try:
                save.end(_cause(Future.exception(future)), warn)
            finally:
                self._under_way.remove(save)

        for name in ("result", "exception"):
            setattr(future, name, functools.partial(_hear, save, future, getattr(future, name)))
        future.add_done_callback(end)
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
