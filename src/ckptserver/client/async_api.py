"""The trio client: each operation of `Client`, run in a thread that cancellation stops.

The protocol is implemented once, and hashing and disk work stay off the event loop.
"""

import contextlib
import functools
import io
import math
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import trio

from .api import Client
from .config import StrPath
from .net.retry import check_cancelled
from .operations import Time
from .restore.checkpoint import Checkpoint
from .results import Stored
from .store.upload import Upload

P = ParamSpec("P")
T = TypeVar("T")
W = TypeVar("W")


async def _in_thread(work: Callable[[], T]) -> T:
    def cancellable() -> T:
        check_cancelled.set(trio.from_thread.check_cancelled)
        return work()

    # trio's shared limiter would let a few long transfers starve the program's other threads.
    return await trio.to_thread.run_sync(cancellable, limiter=trio.CapacityLimiter(math.inf))


def _in_trio(callback: Callable[[T], object] | None) -> Callable[[T], object] | None:
    return None if callback is None else lambda value: trio.from_thread.run_sync(callback, value)


@asynccontextmanager
async def _entered(
    make: Callable[[], AbstractContextManager[T]], wrap: Callable[[T], W]
) -> AsyncIterator[W]:
    stack = contextlib.ExitStack()
    inside = await _in_thread(lambda: stack.enter_context(make()))
    try:
        yield wrap(inside)
        await _in_thread(stack.close)
    except BaseException as error:
        with trio.CancelScope(shield=True):
            await _in_thread(functools.partial(stack.__exit__, type(error), error, None))
        raise


class AsyncFile:
    """A file of an upload or of a checkpoint."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file

    async def write(self, data: bytes | bytearray | memoryview) -> int:
        return await _in_thread(lambda: self._file.write(data))

    async def read(self, size: int = -1) -> bytes:
        return await _in_thread(lambda: self._file.read(size))

    async def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return await _in_thread(lambda: self._file.seek(offset, whence))

    async def tell(self) -> int:
        return await _in_thread(self._file.tell)


class AsyncUpload:
    """Like `Upload`."""

    def __init__(self, upload: Upload) -> None:
        self._upload = upload

    @property
    def result(self) -> Stored | None:
        return self._upload.result

    def open(
        self, name: StrPath, *, size: int | None = None
    ) -> AbstractAsyncContextManager[AsyncFile]:
        return _entered(lambda: self._upload.open(name, size=size), AsyncFile)


class AsyncCheckpoint:
    """Like `Checkpoint`."""

    def __init__(self, saved: Checkpoint) -> None:
        self._saved = saved
        self.job, self.number, self.label = saved.job, saved.number, saved.label
        self.meta, self.finished, self.names = saved.meta, saved.finished, saved.names
        self.parts = saved.parts

    def open(
        self, name: StrPath, *, part: int | None = None
    ) -> AbstractAsyncContextManager[AsyncFile]:
        return _entered(lambda: self._saved.open(name, part=part), AsyncFile)


def _bound(method: Callable[..., T], client: Client, args: Any, options: Any) -> Callable[[], T]:
    if "progress" in options:
        options["progress"] = _in_trio(options["progress"])
    return functools.partial(method, client, *args, **options)


def _call(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: "AsyncClient", /, *args: P.args, **options: P.kwargs) -> T:
        return await _in_thread(_bound(method, self._client, args, options))

    return call


def _block(
    method: Callable[Concatenate[Client, P], AbstractContextManager[T]], wrap: Callable[[T], W]
) -> Callable[Concatenate["AsyncClient", P], AbstractAsyncContextManager[W]]:
    @functools.wraps(method)
    def block(
        self: "AsyncClient", /, *args: P.args, **options: P.kwargs
    ) -> AbstractAsyncContextManager[W]:
        return _entered(_bound(method, self._client, args, options), wrap)

    return block


class AsyncClient:
    """`Client` for trio: the same calls, awaited, and `async with` for its blocks.

    Callbacks run in the calling task. A cancelled store may or may not have committed; a cancelled
    restore leaves its target as it was, or whole.
    """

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
        self._client = Client(
            server,
            token=token,
            token_file=token_file,
            ca_file=ca_file,
            timeout=timeout,
            on_warning=_in_trio(on_warning),
        )

    async def aclose(self) -> None:
        self._client.close()
        await trio.lowlevel.cancel_shielded_checkpoint()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    store = _call(Client.store)
    upload = _block(Client.upload, AsyncUpload)
    restore = _call(Client.restore)
    checkpoint = _block(Client.checkpoint, AsyncCheckpoint)
    list = _call(Client.list)
    history = _call(Client.history)
    jobs = _call(Client.jobs)
    verify = _call(Client.verify)
    reject = _call(Client.reject)
    remove = _call(Client.remove)
    remove_idle = _call(Client.remove_idle)
    start = _call(Client.start)
    finish = _call(Client.finish)
    status = _call(Client.status)
