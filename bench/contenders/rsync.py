"""rsync to rsyncd, with no ssh between them."""

import os
from pathlib import Path

from ..files import Source
from ..lab import Lab
from ..processes import Command, Skipped, free_port, listening, need, run, serving
from .base import LOOPBACK, Contender, sync

_CONFIG = """
use chroot = no
reverse lookup = no
log file = {home}/log
{account}
[data]
path = {home}/data
read only = no
"""
# Not --inplace, which would destroy the only good checkpoint while it writes the next.
_DELTA = ["--no-whole-file", "--ignore-times", "--block-size=131072", "--preallocate"]


class Rsync(Contender):
    """`sync` follows, since --fsync covers the files but not their names."""

    name = "rsync --fsync"
    _rsync = ("rsync", "--recursive", "--times", "--fsync")
    _whole = ("--whole-file", "--checksum-choice=none", "--preallocate")

    def __init__(self, lab: Lab, host: str = LOOPBACK) -> None:
        need("rsync")
        if "--fsync" not in run(["rsync", "--help"]):
            raise Skipped("this rsync has no --fsync")
        super().__init__(lab)
        port = free_port(host)
        self._url = f"rsync://{host}:{port}/data"
        config = self.home / "rsyncd.conf"
        account = "uid = 0\ngid = 0" if os.geteuid() == 0 else ""
        config.write_text(_CONFIG.format(home=self.home, account=account))
        command = ["rsync", "--daemon", "--no-detach", f"--config={config}"]
        command += [f"--address={host}", f"--port={port}"]
        lab.enter_context(serving(command, self.home / "log", lambda: listening(host, port)))

    def store(self, source: Source, job: str) -> list[Command]:
        mode = _DELTA if self.stored(job).exists() else self._whole
        return [[*self._rsync, *mode, f"{source.folder}/", f"{self._url}/{job}/"], sync(self.data)]

    def restore(self, source: Source, job: str, target: Path) -> list[Command]:
        return [[*self._rsync, *self._whole, f"{self._url}/{job}/", target], sync(target)]


class RsyncThenSync(Rsync):
    """One sync of the whole file system in place of one for each file."""

    name = "rsync -a + sync"
    _rsync = ("rsync", "--archive")
    _whole = ()
