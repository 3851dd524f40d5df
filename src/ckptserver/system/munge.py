"""MUNGE credentials, through libmunge. Importing this is slow, and needs no MUNGE."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from os import fsencode

_LIBRARY = "libmunge.so.2"
# From munge.h.
_OPT_SOCKET, _OPT_UID_RESTRICTION = 8, 9
_NO_MEMORY, _SOCKET, _TIMEOUT, _UNAUTHORIZED = 5, 6, 7, 18


class MungeError(Exception):
    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.passing = code in (_NO_MEMORY, _SOCKET, _TIMEOUT)
        """Whether munged gave no verdict."""
        self.for_another_user = code == _UNAUTHORIZED


@cache
def library() -> ctypes.CDLL:
    try:
        munge = ctypes.CDLL(_LIBRARY)
    except OSError:
        raise MungeError(f"{_LIBRARY} is not installed") from None
    munge.munge_ctx_create.restype = ctypes.c_void_p
    munge.munge_ctx_strerror.restype = munge.munge_strerror.restype = ctypes.c_char_p
    return munge


def _check(context: ctypes.c_void_p, code: int) -> None:
    if code:
        text = library().munge_ctx_strerror(context) or library().munge_strerror(code)
        raise MungeError(text.decode(errors="replace"), code)


@contextmanager
def _call(socket: str | None) -> Iterator[tuple[ctypes.c_void_p, ctypes.c_void_p]]:
    """A context, and a pointer for the result that the library allocates."""
    munge, result = library(), ctypes.c_void_p()
    if not (context := ctypes.c_void_p(munge.munge_ctx_create())):
        raise MungeError("out of memory", _NO_MEMORY)
    try:
        if socket is not None:
            _check(context, munge.munge_ctx_set(context, _OPT_SOCKET, fsencode(socket)))
        yield context, result
    finally:
        ctypes.CDLL(None).free(result)
        munge.munge_ctx_destroy(context)


def encode(payload: bytes, for_uid: int, socket: str | None) -> str:
    """Only `for_uid` can decode it, so it is of no use at a service of another user."""
    munge = library()
    with _call(socket) as (context, result):
        _check(context, munge.munge_ctx_set(context, _OPT_UID_RESTRICTION, ctypes.c_uint(for_uid)))
        _check(context, munge.munge_encode(ctypes.byref(result), context, payload, len(payload)))
        return ctypes.string_at(result).decode()


def decode(credential: str, socket: str | None) -> tuple[int, bytes]:
    """The uid that made it, and its payload."""
    length, uid = ctypes.c_int(), ctypes.c_uint()
    with _call(socket) as (context, result):
        outputs = map(ctypes.byref, (result, length, uid))
        text = credential.encode(errors="replace")
        _check(context, library().munge_decode(text, context, *outputs, None))
        return uid.value, ctypes.string_at(result, length.value) if result else b""
