"""What both commands do alike: parse arguments, and end with one sentence and a status."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from ..model.errors import CheckpointError, Invalid, reason
from ..model.names import printable
from .streams import flush_or_discard, occupy_closed_streams, writing_stdout

T = TypeVar("T")
# With a width given, argparse does not import shutil, which is slow.
_FORMATTER = partial(argparse.RawDescriptionHelpFormatter, max_help_position=30, width=100)


class Terminated(KeyboardInterrupt):
    """Another signal that ends a command, raised in the way of SIGINT."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.signal = number


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # No abbreviations: a script that used one would break when an option is added.
        super().__init__(formatter_class=_FORMATTER, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise Invalid(f"{message}; see `{self.prog} --help`")


def argument(parse: Callable[[str], T]) -> Callable[[str], T]:
    """For argparse's `type=`, which would otherwise hide the parser's own sentence."""

    def parse_argument(text: str) -> T:
        try:
            return parse(text)
        except CheckpointError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_argument


def say(program: str, text: str) -> None:
    with suppress(OSError):
        print(f"{program}: {printable(text)}", file=sys.stderr)


def run_command(program: str, command: Callable[[], int | None]) -> int:
    """The exit status. No failure that a user can cause shows a traceback."""
    occupy_closed_streams()
    try:
        try:
            status = command()
        except SystemExit:  # argparse has printed the help or the version
            status = 0
        with writing_stdout():
            return status or 0
    except CheckpointError as error:
        say(program, str(error))
        return error.exit_status
    except KeyboardInterrupt as interrupt:
        say(program, "interrupted")
        return 128 + (interrupt.signal if isinstance(interrupt, Terminated) else signal.SIGINT)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        where = "" if error.filename is None else f"{os.fsdecode(error.filename)}: "
        say(program, where + reason(error))
        return 1
    finally:
        flush_or_discard()
