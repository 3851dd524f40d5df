"""How a spool is laid out, made and locked. See docs/reference/spool-format.md."""

import fcntl
import hashlib
import os
import re
import threading
from functools import lru_cache

import structlog

from ...model.errors import CheckpointError
from ...model.fields import count, dump, load, required
from ...model.names import Job
from ...system.disk import durable

log = structlog.get_logger()

FORMAT_VERSION = 2
# A spool stays at this until it needs more, so that its site can go back to the first release.
_FIRST_FORMAT = 1

RECORD = "job.json"
HISTORY = "history"
MANIFEST = "manifest.jsonl"
FILES = "files"
PARTS = "parts"

_FOLDERS = ("jobs", "uploads", "trash", "ballast")
_PLAIN = re.compile(r"[A-Za-z0-9_@+=,][A-Za-z0-9_@+=,.-]{0,99}")
_HASHED = re.compile(r"[A-Za-z0-9_@+=,.-]{0,60}~[0-9a-f]{32}")
_NUMBER = re.compile(r"[0-9]{6}|[1-9][0-9]{6,18}")
_SCRATCH = re.compile(r"[0-9a-f]{32}")


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@lru_cache(4096)
def component(name: str) -> str:
    """One safe folder name: the name itself, or a readable prefix and a hash."""
    if _PLAIN.fullmatch(name):
        return name
    return re.sub(r"[^A-Za-z0-9_@+=,.-]|^[.-]", "_", name[:60]) + "~" + short_hash(name)


def is_component(name: str) -> bool:
    return bool(_PLAIN.fullmatch(name) or _HASHED.fullmatch(name))


def number_name(number: int) -> str:
    return f"{number:06d}"


@lru_cache(1 << 14)
def parse_number(name: str) -> int | None:
    return int(name) if _NUMBER.fullmatch(name) else None


def part_folder(checkpoint: str, part: int | None) -> str:
    return checkpoint if part is None else f"{checkpoint}/{PARTS}/{part}"


def scratch_names(folder: str) -> list[str]:
    """The daemon's own entries in `uploads/` or `trash/`. Anything else is left alone."""
    return [name for name in os.listdir(folder) if _SCRATCH.fullmatch(name)]


def new_format(version: int) -> bytes:
    """The FORMAT of a new spool or bucket."""
    return dump({"format": version, "store": os.urandom(16).hex()}) + b"\n"


def read_format(content: bytes, newest: int, root: str, in_bucket: bool = False) -> str:
    """The id of the store at `root`, from its FORMAT. A version after `newest` is refused."""
    try:
        fields = load(content)
        if (version := count(fields, "format")) <= newest:
            return required(fields, "store", str)
    except CheckpointError as error:
        kind, other = ("object", "prefix") if in_bucket else ("file", "folder")
        raise CheckpointError(
            f"{root}/FORMAT is not a ckptserver FORMAT {kind} ({error}); "
            f"put back the right one, or choose another {other}"
        ) from None
    raise CheckpointError(
        f"the {'store in' if in_bucket else 'spool'} {root} has format {version}, "
        f"and this ckptserver knows formats up to {newest}; upgrade ckptserver"
    )


class Layout:
    def __init__(self, root: str) -> None:
        self.root = os.path.abspath(root)
        self.jobs, self.uploads, self.trash, self.ballast = (
            f"{self.root}/{name}" for name in _FOLDERS
        )
        self.format = f"{self.root}/FORMAT"
        self.key = f"{self.root}/key"
        self.transfer_log = f"{self.root}/TransferLog"
        self.scrub_position = f"{self.root}/scrub.json"
        self.clock = f"{self.root}/clock.json"
        self.remote = f"{self.root}/REMOTE"
        self.cache = f"{self.root}/cache"
        self.pending = f"{self.root}/aside"
        self._raising = threading.Lock()
        self._raised = False

    def owner(self, owner: str) -> str:
        return f"{self.jobs}/{component(owner)}"

    def job(self, job: Job) -> str:
        return f"{self.owner(job.owner)}/{component(job.name)}"

    def claim(self, create: bool) -> tuple[int, str]:
        """Lock the spool, making it if need be. Returns the lock's descriptor and the store id."""
        if not os.path.exists(self.format):
            self._check_may_create(create)
            os.makedirs(self.root, 0o700, exist_ok=True)
        lock = os.open(f"{self.root}/lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            self._lock(lock)
            if not os.path.exists(self.format):
                durable.sync_path(self.root)
                durable.replace_file(self.format, new_format(_FIRST_FORMAT))
            store_id = read_format(durable.read_file(self.format), FORMAT_VERSION, self.root)
            self._check_jobs_remain()
            # Both syncs at every start, since an earlier daemon may have died before either.
            durable.sync_folder(self.root)
            for name in _FOLDERS:
                os.makedirs(f"{self.root}/{name}", 0o700, exist_ok=True)
            durable.sync_folder(self.root)
        except BaseException:
            os.close(lock)
            raise
        return lock, store_id

    def raise_format(self) -> None:
        """Once this returns, no daemon that knows only the first format opens the spool."""
        with self._raising:
            if self._raised:
                return
            fields = load(durable.read_file(self.format))
            if count(fields, "format") == FORMAT_VERSION:
                durable.sync_folder(self.root)  # an earlier try may have failed just there
            else:
                durable.replace_file(self.format, dump(fields | {"format": FORMAT_VERSION}) + b"\n")
                log.warning("format-raised", detail="0.1.0 can no longer serve this spool")
            self._raised = True

    def _check_jobs_remain(self) -> None:
        """With a new, empty `jobs/`, every job would be told that it has no checkpoint."""
        used = any(map(os.path.exists, (self.key, self.transfer_log)))
        if used and not os.path.isdir(self.jobs):
            raise CheckpointError(
                f"the spool {self.root} has lost its folder jobs/; put it back, "
                "or make an empty one if its checkpoints are gone for good"
            )

    def _check_may_create(self, create: bool) -> None:
        if not create:
            raise CheckpointError(
                f"{self.root} is not a spool (it has no FORMAT file); is its disk mounted?"
            )
        if taken := [name for name in _FOLDERS if os.path.lexists(f"{self.root}/{name}")]:
            raise CheckpointError(
                f"{self.root} holds {taken[0]}/ but no FORMAT file; "
                "put that file back, or choose an empty folder"
            )

    def _lock(self, fd: int) -> None:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(
                f"the spool {self.root} is in use by another ckptserver; stop that one first"
            ) from None
