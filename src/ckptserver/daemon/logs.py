"""The daemon's log, on stderr: readable on a terminal, and JSON otherwise."""

import atexit
import logging
import sys
from functools import partial

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from ..model.names import printable
from ..system.disk import durable
from ..system.stalls import Outlet

_STDERR = 2
_SECONDS_TO_FLUSH = 1.0


class _Stderr:
    """A full disk, or a pipe that is closed or unread, costs lines and nothing else."""

    def __init__(self) -> None:
        self.outlet = Outlet(patience=0)
        self.dropped = 0

    def write(self, line: str) -> None:
        if not self.outlet.submit(partial(self._write, line)):
            self.dropped += 1

    def _write(self, line: str) -> None:
        try:
            # Not `sys.stderr`, whose lock a stuck write would hold when the process ends.
            durable.write_all(_STDERR, line.encode(errors="backslashreplace") + b"\n")
        except OSError:
            self.dropped += 1

    def flush(self) -> None:
        self.outlet.flush(_SECONDS_TO_FLUSH)

    debug = info = warning = error = exception = write


stderr = _Stderr()
atexit.register(stderr.flush)


def _as_text(logger: WrappedLogger, method: str, event: EventDict) -> EventDict:
    for key, value in event.items():
        if isinstance(value, str) and key != "exception":
            event[key] = printable(value)
    return event


def configure_logging(level: str) -> None:
    processors: list[Processor] = [structlog.processors.add_log_level]
    if sys.stderr.isatty():
        # Plain tracebacks, since rich ones print local variables, and so tokens.
        console = structlog.dev.ConsoleRenderer(
            exception_formatter=structlog.dev.plain_traceback, sort_keys=False
        )
        processors += [structlog.processors.TimeStamper("%H:%M:%S", utc=False), _as_text, console]
    else:
        processors += [
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ]
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=lambda *_: stderr,
        cache_logger_on_first_use=True,
    )
