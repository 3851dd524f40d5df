"""What DMTCP says from inside the program. It would mix with the program's output, or be lost."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ERROR = re.compile(r", Error\] at (\S+) .*?REASON='(.*?)\s+\S+: Terminating\.\.\.", re.DOTALL)
_RESTORER = re.compile(r"^\[\d+\] mtcp_\S+ \S+\s+(.*)", re.MULTILINE)
_KEPT_CHARACTERS = 1 << 16


def warn(text: str) -> None:
    text = "".join(each if each.isprintable() else " " for each in text)
    with suppress(OSError):
        print(f"ckpt: warning: {text}", file=sys.stderr, flush=True)


class Log:
    def __init__(self, path: Path) -> None:
        os.mkfifo(path, 0o600)
        self.path = path
        self.fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self.is_reporting = False
        """Whether an error goes to the user at once, since nothing waits that could raise it."""
        self.text = ""

    def read(self) -> None:
        with suppress(BlockingIOError):
            new = _COLOUR.sub("", os.read(self.fd, 1 << 16).decode(errors="replace"))
            self.text = (self.text + new)[-_KEPT_CHARACTERS:]
            if self.is_reporting and (error := _error_in(new)):
                warn(f"a process was ended by DMTCP, which says: {error}")

    def error(self) -> str | None:
        self.read()
        return _error_in(self.text) or next(iter(_RESTORER.findall(self.text)), None)


def _error_in(text: str) -> str | None:
    if not (found := _ERROR.search(text)):
        return None
    check, _, message = " ".join(found[2].split()).partition("Message: ")
    details = "; ".join(filter(None, (*map(str.strip, check.split(";")), found[1])))
    return f"{message} ({details})".strip()[:1000]
