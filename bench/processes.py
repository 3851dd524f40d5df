"""Running and timing other programs, none of which may outlive the benchmark."""

import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

Command = list[object]
PATIENCE = 600


class Skipped(Exception):
    """This machine cannot run a peer or a scenario."""


class Failed(Exception):
    """A program failed, or gave the wrong data."""


def need(*programs: str) -> None:
    for program in programs:
        if shutil.which(program) is None:
            raise Skipped(f"{program} is not installed")


@contextmanager
def _process(command: Command, **options) -> Iterator[subprocess.Popen]:
    words = [str(word) for word in command]
    with subprocess.Popen(
        words, stdin=subprocess.DEVNULL, start_new_session=True, **options
    ) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def run(command: Command) -> str:
    with _process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        output, errors = process.communicate(timeout=PATIENCE)
    if process.returncode:
        raise Failed(f"{command[0]} exited with {process.returncode}: {errors.strip()[-500:]}")
    return output


def timed(*commands: Command) -> float:
    began = time.perf_counter()
    for command in commands:
        run(command)
    return time.perf_counter() - began


def wait_for(condition: Callable[[], object], what: str, seconds: float = PATIENCE) -> None:
    until = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > until:
            raise Failed(f"waited {seconds} s in vain for {what}")
        time.sleep(0.005)


@contextmanager
def serving(
    command: Command, log: Path, ready: Callable[[], bool], **variables: str
) -> Iterator[subprocess.Popen]:
    with (
        log.open("a") as output,
        _process(command, stdout=output, stderr=output, env=os.environ | variables) as process,
    ):
        wait_for(lambda: process.poll() is not None or ready(), f"{command[0]} to start", 60)
        if process.returncode is not None:
            raise Failed(f"{command[0]} did not start: {log.read_text().strip()[-500:]}")
        yield process


def free_port(host: str) -> int:
    with socket.create_server((host, 0)) as listener:
        return listener.getsockname()[1]


def listening(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0
