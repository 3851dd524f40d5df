"""The file system: its paths, and fsspec's calls.

fsspec and its users take an OSError for "does not exist". So only that answer becomes one, and
every other failure stays a CheckpointError.
"""

import errno
import io
import os
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from typing import Any, NamedTuple, NoReturn

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path

from ...client.config import StrPath, load_config
from ...client.operations import Operations, Time
from ...model.errors import Invalid, NotFound
from ...model.names import check_pin, plural
from ...model.tree import FILE, FOLDER
from .tree import Node, Tree, not_found
from .view import LATEST, Choices, Snapshot, View

Info = dict[str, Any]

_URL = re.compile(r"(?i)(ckpts?)://([^/]*)")
_END_OF_JOB = "/-/"


class _Found(NamedTuple):
    snapshot: Snapshot
    tree: Tree
    node: Node


def _folder(path: str, **more: object) -> Info:
    return {"name": path, "size": 0, "type": "directory", **more}


def _described(path: str, snapshot: Snapshot, node: Node) -> Info:
    entry, kind = node.entry, "directory" if node.entry.kind == FOLDER else "file"
    facts = {"mode": entry.mode, "mtime": entry.mtime_ns / 1e9, "number": snapshot.info.number}
    return {"name": path, "size": entry.size, "type": kind, **facts}


def _may_name_a_checkpoint(name: str) -> bool:
    try:
        return bool(re.fullmatch(f"{LATEST}|[0-9]{{1,18}}", name) or check_pin(name))
    except Invalid:
        return False


@contextmanager
def _absence_of(path: str) -> Iterator[None]:
    try:
        yield
    except NotFound as error:
        raise not_found(path, error) from None


class _File(io.BufferedReader):
    """It keeps its checkpoint open on the server, and its file system alive."""

    def __init__(self, fs: "CkptFileSystem", path: str, snapshot: Snapshot, node: Node) -> None:
        self._held = ExitStack()
        with ExitStack() as held:
            reader = held.enter_context(snapshot.hold.reader())
            super().__init__(reader.open(os.fsdecode(node.entry.path), part=node.part).detach())
            self._held = held.pop_all()
        self.fs, self.path, self.size = fs, path, node.entry.size
        self.details = _described(path, snapshot, node)

    def close(self) -> None:
        with self._held:
            super().close()


