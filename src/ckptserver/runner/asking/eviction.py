"""At an eviction: having the program save, and stopping it once that save is safe."""

import time
from collections.abc import Callable

from ..options import RunOptions
from ..processes.child import Child
from ..processes.leftovers import Serve
from ..signals import Signals
from ..workdir.watching.watches import Watches
from .asker import Asker

_MOST_REQUESTS = 3
# How long the other files of a save are waited for, such as those of slower ranks.
_STRAGGLER_SECONDS = 10.0


def save_and_stop(
    child: Child,
    asker: Asker,
    options: RunOptions,
    signals: Signals,
    serve: Serve,
    settle: Callable[[], bool],
    watcher: Watches | None,
) -> bool:
    """Returns whether it has stopped the program, which may also end by itself.

    `settle` waits for the store of the last save, and says whether that save still stands.
    """
    if options.save_signal == signals.first and child.has_had(options.save_signal or 0):
        asker.note_asked()

    def ended() -> bool:
        return child.poll() is not None

    def await_stragglers(watcher: Watches) -> None:
        with child.paused():
            settle()
        seconds = min(_STRAGGLER_SECONDS, (signals.left or 0) / 3)
        serve(lambda: ended() or not watcher.may_lack_files, time.monotonic() + seconds)
        serve(lambda: ended() or not watcher.is_saving, time.monotonic() + (signals.left or 0) / 2)

    is_safe = False
    for _ in range(_MOST_REQUESTS):
        began, answers = time.monotonic(), asker.answers
        if watcher:
            watcher.expect_save()
        asker.ask_last(began + (signals.left or 0) / 3)
        serve(lambda: ended() or asker.answers > answers or asker.has_failed, signals.ends)  # noqa: B023
        if watcher and asker.answers > answers and watcher.may_lack_files:
            await_stragglers(watcher)
        if ended():
            return False
        if asker.answers == answers:
            if not is_safe:
                options.warn(f"no save came before the eviction: {asker.cause()}")
            break
        with child.paused():  # or it might change the files before they are read
            is_safe = settle()
            # The timer's request was for an earlier state, so there is one more if time allows.
            took = time.monotonic() - asker.answered_request
            is_fresh = asker.answered_request >= signals.first_at
            if is_safe and (is_fresh or (signals.left or 0) < 2 * took):
                child.stop()
                return True
    child.stop()
    return True
