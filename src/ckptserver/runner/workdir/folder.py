"""The folder that the program runs in, and what in it is the job's."""

import os
from collections.abc import Iterator

from ...client.restore.install import occupants
from ...model import paths
from ...model.errors import local_failure
from ...model.tree import Entry
from ...system.disk import durable, filesystem
from .outputs import output_files
from .patterns import Patterns

STRAYS = b".ckpt-strays"
STAMP_FILE = b".ckpt-run"
# With --image: where a checkpoint has the image, and the program's TMPDIR.
IMAGE = b".ckpt-image"
TEMPORARY = b".ckpt-tmp"


class Folder:
    def __init__(self, name: str, exclude: Patterns) -> None:
        self.name = name
        self.path = os.fsencode(os.path.realpath(name))
        self._exclude = exclude
        self._outputs = {os.path.relpath(output, self.path) for output in output_files()}

    def open(self) -> str:
        """Make it if need be. Returns what tells it from every other folder on this host."""
        try:
            durable.make_folders(os.fsdecode(self.path))
            # Never closed, so that no later folder gets its inode while we run.
            status = os.fstat(os.open(self.path, durable.FOLDER_FLAGS))
        except OSError as error:
            raise local_failure("use the folder", self.name, error) from None
        return f"{status.st_dev}-{status.st_ino}"

    def locate(self, path: bytes) -> bytes:
        return os.path.join(self.path, path)

    def leaves_alone(self, path: bytes) -> bool:
        """Whether this is neither stored, restored nor moved as a stray."""
        is_needed = path.partition(b"/")[0] in (IMAGE, TEMPORARY)
        return (self._exclude.cover(path) and not is_needed) or any(
            each in self._outputs
            or each in (STRAYS, STAMP_FILE, paths.COMMITS)
            or paths.is_reserved(os.path.basename(each))
            or filesystem.is_its_own(self.locate(each))
            for each in paths.lineage(path)
        )

    def walk(self, top: bytes = b"") -> Iterator[tuple[bytes, bool]]:
        """Each path of the job's below `top`, and whether it is a folder. Folders come first."""
        pending = [top]
        while pending:
            parent = pending.pop()
            try:
                with os.scandir(self.locate(parent)) as listing:
                    found = [(each.name, each.is_dir(follow_symlinks=False)) for each in listing]
            except (FileNotFoundError, NotADirectoryError):
                if parent:  # programs delete their older checkpoints at just this moment
                    continue
                raise
            for name, is_folder in sorted(found):
                if not self.leaves_alone(path := os.path.join(parent, name)):
                    yield path, is_folder
                    if is_folder:
                        pending.append(path)

    def holds(self, location: bytes) -> bool:
        return os.path.commonpath([self.path, os.path.realpath(location)]) == self.path

    def without_local(self, entries: list[Entry], preferred: Patterns) -> list[Entry]:
        """Leave out the preferred entries in whose place the folder has something of its own."""
        if not preferred:
            return entries
        try:
            with durable.opened(self.path, durable.FOLDER_FLAGS) as root:
                local = {
                    each.path for each, _ in occupants(root, entries) if preferred.cover(each.path)
                }
        except FileNotFoundError:
            return entries
        return [each for each in entries if local.isdisjoint(paths.lineage(each.path))]
