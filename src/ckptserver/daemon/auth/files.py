"""What the key file and the certificate must both be."""

import errno
import os
import stat


def check_regular(path: str) -> None:
    """They are read again and again, and opening a FIFO would wait for a writer."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file")
