"""Standing between the product and the `os` module."""

import os
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

from ckptserver.system.disk import syncfs

NAMING = ("open", "mkdir", "rename", "symlink", "unlink", "rmdir")
WRITING = ("write", "pwrite", "pwritev", "ftruncate", "posix_fallocate", "sendfile")
LABELLING = ("chmod", "fchmod", "utime")
SYNCING = ("fsync", "fdatasync", "syncfs")
CHANGING = NAMING + WRITING + LABELLING + SYNCING
READING = ("read", "pread", "preadv", "listdir", "stat", "lstat", "fstat", "statvfs")
# `os` lacks these.
_IN_LIBC = {"syncfs": "_sync_file_system", "sync_file_range": "_raise_write_error"}


@contextmanager
def intercepted(names, hook):
    """Each call of one of these becomes `hook(name, call)`, where `call` is a partial."""

    def stand_in(name, real):
        return lambda *args, **options: hook(name, partial(real, *args, **options))

    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            module, function = (syncfs, _IN_LIBC[name]) if name in _IN_LIBC else (os, name)
            patch.setattr(module, function, stand_in(name, getattr(module, function)))
        yield


def changes_disk(name, call):
    return name != "open" or bool(call.args[1] & (os.O_CREAT | os.O_TRUNC))


def os_error(number):
    return OSError(number, os.strerror(number))


def open_files_in(folder):
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            found.append(os.readlink(link))
    return [os.path.relpath(path, folder) for path in found if path.startswith(str(folder))]
