"""What an engine for process images has to do."""

import os
import re
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ...model.errors import CheckpointError, reason
from .host import Host

Note = dict[str, Any]
"""What an engine needs at a restart besides its files. It is stored as JSON."""

PIECE_BYTES = 8 << 20
"""How much of the address space one piece of an image covers."""


def find_command(name: str, engine: str) -> str:
    if path := shutil.which(name):
        return str(Path(path).absolute())
    raise CheckpointError(f"--image {engine} needs `{name}`, which is not on the PATH")


class Engine(ABC):
    """It is made in `ckpt run`, and pickled for the keeper, which calls the methods with a `host`.

    The constructor finds the commands. Any failure is a CheckpointError that names the cause.
    """

    name: str
    version: str
    needs_namespaces: bool
    own_descriptors = range(0)
    """Those that it keeps open in each of the program's processes."""

    @abstractmethod
    def check_program(self, command: list[str], executable: str) -> None:
        """Refuse what can be seen before the start. `executable` is the file of `command[0]`."""

    @abstractmethod
    def check_version(self, version: str) -> None:
        """Refuse the images of a version that this one cannot restart."""

    @abstractmethod
    def obstacle(self, kind: str) -> str | None:
        """Why it cannot carry a program that has a "network socket" or a "device", if so."""

    @abstractmethod
    def launch(self, host: Host, command: list[str], env: Mapping[str, str]) -> None:
        """Start the program, through `host.start`."""

    @abstractmethod
    def dump(self, host: Host, folder: Path) -> AbstractContextManager[Note]:
        """Write an image into the empty folder, with no compression.

        Inside the block the image is whole, and the program has not run since it was taken. The
        program goes on after the block, and after an error. At an eviction it is killed inside.
        """

    @abstractmethod
    def restart(self, host: Host, folder: Path, note: Note, env: Mapping[str, str]) -> None:
        """Return once the program runs again. The folder is then deleted."""

    @abstractmethod
    def pieces(self, file: Path) -> Iterable[tuple[str, int]]:
        """Where to cut one of an image's files: each piece's name and offset, the first at 0.

        A store skips only the blocks that have kept their place in a file of the same name, and
        memory moves within an image whenever some below it is added. So name each piece for its
        process and its address. A file with no pieces is stored whole.
        """


def version_of(command: str, pattern: str) -> str:
    """The pattern's group, in what the command says to --version."""
    try:
        said = subprocess.run([command, "--version"], capture_output=True, check=False)
    except OSError as error:
        raise CheckpointError(f"cannot run {command}: {reason(error)}") from None
    text = os.fsdecode(said.stdout + said.stderr).strip()
    if not (found := re.search(pattern, text)):
        raise CheckpointError(f"{command} does not say its version: {text[:200]!r}")
    return found[1]
