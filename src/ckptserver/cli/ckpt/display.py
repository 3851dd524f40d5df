"""What `ckpt` shows: results on stdout, and progress and problems on stderr."""

import json
import os
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress

from ...client.results import Progress, Restored, Stored
from ...config.units import format_size, format_time
from ...model.errors import CheckpointError
from ...model.names import plural, printable
from ..common import say
from ..streams import writing_stdout

_CLEAR_LINE = "\r\x1b[K"
_RATE_SECONDS = 5.0


def _on_terminal() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def warn(text: str) -> None:
    if _on_terminal():
        with suppress(OSError):
            sys.stderr.write(_CLEAR_LINE)
    say("ckpt", f"warning: {text}")


def show(flags: Namespace, result: object, lines: Iterable[str], is_data: bool = False) -> None:
    """`lines` are for people. --quiet drops them, unless they are what was asked for."""
    if flags.json:
        _print([json.dumps(result, default=vars)])
    elif is_data:
        _print(lines)
    elif not flags.quiet:
        # The work is done, so a job whose log is full must not take it for failed.
        with suppress(CheckpointError, BrokenPipeError):
            _print(lines)


def _print(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding
    with writing_stdout():
        for line in lines:
            print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """A column whose title starts with `>` is set to the right."""
    cells = [[title.lstrip(">") for title in columns]]
    cells += [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(len(row[index]) for row in cells) for index in range(len(columns))]
    return [
        "  ".join(
            cell.rjust(width) if title.startswith(">") else cell.ljust(width)
            for cell, width, title in zip(row, widths, columns, strict=True)
        ).rstrip()
        for row in cells
    ]


def local_time(moment: float | None) -> str | None:
    return None if moment is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


class ProgressDisplay(AbstractContextManager["ProgressDisplay"]):
    """A bar on a terminal. Elsewhere, one line when a transfer is queued."""

    def __init__(self, flags: Namespace, verb: str) -> None:
        self._verb = verb
        self._quiet = flags.quiet
        self._bar = _on_terminal() and not flags.quiet
        self._began = time.monotonic()
        self._samples = deque([(self._began, 0)])
        self._said_queued = False

    def summary(self, result: Stored | Restored) -> str:
        moved = result.bytes_transferred
        travelled = "" if moved == result.bytes else f" ({format_size(moved)} travelled)"
        size = f"{plural(result.files, 'file')}, {format_size(result.bytes)}"
        return f"{size}{travelled} in {time.monotonic() - self._began:.2f}s"

    def __exit__(self, *exception: object) -> None:
        self._draw("")

    def __call__(self, progress: Progress) -> None:
        if progress.phase == "moving":
            return self._draw(self._moving(progress)) if self._bar else None
        self._samples = deque([(time.monotonic(), progress.done)])
        if progress.phase == "queued":
            text = f"queued at the server, in place {progress.position}"
        else:
            text = f"retrying: {progress.error}"
        if self._bar:
            return self._draw(text)
        # An error must stay the only line of a call that fails, so retries are not told here.
        if progress.phase == "queued" and not (self._quiet or self._said_queued):
            self._said_queued = True
            say("ckpt", text)
        return None

    def _moving(self, progress: Progress) -> str:
        now, done, total, samples = time.monotonic(), progress.done, progress.total, self._samples
        while len(samples) > 1 and now - samples[0][0] > _RATE_SECONDS:
            samples.popleft()
        rate = max(done - samples[0][1], 0) / max(now - samples[0][0], 1e-3)
        samples.append((now, done))
        speed = f"{format_size(rate)}/s"
        if not total:
            return f"{self._verb} {format_size(done)}  {speed}"
        filled = 20 * done // total
        left = f"  {format_time((total - done) / rate)} left" if rate else ""
        amounts = f"{100 * done // total:3}% of {format_size(total)}"
        return f"{self._verb} [{'#' * filled:-<20}] {amounts}  {speed}{left}"

    def _draw(self, text: str) -> None:
        if self._bar:
            with suppress(OSError):
                width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                sys.stderr.write(_CLEAR_LINE + printable(text)[: width - 1])
                sys.stderr.flush()
