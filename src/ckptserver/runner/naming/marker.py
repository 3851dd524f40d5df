"""A file on this host that says which work has had a name since the scheduler started the job.

The server learns of the work only with a checkpoint, and not at all when a finished job is met
again. Where /tmp cannot be used, names are chosen by the checkpoints alone.
"""

import fcntl
import os
from contextlib import suppress

from ...model.blocks import digest_of
from ...system.disk import durable
from .work import Work

# Not TMPDIR, which may be DIR, and may differ between calls.
_ROOT = "/tmp"


class Marker:
    def __init__(self, *facts: object) -> None:
        self._folder = f"{_ROOT}/ckpt-run-{os.geteuid()}"
        self._path = f"{self._folder}/{digest_of(ascii(facts).encode()).hex()[:32]}"

    def _checked_path(self) -> str:
        with suppress(FileExistsError):
            os.mkdir(self._folder, 0o700)
        if os.lstat(self._folder).st_uid != os.geteuid():
            raise PermissionError
        return self._path

    def read(self) -> Work | None:
        with suppress(OSError):
            return Work.parse(durable.read_file(self._checked_path()))
        return None

    def hold(self, work: Work) -> bool:
        """Until this process ends. False if another holds it."""
        with suppress(OSError):
            fd = os.open(self._checked_path(), os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(fd)
                return False
            os.ftruncate(fd, 0)
            durable.write_all(fd, work.text().encode())
        return True
