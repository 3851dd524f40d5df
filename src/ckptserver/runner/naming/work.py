"""What tells one call of `ckpt run` from another in the same allocation.

No single fact does: DIR, temporary paths and even inputs may change at a requeue. All are kept as
digests, since a command or the environment may hold secrets.
"""

import json
import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple, Self

from ...model.blocks import digest_of
from ...system.disk import durable
from ..workdir.folder import Folder

COMMAND = "ckpt-run.command"
"""A key in a checkpoint's metadata."""

_PATHS_READ = 1000
_FILES_FOLLOWED = 16
_SAMPLE_BYTES = 32 << 10
_SCRATCH_VARIABLES = ("TMPDIR", "SLURM_TMPDIR", "_CONDOR_SCRATCH_DIR")
# What mktemp and Python's tempfile make.
_RANDOM_NAME = re.compile(r"(?<=/)tmp(\.[A-Za-z0-9]{10}|[a-z0-9_]{8})\b")
_PATH_REST = r"""[^\s'":;,=]*"""
_FOLDERS = re.compile(rf"/{_PATH_REST}/")
_TEMPORARY = re.compile(rf"(?<![\w/])(\0TMP|/tmp|/var/tmp|/dev/shm)/{_PATH_REST}")
# What a scheduler, a launcher or a login sets anew at each start.
_CHANGING = re.compile(
    r"_|SLURM|SRUN|SGE_|PBS_|LSB_|LSF_|LS_JOBPID|KUBERNETES_|PMI|OMPI_|CKPT_|SSH_|XDG_"
    r"|(OLDPWD|SHLVL|HOST|HOSTNAME|RESTARTED|TMP"
    r"|JOB_SCRIPT|QUEUE|PE_HOSTFILE|NHOSTS|NQUEUES|NSLOTS|KRB5CCNAME"
    r"|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK)$"
)


def _digest(*texts: str) -> str:
    return digest_of(os.fsencode("\0".join(texts))).hex()[:12]


def _steady(text: str, folder: Folder) -> str:
    """`text` without the paths that are known to change at a requeue."""
    places = dict.fromkeys((os.path.abspath(folder.name), os.fsdecode(folder.path)), "\0DIR")
    for variable in _SCRATCH_VARIABLES:
        places.setdefault(os.environ.get(variable, "").rstrip("/"), "\0TMP")
    for place, word in places.items():
        if len(place) > 1:
            text = re.sub(rf"(?<![\w/]){re.escape(place)}(?![\w.-])", word, text)
    return _RANDOM_NAME.sub("tmp", text)


def command_digest(command: list[str], folder: Folder) -> str:
    return _digest(*(_steady(word, folder) for word in command))


def _sample(folder: Folder, path: str) -> str | None:
    """A digest of a file's size, start and end, or of a link's target."""
    location = folder.locate(os.fsencode(path))
    with suppress(OSError):
        status = os.lstat(location)
        if stat.S_ISLNK(status.st_mode):
            return _digest(_steady(os.fsdecode(os.readlink(location)), folder))
        if stat.S_ISREG(status.st_mode):
            with durable.opened(location, os.O_RDONLY | os.O_NONBLOCK) as fd:
                offsets = {0, max(status.st_size - _SAMPLE_BYTES, 0)}
                ends = b"".join(os.pread(fd, _SAMPLE_BYTES, each) for each in sorted(offsets))
            return digest_of(b"%d %s" % (status.st_size, ends)).hex()[:12]
    return None


def _files(folder: Folder) -> dict[str, str]:
    files = {}
    with suppress(OSError):  # DIR need not exist yet
        for path, _ in islice(folder.walk(), _PATHS_READ):
            if digest := _sample(folder, name := os.fsdecode(path)):
                files[name] = digest
    return files


def _whole(files: Mapping[str, str]) -> str:
    return _digest(*map("\0".join, files.items())) if files else ""


def _changed_at(folder: Folder, path: str) -> int:
    with suppress(OSError):
        return os.lstat(folder.locate(os.fsencode(path))).st_ctime_ns
    return 0


class Work(NamedTuple):
    launch: str
    program: str
    """The command's first word."""
    command: str
    leaves: str
    """The command without the folders of its paths."""
    outline: str
    """The command without any path in a temporary folder."""
    verbatim: str
    folder: str
    environment: str
    input: str
    """All that DIR held at the start, or empty text for nothing."""
    first: dict[str, str]
    """Some of those files, each with its digest."""
    latest: dict[str, str | None]
    """The same files when this was noted."""
    output: str = ""
    """All that DIR held when the job finished."""
    strangers: int = 0
    """How many names, from the first on, belong to an earlier job with the same id."""
    submission: str = ""
    """What tells jobs with the same id apart, where the scheduler has such a thing."""

    @classmethod
    def of(cls, command: list[str], folder: Folder, launch: str, submission: str = "") -> Self:
        files = _files(folder)
        # A script puts each call's input in place just before it.
        newest = sorted(files, key=partial(_changed_at, folder), reverse=True)
        first = {path: files[path] for path in newest[:_FILES_FOLLOWED]}
        words = [_steady(word, folder) for word in command]
        settings = (f"{k}={v}" for k, v in sorted(os.environ.items()) if not _CHANGING.match(k))
        return cls(
            launch=_digest(launch),
            program=_digest(*words[:1]),
            command=_digest(*words),
            leaves=_digest(*(_FOLDERS.sub("/", word) for word in words)),
            outline=_digest(*(_TEMPORARY.sub("", word) for word in words)),
            verbatim=_digest(*command),
            folder=_digest(os.fsdecode(folder.path)),
            environment=_digest(_steady("\n".join(settings), folder)),
            input=_whole(files),
            first=first,
            latest=dict(first),
            submission=submission and _digest(submission),
        )

    @classmethod
    def parse(cls, text: str | bytes) -> Self | None:
        with suppress(ValueError, TypeError, KeyError):
            fields = json.loads(text)
            work = cls(**{name: fields[name] for name in cls._fields if name in fields})
            kinds = (type(work.first), type(work.latest), type(work.strangers))
            return work if kinds == (dict, dict, int) else None
        return None

    def text(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":"))

    def noted(self, folder: Folder, final: bool) -> Self:
        latest = {path: _sample(folder, path) for path in self.first}
        return self._replace(latest=latest, output=_whole(_files(folder)) if final else "")

    def shares_program_and_folder(self, other: Self) -> bool:
        return (self.program, self.folder) == (other.program, other.folder)

    def is_replaced_in(self, folder: Folder) -> bool:
        """Whether DIR has other content in a file that the job began with, and never changed."""
        return any(
            self.latest.get(path) == first and _sample(folder, path) not in (None, first)
            for path, first in self.first.items()
        )
