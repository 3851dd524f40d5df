"""The disk's own limit."""

import json

from .. import files
from ..files import Source
from ..lab import Lab, settle
from ..processes import Failed, need, run

_WRITES = ["--rw=write", "--bs=4M", "--direct=1", "--ioengine=libaio", "--iodepth=8"]


class Fio:
    """Writes as many bytes as a source has, with several writes in flight."""

    name = "fio"

    def __init__(self, lab: Lab) -> None:
        need("fio")
        self._home = lab.folder("fio")

    def time_first_store(self, source: Source) -> float:
        """By fio's own clock, since its start-up is no part of the disk's limit."""
        # fio reads a colon in a file's name as a separator, so it is given no folder.
        command = ["env", "--chdir", self._home, "fio", "--name=limit", "--filename=data"]
        command += [*_WRITES, f"--size={source.bytes}", "--end_fsync=1", "--thread"]
        settle(source.bytes)
        (job,) = json.loads(run([*command, "--output-format=json"]))["jobs"]
        files.delete(self._home / "data")
        if (written := job["write"]["io_bytes"]) != source.bytes:
            raise Failed(f"fio wrote {written} bytes of {source.bytes}")
        return job["write"]["runtime"] / 1000
