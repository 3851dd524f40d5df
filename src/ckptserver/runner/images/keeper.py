"""The process that stands between `ckpt run` and a program whose images are taken.

It forks. The child is the keeper proper: it starts and shields the program, and runs the engine for
`ckpt run`. The parent only waits, and then ends just as the program's first process has.
"""

import os
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from ...model.errors import CheckpointError, reason
from ...system.process import adopt_orphans
from . import namespaces
from .engine import Engine, Note
from .host import Host, is_readable
from .obstacles import open_things

NO_NAMESPACES = "no-namespaces"
DROPPED = "dropped"
"""A file in the scratch folder. Once the whole program has ended, it has `Shield.dropped`."""


class Plan(NamedTuple):
    """Its paths are as the program sees them, but for `real_folder`."""

    engine: Engine
    isolated: bool
    real_folder: str
    folder: str
    cwd: str
    private: str
    command: list[str]
    env: dict[str, str]
    stdin: int | tuple[str, int]
    """A descriptor, or a file and the position in it."""
    outputs: tuple[int, int]
    image: tuple[str, Note] | None


class _Keeper:
    def __init__(self, plan: Plan, runner: Connection) -> None:
        self._plan, self._runner, self._engine = plan, runner, plan.engine
        adopt_orphans()
        Path("/proc/self/comm").write_text("ckpt-keeper")
        if isinstance(stdin := plan.stdin, tuple):
            # An engine cannot follow a descriptor that was opened in another mount namespace.
            path, position = stdin
            os.lseek(stdin := os.open(path, os.O_RDONLY), position, os.SEEK_SET)
        stdio = (stdin, *plan.outputs)
        for fd in stdio:
            os.set_inheritable(fd, False)
        self._host = host = Host(plan.folder, plan.cwd, Path(plan.private), plan.isolated, stdio)
        if plan.image:
            folder, note = plan.image
            host.earlier_folder = note["folder"]
            if plan.isolated:
                namespaces.unpack_shared_memory(Path(folder))
            self._engine.restart(host, Path(folder), note["state"], plan.env)
        else:
            self._engine.launch(host, plan.command, plan.env)

    def serve(self, report: int) -> None:
        host, fd = self._host, self._runner.fileno()
        while True:
            host.wait(lambda: host.status is not None or is_readable(fd), look=60, fds=[fd])
            if host.status is not None:
                break
            with _answering(self._runner):
                if (folder := self._runner.recv()) is None:
                    self._runner.send(open_things(host.shield.processes, self._engine))
                else:
                    self._dump(Path(folder))
        if not host.shield.threads:
            with suppress(OSError):
                (host.scratch / DROPPED).write_bytes(bytes(host.shield.dropped))
        os.write(report, b"%d" % host.status)
        self._runner.close()
        if host.shield.threads:  # `ckpt run` sees to the processes that are left
            host.shield.is_up = False
            os.close(report)
            host.wait(lambda: not host.shield.threads, look=60)
        host.kill_helpers()

    def _dump(self, folder: Path) -> None:
        host = self._host
        with self._engine.dump(host, folder) as state:
            if host.isolated:
                namespaces.pack_shared_memory(folder)
            note: Note = {"state": state, "folder": host.folder, "clocks": namespaces.read_clocks()}
            if isinstance(self._plan.stdin, tuple):
                note["position"] = os.lseek(host.stdio[0], 0, os.SEEK_CUR)
            self._runner.send(note)
            host.wait_readable(self._runner.fileno())
            try:
                self._runner.recv()
            except EOFError:  # the program must not go on, even for a moment
                os._exit(1)


@contextmanager
def _answering(runner: Connection) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        runner.send(error)
    except (EOFError, BrokenPipeError):
        os._exit(1)
    except OSError as error:
        name = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        runner.send(CheckpointError(name + reason(error)))


@contextmanager
def _isolating(runner: Connection) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        runner.send(CheckpointError(reason(error), NO_NAMESPACES))
        os._exit(1)


def _end_as(status: int) -> None:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # KILL has no choice
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def main() -> None:
    runner = Connection(int(sys.argv[1]))
    plan: Plan = runner.recv()
    ours = {runner.fileno(), plan.stdin, *plan.outputs}
    for fd in {int(name) for name in os.listdir("/proc/self/fd")} - {0, 1, 2, *ours}:
        with suppress(OSError):
            os.close(fd)  # no later run could give it to the program again
    os.set_inheritable(runner.fileno(), False)
    if plan.isolated:
        with _isolating(runner):
            namespaces.enter(plan.image[1]["clocks"] if plan.image else None)
    reported, report = os.pipe()
    if os.fork():
        runner.close()
        os.close(report)
        with open(reported, "rb") as status:
            _end_as(int(status.read() or -signal.SIGKILL))
    if plan.isolated:
        with _isolating(runner):
            namespaces.furnish(plan.real_folder)
    with _answering(runner):
        keeper = _Keeper(plan, runner)
        runner.send(None)
        keeper.serve(report)
    os._exit(0)
