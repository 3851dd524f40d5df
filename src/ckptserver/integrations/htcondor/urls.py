"""What a URL from HTCondor names. Nothing in it is percent-encoded, so no URL parser fits."""

import re
from typing import NamedTuple

from ...model.errors import Invalid
from ...model.paths import shown

SCHEMES = ("ckpt", "ckpts")

# A GlobalJobId, SCHEDD#CLUSTER.PROC#TIME, with _ for #.
_JOB_ID = re.compile(rb".*_[0-9]+\.[0-9]+_[0-9]+", re.DOTALL)
_LABEL = re.compile(rb"[0-9]{4,}")


class RemotePath(NamedTuple):
    """A path in a checkpoint of a job."""

    server: str
    job: str
    label: str | None
    """HTCondor's number, or None if this is not one of its checkpoints."""
    path: bytes


class Url(NamedTuple):
    server: str
    names: list[bytes]
    """The components of its path. The first is the owner."""

    def __str__(self) -> str:
        return f"{self.server}/{shown(b'/'.join(self.names))}"

    def as_checkpoint(self) -> tuple[str, str]:
        """The job and the label of DESTINATION/JOBID/NNNN."""
        if len(self.names) < 3 or not _LABEL.fullmatch(self.names[-1]):
            raise Invalid(f"{self} is no checkpoint: it must end in /OWNER/.../JOBID/NNNN")
        return shown(b"/".join(self.names[:-1])), self.names[-1].decode()

    def in_checkpoint(self, own_id: bytes) -> RemotePath | None:
        """For DESTINATION/JOBID/NNNN/PATH. The first JOBID counts, since PATH may hold anything."""
        names = self.names
        labels = [index for index in range(2, len(names)) if _LABEL.fullmatch(names[index])]
        for is_job_id in (own_id.__eq__, _JOB_ID.fullmatch):
            for index in labels:
                if is_job_id(names[index - 1]):
                    job, path = b"/".join(names[:index]), b"/".join(names[index + 1 :])
                    return RemotePath(self.server, shown(job), names[index].decode(), path)
        return None

    def splits(self) -> list[RemotePath]:
        """Each way to read it as OWNER/JOB/PATH, the longest job first. Both may hold slashes."""
        names = self.names
        if len(names) < 3:
            raise Invalid(f"{self} names no file; write {self.server}/OWNER/JOB/FILE")
        return [
            RemotePath(self.server, shown(b"/".join(names[:index])), None, b"/".join(names[index:]))
            for index in range(len(names) - 1, 1, -1)
        ]


def parse_url(text: bytes) -> Url:
    scheme, _, rest = text.partition(b"://")
    host, _, path = rest.partition(b"/")
    if shown(scheme).lower() not in SCHEMES or not host:
        raise Invalid(f"{shown(text)!r} is not a URL of the form ckpt://HOST[:PORT]/OWNER/...")
    # A destination that ends in a slash gives two of them, but only on download.
    names = [name for name in path.split(b"/") if name not in (b"", b".")]
    return Url(shown(scheme.lower() + b"://" + host), names)
