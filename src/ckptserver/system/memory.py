"""Giving freed memory back to the system."""

import ctypes
import gc


def give_back_memory() -> None:
    gc.collect()
    # glibc keeps what is freed in the middle of its heap. Other C libraries have no such call.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
