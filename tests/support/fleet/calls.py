"""Faults of an NFS client and of a dying server, injected into this process's system calls."""

import errno
import os
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

CHANGES = ("mkdir", "rmdir", "unlink", "rename", "link")
_CALLS = (*CHANGES, "open", "lstat", "scandir", "write", "fsync")


def _path(name, dir_fd=None):
    if isinstance(name, int):
        return os.readlink(f"/proc/self/fd/{name}")
    return os.path.normpath(os.path.join(_path(dir_fd) if dir_fd else "", os.fsdecode(name)))


@contextmanager
def intercepted(root, around):
    """`around(call, name, paths, changes)` makes each call that is about something in `root`."""

    def wrap(name, real):
        def wrapper(*arguments, **options):
            if name in ("rename", "link"):
                fds = options.get("src_dir_fd"), options.get("dst_dir_fd")
                paths = list(map(_path, arguments, fds))
            else:
                paths = [_path(arguments[0], options.get("dir_fd"))]
            if not f"{paths[0]}/".startswith(f"{root}/"):
                return real(*arguments, **options)
            changes = name in CHANGES or (name == "open" and bool(arguments[1] & os.O_CREAT))
            return around(lambda: real(*arguments, **options), name, paths, changes)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for name in _CALLS:
            patch.setattr(os, name, wrap(name, getattr(os, name)))
        yield


class Caches:
    """A folder's listing and its missing names stay cached until this client changes the folder."""

    def __init__(self):
        self._missing, self._listings = set(), {}

    def __call__(self, call, name, paths, changes):
        made = paths[-1] if changes and name not in ("unlink", "rmdir") else None
        for path in paths:
            looked_up = os.path.dirname(path) if path == made else path
            if any(f"{looked_up}/".startswith(f"{each}/") for each in self._missing):
                raise FileNotFoundError(errno.ENOENT, "cached", path)
        if name == "scandir":
            entries = [(each.name, each.is_dir()) for each in call()]
            return [
                SimpleNamespace(name=name, is_dir=lambda answer=answer, **_: answer)
                for name, answer in self._listings.setdefault(paths[0], entries)
            ]
        try:
            result = call()
        except FileNotFoundError:
            path = paths[0]
            while not os.path.exists(os.path.dirname(path)):
                path = os.path.dirname(path)
            self._missing.add(path)
            raise
        for folder in map(os.path.dirname, paths if changes else ()):
            self._listings.pop(folder, None)
            self._missing = {each for each in self._missing if os.path.dirname(each) != folder}
        return result


class Nth:
    """Lets `fault(call, name)` make the call with this index, and with `onwards` all after it."""

    def __init__(self, index, fault, onwards=False):
        self._left, self._fault, self._onwards = index, fault, onwards
        self.struck = False

    def __call__(self, call, name, paths, changes):
        self._left -= 1
        if self._left == -1 or (self._onwards and self.struck):
            self.struck = True
            return self._fault(call, name)
        return call()


def resent(call, name):
    """The reply is lost, and the file server gets the request again."""
    if name in CHANGES:
        call()
    return call()


def stale(call, name):
    raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))


class Killed(BaseException):
    pass


def killed(call, name):
    raise Killed
