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
    """Empty text if the program stores for itself."""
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
    evict_signal: signal.Signals | None
    """None for a program that is asked to save, unless the user names one."""
    deadline: float | None
    warn_after: float
    max_restarts: int
    reopen: bool
    source: str | None
    """The job to begin from."""
    from_token_file: str | None
    keep: int | None
    require: list[str]
    force: bool
    compress: bool
    tell: Callable[[str], None]
    """Where sentences for the user go, unless they are warnings."""
    warn: Callable[[str], None]

    @property
    def asks(self) -> bool:
        """Whether the runner can bring a save about."""
        return bool(self.save_signal or self.save_command or self.image)

    @property
    def stop_signal(self) -> signal.Signals:
        """A program that is shielded would not hear TERM."""
        return self.evict_signal or signal.SIGKILL
