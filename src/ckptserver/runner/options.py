"""What the user has asked of one `ckpt run`."""

import signal
from collections.abc import Callable
from typing import NamedTuple

from .workdir.patterns import Patterns


class RunOptions(NamedTuple):
    job: str
    given: str | None
    """JOB as it was typed. Without one, the start may change `job`."""
    folder: str
    cwd: str | None
    """An absolute path, or None to run the command in the folder."""
    command: list[str]
    watch: Patterns
    watch_closed: Patterns
    append_only: Patterns
    exclude: Patterns
    prefer_local: Patterns
    done_if: str | None
    every: float | None
    save_signal: signal.Signals | None
    save_command: str | None
    image: str | None
    evict_signal: signal.Signals
    deadline: float | None
    warn_after: float
    max_restarts: int
    reopen: bool
    require: list[str]
    force: bool
    compress: bool
    tell: Callable[[str], None]
    """Where sentences for the user go, unless they are warnings."""
    warn: Callable[[str], None]