class CkptFileSystem(AbstractFileSystem):
    """Paths are `OWNER/NAME/-/CHECKPOINT/FILE`, with `latest`, a number or a pin as CHECKPOINT.

    An object keeps to the checkpoint that a name first meant, until `invalidate_cache`. What is
    not given comes from the environment, as for `ckptserver.Client`.
    """

    protocol = "ckpt"
    # A shared object would give a later `fsspec.open` the `latest` of an earlier one.
    cachable = False

    def __init__(
        self,
        server: str | None = None,
        *,
        token: str | None = None,
        token_file: StrPath | None = None,
        ca_file: StrPath | None = None,
        timeout: Time | None = None,
        on_warning: Callable[[str], object] | None = None,
    ) -> None:
        super().__init__()
        config = load_config(server, token, token_file, ca_file, timeout)
        if self.protocol == "ckpts":
            config = config._replace(endpoints=[e._replace(tls=True) for e in config.endpoints])
        self._servers = ",".join(map(str, config.endpoints)) if server else ""
        self._view = View(Operations(config, on_warning))
        weakref.finalize(self, self._view.close)

    def __reduce__(self) -> tuple[object, ...]:
        """A worker process reads the same checkpoints as its parent."""
        return *super().__reduce__(), dict(self._view.choices)

    def __setstate__(self, choices: Choices) -> None:
        self._view.choices = choices

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [*map(cls._strip_protocol, path)]
        url = _URL.match(text := stringify_path(path))
        return text[url.end() if url else 0 :].strip("/")

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, str]:
        return {"server": url[2]} if (url := _URL.match(path)) and url[2] else {}

    def unstrip_protocol(self, name: str) -> str:
        return name if _URL.match(name) else f"{self.protocol}://{self._servers}/{name.lstrip('/')}"

    def invalidate_cache(self, path: str | None = None) -> None:
        """Let `latest` and the pins mean what they mean now."""
        self._view.forget()

    def _find(self, path: str) -> _Found:
        job, _, rest = path.partition(_END_OF_JOB)
        which, _, inside = rest.partition("/")
        name, colon, part = which.partition(":")
        if not _may_name_a_checkpoint(name) or (colon and not re.fullmatch("[0-9]{1,9}", part)):
            raise not_found(path, f"after /-/ comes {LATEST}, a number or a pin, and not {which!r}")
        with _absence_of(path):
            snapshot = self._view.snapshot(job, name)
        info = snapshot.info
        checkpoint = f"checkpoint {info.number} of {info.job}"
        if colon and int(part) >= (info.parts or 0):
            raise not_found(path, f"{checkpoint} has {plural(info.parts or 0, 'part')}")
        tree = snapshot.tree(int(part) if colon else None)
        if (node := tree.find(os.fsencode(inside))) is None:
            raise not_found(path, f"{checkpoint} has no such file")
        return _Found(snapshot, tree, node)

    def _above(self, path: str) -> list[Info]:
        """What lies in a folder above the checkpoints."""
        if path.endswith("/-"):
            with _absence_of(path):
                names = self._view.names(path.removesuffix("/-"))
            return [
                _folder(f"{path}/{name}", number=each.number, mtime=each.time, parts=each.parts)
                for name, each in sorted(names.items())
            ]
        prefix = f"{path}/".lstrip("/")
        # A walk asks for the jobs again at each owner, but not at each job.
        for afresh in ("/" not in path, True):
            folders = (f"{job}/-" for job in self._view.jobs(afresh))
            steps = {f[len(prefix) :].partition("/")[0] for f in folders if f.startswith(prefix)}
            if steps or not path:
                return [_folder(prefix + step) for step in sorted(steps) if step]
        raise not_found(path, f"there is no such job; a file is at JOB/-/{LATEST}/FILE")

    def ls(self, path: str, detail: bool = True, **kwargs: object) -> list[Info] | list[str]:
        if _END_OF_JOB not in (path := self._strip_protocol(path)):
            listed = self._above(path)
        else:
            snapshot, tree, node = self._find(path)
            children = ((f"{path}/{os.fsdecode(name)}", n) for name, n in tree.children(node))
            nodes = children if node.entry.kind == FOLDER else [(path, node)]
            listed = [_described(name, snapshot, each) for name, each in nodes]
        return listed if detail else [each["name"] for each in listed]

    def info(self, path: str, **kwargs: object) -> Info:
        if _END_OF_JOB not in (path := self._strip_protocol(path)):
            self._above(path)
            return _folder(path)
        snapshot, _, node = self._find(path)
        return _described(path, snapshot, node)

    def _type(self, path: str) -> str | None:
        try:
            return str(self.info(path)["type"])
        except FileNotFoundError:
            return None

    # fsspec's own versions of these two answer False to any error.
    def exists(self, path: str, **kwargs: object) -> bool:
        return self._type(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path).get("mtime") or 0, UTC)

    def _open(self, path: str, mode: str = "rb", **kwargs: object) -> _File:
        if mode != "rb":
            self._refuse(path)
        if _END_OF_JOB in path:
            snapshot, _, node = self._find(path)
            if node.rival is not None:
                raise Invalid(
                    f"parts {node.part} and {node.rival} differ at {path}; name one after the "
                    f"checkpoint, as in /-/{snapshot.info.number}:{node.part}/"
                )
            if node.entry.kind == FILE:
                return _File(self, path, snapshot, node)
        self.info(path)
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **kwargs: object
    ) -> bytes:
        with self._open(self._strip_protocol(path)) as file:
            start, end, _ = slice(start, end).indices(file.size)
            file.seek(start)
            return file.read(max(end - start, 0))

    def _refuse(self, path: object = None, *more: object, **kwargs: object) -> NoReturn:
        why = "ckpt:// is read-only; store with `ckpt store` or ckptserver.Client"
        raise OSError(errno.EROFS, why, path)

    mkdir = makedirs = rmdir = rm = rm_file = mv = cp_file = copy = put = put_file = _refuse


class CkptsFileSystem(CkptFileSystem):
    """The same over TLS."""

    protocol = "ckpts"
