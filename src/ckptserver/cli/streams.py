"""The standard streams, which a batch system may hand over closed, or on a full disk."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..model.errors import local_failure


def occupy_closed_streams() -> None:
    """Otherwise the next socket would get the free descriptor, and with it the output."""
    # Opened the wrong way round, stdin and stdout still fail when they are used.
    for fd, mode in enumerate((os.O_WRONLY, os.O_RDONLY, os.O_WRONLY)):
        try:
            os.fstat(fd)
        except OSError:
            os.set_inheritable(os.open(os.devnull, mode), True)
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            stream = os.fdopen(fd, "w" if fd else "r", errors="backslashreplace", closefd=False)
            setattr(sys, name, stream)


@contextmanager
def writing_stdout() -> Iterator[None]:
    """Flushes at the end. A failure is a CheckpointError, or BrokenPipeError if the reader left."""
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        _discard(sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise local_failure("write to", "standard output", error) from None


def flush_or_discard() -> None:
    """Python would try a failed stream again at exit, and then replace the status with 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            _discard(stream.fileno())


def _discard(fd: int) -> None:
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), fd)
