"""Asking the kernel whether part of a file is in the page cache, without reading it."""

import ctypes
import mmap

_libc = ctypes.CDLL(None)
_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)


def is_cached(fd: int, offset: int, length: int) -> bool:
    """Whether most of it is. False where the kernel will not say."""
    skip = offset % mmap.PAGESIZE
    pages = ctypes.create_string_buffer(-(-(skip + length) // mmap.PAGESIZE))
    try:
        # The mapping is never touched, so a file that shrinks cannot raise SIGBUS.
        with mmap.mmap(fd, skip + length, access=mmap.ACCESS_COPY, offset=offset - skip) as area:
            address = ctypes.addressof(ctypes.c_char.from_buffer(area))
            failed = _libc.mincore(address, len(area), pages)
    except (OSError, ValueError):
        return False
    return not failed and pages.raw.count(0) * 2 < len(pages)
