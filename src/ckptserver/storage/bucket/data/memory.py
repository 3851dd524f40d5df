"""Packs pass through memory, and must not stay there."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE = 2 << 20


def unmap_packs_when_freed() -> None:
    """Left to itself, glibc keeps the room of a few packs for each thread that has held one."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGE)
        mallopt(_M_TRIM_THRESHOLD, _LARGE)
