"""The async client: each operation of `Client`, run in a thread that cancellation stops.

The protocol is implemented once, and hashing and disk work stay off the event loop.
"""

import contextlib
import functools
import io
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from .api import Client
from .config import StrPath
from .loops.threads import Threads
from .operations import Time
from .restore.checkpoint import Checkpoint
from .results import Stored
from .store.upload import Upload

P = ParamSpec("P")
T = TypeVar("T")
W = TypeVar("W")


@asynccontextmanager
async def _entered(
    threads: Threads, make: Callable[[], AbstractContextManager[T]], wrap: Callable[[Threads, T], W]
) -> AsyncIterator[W]:
    stack = contextlib.ExitStack()
    try:
        # Under asyncio this may be cancelled and yet have entered.
        yield wrap(threads, await threads.run(lambda: stack.enter_context(make())))
        await threads.run(stack.close)
    except BaseException as error:
        leave = functools.partial(stack.__exit__, type(error), error, None)
        await threads.run(leave, closing=True)
        raise


class AsyncFile:
    """A file of an upload or of a checkpoint."""

    def __init__(self, threads: Threads, file: io.BufferedIOBase) -> None:
        self._threads = threads
        self._file = file

    async def write(self, data: bytes | bytearray | memoryview) -> int:
        return await self._threads.run(lambda: self._file.write(data))

    async def read(self, size: int = -1) -> bytes:
        return await self._threads.run(lambda: self._file.read(size))

    async def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return await self._threads.run(lambda: self._file.seek(offset, whence))

    async def truncate(self, size: int | None = None) -> int:
        return await self._threads.run(lambda: self._file.truncate(size))

    async def tell(self) -> int:
        return await self._threads.run(self._file.tell)


class AsyncUpload:
    """Like `Upload`."""

    def __init__(self, threads: Threads, upload: Upload) -> None:
        self._threads = threads
        self._upload = upload

    @property
    def result(self) -> Stored | None:
        return self._upload.result

    async def wait(self, timeout: float | None = None) -> Stored:
        """Like `Upload.wait`. If it is cancelled, the save goes on."""
        return await self._threads.run(lambda: self._upload.wait(timeout))

    def open(
        self, name: StrPath, *, size: int | None = None
    ) -> AbstractAsyncContextManager[AsyncFile]:
        return _entered(self._threads, lambda: self._upload.open(name, size=size), AsyncFile)


class AsyncCheckpoint:
    """Like `Checkpoint`."""

    def __init__(self, threads: Threads, saved: Checkpoint) -> None:
        self._threads = threads
        self._saved = saved
        self.job, self.number, self.label = saved.job, saved.number, saved.label
        self.meta, self.finished, self.names = saved.meta, saved.finished, saved.names
        self.parts = saved.parts

    def open(
        self, name: StrPath, *, part: int | None = None
    ) -> AbstractAsyncContextManager[AsyncFile]:
        return _entered(self._threads, lambda: self._saved.open(name, part=part), AsyncFile)


def _bound(
    method: Callable[..., T], owner: "AsyncClient", args: Any, options: Any
) -> Callable[[], T]:
    if "progress" in options:
        options["progress"] = owner._threads.in_loop(options["progress"])
    return functools.partial(method, owner._client, *args, **options)


def _call(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: "AsyncClient", /, *args: P.args, **options: P.kwargs) -> T:
        return await self._threads.run(_bound(method, self, args, options))

    return call


def _block(
    method: Callable[Concatenate[Client, P], AbstractContextManager[T]],
    wrap: Callable[[Threads, T], W],
) -> Callable[Concatenate["AsyncClient", P], AbstractAsyncContextManager[W]]:
    @functools.wraps(method)
    def block(
        self: "AsyncClient", /, *args: P.args, **options: P.kwargs
    ) -> AbstractAsyncContextManager[W]:
        return _entered(self._threads, _bound(method, self, args, options), wrap)

    return block


class AsyncClient:
    """`Client` for asyncio and trio: the same calls, awaited, and `async with` for its blocks.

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
        self._threads = Threads()
        self._client = Client(
            server,
            token=token,
            token_file=token_file,
            ca_file=ca_file,
            timeout=timeout,
            on_warning=self._threads.in_loop(on_warning),
        )

    async def aclose(self) -> None:
        """Like `Client.close`. If it is cancelled, the background saves go on."""
        await self._threads.run(self._client.close, closing=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    store = _call(Client.store)
    upload = _block(Client.upload, AsyncUpload)
    restore = _call(Client.restore)
    checkpoint = _block(Client.checkpoint, AsyncCheckpoint)
    files = _call(Client.files)
    list = _call(Client.list)
    history = _call(Client.history)
    jobs = _call(Client.jobs)
    verify = _call(Client.verify)
    reject = _call(Client.reject)
    pin = _call(Client.pin)
    unpin = _call(Client.unpin)
    copy = _call(Client.copy)
    remove = _call(Client.remove)
    remove_idle = _call(Client.remove_idle)
    start = _call(Client.start)
    finish = _call(Client.finish)
    status = _call(Client.status)
    token = _call(Client.token)
    transfers = _call(Client.transfers)
    cancel = _call(Client.cancel)
