"""The name that a local user's jobs are kept under."""

import ctypes
import errno
import os
import pwd
from contextlib import suppress

# The ways in which getpwuid_r(3) may say that there is no such user.
_NO_SUCH_USER = (0, errno.ENOENT, errno.ESRCH, errno.EBADF, errno.EPERM)
_BUFFER_BYTES = 64 << 10


def account_name(uid: int) -> str:
    """The number, for a user with no name. Raises OSError if the look-up itself fails.

    `pwd` does not tell those apart, and under another name a user would seem to have no jobs.
    """
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    # A `struct passwd` begins with the name.
    entry, found = (ctypes.c_char_p * 16)(), ctypes.c_void_p()
    buffer, size = ctypes.create_string_buffer(_BUFFER_BYTES), ctypes.c_size_t(_BUFFER_BYTES)
    code = ctypes.CDLL(None).getpwuid_r(
        ctypes.c_uint(uid), entry, buffer, size, ctypes.byref(found)
    )
    if found:
        return os.fsdecode(entry[0] or b"")
    if code not in _NO_SUCH_USER:
        raise OSError(code, os.strerror(code))
    # Some name services report a lack of descriptors as "no such user".
    os.close(os.open("/", os.O_RDONLY))
    return str(uid)
