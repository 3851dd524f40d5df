"""The daemon's log, on stderr: readable on a terminal, and JSON otherwise."""

import logging
import sys
from contextlib import suppress

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from ..model.names import printable


class _Stderr:
    def write(self, line: str) -> None:
        # A full disk or a closed pipe under the log must not fail a store.
        with suppress(OSError, ValueError):
            sys.stderr.write(line + "\n")
            sys.stderr.flush()

    debug = info = warning = error = exception = write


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
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )
