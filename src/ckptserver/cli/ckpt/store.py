"""`ckpt store`."""

import fcntl
import io
import os
import signal
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ...client.api import Client
from ...client.net.retry import DEADLINE_PASSED
from ...client.results import Stored
from ...config.units import parse_size
from ...model import paths
from ...model.blocks import BLOCK_SIZE
from ...model.errors import CheckpointError, Invalid, Unavailable, local_failure
from ..common import Parser, argument
from . import options
from .display import ProgressDisplay, show

_USAGE = """\
ckpt store JOB PATH... [options]
       ckpt store JOB --name FILE --from-command [options] -- CMD...
       ckpt store JOB --name FILE --size N|unknown [options] -"""
_LONGEST_ALARM = 2.0**30
# What a command gets to clear up in, when its output is no longer wanted.
_GRACE_SECONDS = 2


@argument
def _pair(text: str) -> tuple[str, str]:
    key, has_value, value = text.partition("=")
    if not has_value:
        raise Invalid(f"{text!r} is not KEY=VALUE")
    return key, value


@argument
def _size(text: str) -> int | str:
    return text if text == "unknown" else parse_size(text)


def add_notes(parser: Parser) -> None:
    add = parser.add_argument
    add("--label", metavar="L", help="a name for this checkpoint")
    add("--meta", metavar="K=V", type=_pair, action="append", default=[], help="a note; repeatable")


def _parser() -> Parser:
    parser = options.command(
        "store",
        "Store one checkpoint, and exit 0 only when it is checked and durable.\n"
        "Things are named as `cp -r PATH... checkpoint/` would name them.",
        "ckpt store sim state --label step-100      # as state/...",
        "ckpt store sim state/.                     # the folder's contents",
        "ckpt store sim --name dump.sql --from-command -- pg_dump results",
        "gzip -c image | ckpt store sim --name image.gz --size unknown -",
        usage=_USAGE,
    )
    add = parser.add_argument
    add("job", metavar="JOB")
    add("paths", metavar="PATH", nargs="*")
    add_notes(parser)
    add("--pin", metavar="NAME", help="move this pin to the checkpoint, so that it is not pruned")
    options.add_keep(parser)
    add("--part", metavar="I/N", help="one of N parts, from 0; the last one commits them all")
    options.add_run(parser)
    options.add_deadline(parser)
    options.add_transfer_options(
        parser, "restore only where this matches: os, kernel, arch, libc, host, or KEY=VALUE"
    )
    add("--no-delta", action="store_true", help="send even the blocks that have not changed")
    add("--name", metavar="FILE", help="the name to store a stream under")
    add("--from-command", action="store_true", help="store CMD's output, if it exits 0")
    add("--size", metavar="N|unknown", type=_size, help="the exact size of the stream")
    return parser


def _parse(arguments: list[str]) -> Namespace:
    parser = _parser()
    split = arguments.index("--") if "--" in arguments else len(arguments)
    flags = parser.parse_intermixed_args(arguments[:split])
    flags.stdin = "-" in flags.paths
    if flags.from_command and flags.paths:
        parser.error("--from-command takes no PATH; put the command after --")
    flags.paths += arguments[split + 1 :]
    if not flags.paths:
        parser.error("name a command after --" if flags.from_command else "name a PATH to store")
    if (flags.stdin or flags.from_command) != (flags.name is not None):
        parser.error("--name FILE goes with a stream, from - or --from-command, which needs it")
    if flags.stdin and len(flags.paths) > 1:
        parser.error("store either - or paths, not both")
    if flags.stdin and flags.size is None:
        parser.error("a pipe's end does not prove that it is whole, so give --size N or unknown")
    if flags.name is None and flags.size is not None:
        parser.error("--size is only for a stream")
    return flags


def store(arguments: list[str]) -> None:
    flags = _parse(arguments)
    with options.connect(flags) as client, ProgressDisplay(flags, "storing") as display:
        common = options.pick(flags, "label", "run", "part", "deadline", "require", "compress")
        common |= options.pick(flags, "pin", "keep")
        common |= {"meta": dict(flags.meta), "delta": not flags.no_delta, "progress": display}
        if flags.name is None:
            stored = client.store(flags.job, flags.paths, **common)
        else:
            stored = _store_stream(client, flags, common)
    summary = display.summary(stored)
    pinned = f", pinned as {flags.pin}" if flags.pin and stored.number else ""
    show(flags, stored, [f"stored {_what(stored, flags.part)}{pinned}: {summary}"])


def _what(stored: Stored, part: str | None) -> str:
    if stored.number is None:
        return f"part {part} of {stored.job}, which waits for the others"
    checkpoint = f"checkpoint {stored.number} of {stored.job}"
    return checkpoint if part is None else f"part {part}, which completes {checkpoint}"


def _store_stream(client: Client, flags: Namespace, common: dict[str, Any]) -> Stored:
    paths.check_path(os.fsencode(flags.name))
    size = flags.size if isinstance(flags.size, int) else None
    ends = None if flags.deadline is None else time.monotonic() + flags.deadline
    upload = client.upload(flags.job, size=size, **common)
    with upload, upload.open(flags.name, size=size) as file, _alarm(ends):
        if flags.from_command:
            _copy_output(flags.paths, file)
        else:
            _copy(0, file, "standard input")
    assert upload.result is not None
    return upload.result


@contextmanager
def _alarm(ends: float | None) -> Iterator[None]:
    """Holds the deadline while we wait for the stream's source, and not for the server."""

    def ring(number: int, frame: object) -> None:
        raise Unavailable(DEADLINE_PASSED, retry=False)

    if ends is not None:
        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(
            signal.ITIMER_REAL, min(max(ends - time.monotonic(), 0.001), _LONGEST_ALARM)
        )
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _copy(fd: int, file: io.BufferedIOBase, source: str) -> None:
    with suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, BLOCK_SIZE)
    buffer = memoryview(bytearray(BLOCK_SIZE))
    try:
        while got := os.readv(fd, [buffer]):
            file.write(buffer[:got])
    except OSError as error:
        raise local_failure("read", source, error) from None


def _copy_output(command: list[str], file: io.BufferedIOBase) -> None:
    import subprocess

    try:
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
    except OSError as error:
        raise local_failure("run", command[0], error) from None
    with process:
        assert process.stdout is not None
        try:
            _copy(process.stdout.fileno(), file, f"the output of {command[0]}")
            process.wait()
        except BaseException:
            process.terminate()
            process.stdout.close()
            try:
                process.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
            raise
    if status := process.returncode:
        ending = f"exited with {status}" if status > 0 else f"was killed by signal {-status}"
        raise CheckpointError(f"{command[0]} {ending}, so its output was not stored", "command")
