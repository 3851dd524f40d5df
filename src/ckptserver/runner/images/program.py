"""The program under its keeper, as `ckpt run` sees it."""

import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from ...client.net.retry import check_cancelled
from ...model.errors import CheckpointError
from ..processes.child import Child
from ..workdir.folder import TEMPORARY
from ..workdir.held import HELD_PREFIX
from . import keeper
from .engine import Engine, Note
from .host import SCRATCH
from .namespaces import FIXED_FOLDER, PRIVATE
from .obstacles import Thing
from .shield import SHIELDED
from .streams import Input, Output

_LOOK_SECONDS = 0.1
_KEEPER = [sys.executable, "-P", "-c", f"from {keeper.__name__} import main; main()"]


class Ended(CheckpointError):
    """The keeper has gone, and so the program has."""


class Setting(NamedTuple):
    """Where and how the program runs."""

    engine: Engine
    isolated: bool
    folder: str
    """As it was typed."""
    cwd: str | None
    warn: Callable[[str], None] | None
    """None for a rehearsal, which has none of our streams."""
    is_warned: Callable[[], bool] = lambda: False

    @property
    def seen_as(self) -> str:
        return FIXED_FOLDER if self.isolated else os.path.realpath(self.folder)

    def translate(self, text: str) -> str:
        """With the folder's paths in it replaced by the one that holds in every run."""
        names = {os.path.realpath(self.folder), os.path.abspath(self.folder)}
        # The shell's $PWD may lead here through a link.
        by_shell = os.path.normpath(os.path.join(os.environ.get("PWD", "/"), self.folder))
        names |= {by_shell} if os.path.realpath(by_shell) in names else set()
        either = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        whole_path = rf"(?:(?<![\w./~+-])|(?<=^-\w))(?:{either})(?![\w.~+-])"
        return re.sub(whole_path, lambda _: self.seen_as, text)

    def new_folder(self) -> Path:
        """One inside the folder, which is not stored, and which the next run would remove."""
        return Path(tempfile.mkdtemp("", HELD_PREFIX.decode(), os.path.realpath(self.folder)))


class Program:
    """The constructor returns once the program runs: from the start, or from `image`."""

    def __init__(
        self,
        setting: Setting,
        command: list[str],
        env: Mapping[str, str],
        image: tuple[Path, Note] | None = None,
    ) -> None:
        self.setting = setting
        self.command = list(map(setting.translate, command))
        self._input = Input(image and image[1], setting.warn is not None, setting.is_warned)
        self._outputs = self._open_outputs(bool(image and image[1]["merged"]))
        self._scratch = Path(os.path.realpath(setting.folder), SCRATCH)
        (self._scratch / "private").mkdir(0o700, parents=True)
        plan = self._plan(env, image)
        ours, theirs = (each.detach() for each in socket.socketpair())
        self._keeper = Connection(ours)
        given = {theirs, *plan.outputs, *([plan.stdin] if isinstance(plan.stdin, int) else [])}
        for fd in given:
            os.set_inheritable(fd, True)
        ignored: dict[int, signal.Handlers] = dict.fromkeys(SHIELDED, signal.SIG_IGN)
        self.child = Child([*_KEEPER, str(theirs)], os.curdir, os.environ, ignored)
        for fd in given:
            os.close(fd)
        try:
            self._ask(plan)
        except BaseException:
            self.close()
            raise

    def _open_outputs(self, were_merged: bool) -> list[Output]:
        if not (warn := self.setting.warn):
            return []
        # Two pipes into one file would change the order of the lines.
        fds = (1,) if were_merged or os.path.sameopenfile(1, 2) else (1, 2)
        return [Output(fd, warn, self.setting.is_warned) for fd in fds]

    def _plan(self, env: Mapping[str, str], image: tuple[Path, Note] | None) -> keeper.Plan:
        setting, stdin = self.setting, self._input.source
        translate, real = setting.translate, os.path.realpath(setting.folder)
        cwd = translate(setting.cwd or real)
        env = {"TMPDIR": "", **env, "PWD": cwd}
        # Temporary files are part of the program's state, and the next run has another TMPDIR.
        for name in env.keys() & {"TMPDIR", "TMP", "TEMP"}:
            if not Path(translate(env[name])).is_relative_to(setting.seen_as):
                env[name] = os.path.join(real, TEMPORARY.decode())
                os.makedirs(env[name], 0o700, exist_ok=True)
        outputs = [each.fd for each in self._outputs] or [_pipe_to_nowhere()]
        return keeper.Plan(
            engine=setting.engine,
            isolated=setting.isolated,
            real_folder=real,
            folder=setting.seen_as,
            cwd=cwd,
            private=str(PRIVATE if setting.isolated else self._scratch / "private"),
            command=self.command,
            env={name: translate(value) for name, value in env.items()},
            stdin=stdin if isinstance(stdin, int) else (translate(stdin[0]), stdin[1]),
            outputs=(outputs[0], outputs[-1]),
            image=image and (translate(str(image[0])), image[1]),
        )

    def _ask(self, request: object) -> Any:
        try:
            self._keeper.send(request)
            while not self._keeper.poll(_LOOK_SECONDS):
                check_cancelled.get()()
            answer = self._keeper.recv()
        except (EOFError, OSError):
            raise Ended("its keeper has been killed") from None
        if isinstance(answer, CheckpointError):
            raise answer
        return answer

    def open_things(self) -> set[Thing]:
        return set(self._ask(None))

    def dump(self, folder: Path) -> Note:
        """The program then stands still until `go_on`."""
        note: Note = self._ask(self.setting.translate(str(folder)))
        return note | {"stdin": self._input.note(), "merged": len(self._outputs) < 2}

    def flush(self) -> None:
        for output in self._outputs:
            output.flush()

    def go_on(self) -> None:
        with suppress(OSError):
            self._keeper.send(None)

    def may_have_heard(self) -> bool:
        """Whether a warning may have reached it, and so be why it has ended."""
        time.sleep(_LOOK_SECONDS)  # a scheduler signals one process after another
        try:
            dropped = (self._scratch / keeper.DROPPED).read_bytes()
        except OSError:
            return True
        return any(self.child.has_had(each) for each in SHIELDED if each not in dropped)

    def close(self) -> None:
        self.child.kill()
        self._keeper.close()
        remove(self._scratch)
        self.flush()


def _pipe_to_nowhere() -> int:
    return Output(os.open(os.devnull, os.O_WRONLY), print, lambda: False).fd


remove = partial(shutil.rmtree, ignore_errors=True)
