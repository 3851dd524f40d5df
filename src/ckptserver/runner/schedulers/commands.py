"""Asking a scheduler through its commands."""

import re
import subprocess
from contextlib import suppress

from ...model.errors import CheckpointError, Unavailable, reason
from ..signals import all_blocked

_LOOK_UP_SECONDS = 5.0


def call(program: str, *arguments: str, timeout: float, refusals: re.Pattern[str] | None) -> str:
    """Its output. Raises Unavailable where another try may work."""
    try:
        with all_blocked():  # a requeue is answered at once by TERM
            done = subprocess.run(
                [program, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=timeout,
            )
    except OSError as error:
        lasting = isinstance(error, FileNotFoundError | PermissionError)
        raise (CheckpointError if lasting else Unavailable)(f"{program}: {reason(error)}") from None
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{program} does not answer") from None
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).split())
        refused = refusals and refusals.search(said)
        raise (CheckpointError if refused else Unavailable)(f"{program}: {said}")
    return done.stdout


def look_up(program: str, *arguments: str) -> dict[str, str]:
    """The `name = value` lines that it prints, or none if it cannot be asked."""
    with suppress(CheckpointError):
        shown = call(program, *arguments, timeout=_LOOK_UP_SECONDS, refusals=None)
        return dict(reversed(re.findall(r"^\s*([\w.]+) *= *(\S*)", shown, re.M)))
    return {}
