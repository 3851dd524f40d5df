"""The arithmetic of `seek`, for the files that the client hands out."""

import errno
import io
import os


def sought(offset: int, whence: int, position: int, size: int) -> int:
    if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
        raise io.UnsupportedOperation("seek from the start, the position or the end")
    if (target := offset + (0, position, size)[whence]) < 0:
        raise OSError(errno.EINVAL, "seek before the start of the file")
    return target
