"""What holds for every upload, whether its files go straight to the server or first to memory."""

import io
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Self, TypeVar

from ...model import paths
from ...model.errors import CheckpointError, Invalid, failure
from ...model.fields import check_number
from ...model.tree import FILE, FOLDER, Entry, TreeRules
from ...protocol.requests import Store
from ..config import StrPath
from ..net.retry import RetryPolicy
from ..operations import Operations
from ..results import Stored
from .saves import JobSaves

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

T = TypeVar("T")


class Upload(ABC):
    """A checkpoint that is written file by file. It commits if its `with` block ends cleanly.

    Once it is durable, `result` says what was stored.
    """

    def __init__(self, ops: Operations, request: Store, policy: RetryPolicy, pack: bool) -> None:
        self.result: Stored | None = None
        self._ops, self._request, self._policy, self._pack = ops, request, policy, pack
        self._saves = JobSaves(ops.config, request.job)
        self._rules = TreeRules()
        self._open_files: list[UploadFile] = []
        self._failure: CheckpointError | None = Invalid("use an upload inside its `with` block")
        self._cause: CheckpointError | None = None
        self._entered = self._ended = False

    def __enter__(self) -> Self:
        if self._entered:
            raise Invalid("an upload can be used only once")
        self._entered, self._failure = True, None
        self._guarded(self._begin)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._fail(error)
            self._ended = True
            # torch.save and its kind wrap our error in one of their own, which hides its type.
            if self._cause and isinstance(error, Exception) and error is not self._cause:
                raise self._cause
            return
        try:
            earlier = self._guarded(self._close)
        finally:
            self._ended = True
        if earlier is not None:
            raise earlier

    def _close(self) -> CheckpointError | None:
        for file in self._open_files:
            # A wrapper around it, such as a text or gzip file, may still hold its end.
            raise Invalid(f"nothing was stored: close {file.name} before the upload")
        return self._commit()

    def open(self, name: StrPath, *, size: int | None = None) -> io.BufferedIOBase:
        """A new file to write bytes to. `size`, if given, is checked."""
        self._check()
        path, now = paths.check_path(os.fsencode(name)), time.time_ns()
        check_number("size", size)
        folders = [each for each in paths.lineage(paths.parent(path)) if each not in self._rules]
        entries = [Entry(FOLDER, each, 0o755, now) for each in reversed(folders)]
        entries.append(Entry(FILE, path, 0o644, now, size or 0, open_ended=size is None))
        self._open_files.append(file := self._open(entries))
        return file

    def wait(self, timeout: float | None = None) -> Stored:
        """After the `with` block: return when the checkpoint is durable, or raise why it is not.

        After `timeout` seconds it raises TimeoutError, and the save goes on.
        """
        if self.result is None:
            raise self._failure or Invalid("wait for an upload after its `with` block")
        return self.result

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _open(self, entries: list[Entry]) -> "UploadFile":
        """The last entry is the file, and the others are its new folders."""

    @abstractmethod
    def _commit(self) -> CheckpointError | None:
        """Gives the error of an earlier background save, if nobody has heard of it."""

    @abstractmethod
    def _abandon(self, error: BaseException) -> None: ...

    def _check(self) -> None:
        if self._ended:
            raise Invalid("this upload has ended")
        if self._failure is not None:
            raise self._failure

    def _guarded(self, step: Callable[[], T]) -> T:
        """After one failure nothing may commit, even if the caller swallows the exception."""
        self._check()
        try:
            return step()
        except BaseException as error:
            self._fail(error)
            raise

    def _fail(self, error: BaseException) -> None:
        if self._failure is None and not self._ended:
            self._cause = error if isinstance(error, CheckpointError) else None
            broke = CheckpointError(f"nothing was stored, since writing a file failed: {error!r}")
            self._failure = self._cause or broke
            self._abandon(error)

    def _note_stored(self, stored: Stored) -> None:
        self.result = stored
        if not stored.bytes and self._request.part is None:  # one rank may well have nothing
            which = f"checkpoint {stored.number} of {stored.job}"
            self._ops.warn(f"no data was written, so {which} is empty")


def wrong_size(what: str, announced: int | None, came: object) -> CheckpointError:
    message = f"{what} was announced as {announced} bytes, but {came} came, so nothing was stored"
    return failure("bad-size", message)


class UploadFile(io.BufferedIOBase):
    def __init__(self, upload: Upload, entry: Entry) -> None:
        self.name = paths.shown(entry.path)
        self._upload = upload
        self._announced = None if entry.open_ended else entry.size
        self._position = self._size = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: "ReadableBuffer", /) -> int:
        self._check_open()
        view = memoryview(data)
        view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())

        def write() -> None:
            if self._announced is not None and self._position + len(view) > self._announced:
                raise wrong_size(self.name, self._announced, "more")
            self._write(view)

        self._upload._guarded(write)
        return len(view)

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("I/O on a closed file")

    def _write(self, rest: memoryview) -> None:
        raise NotImplementedError

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        self._upload._open_files.remove(self)
        if self._upload._failure is None:
            self._upload._guarded(self._end)

    def _end(self) -> None:
        if self._announced not in (None, self._size):
            raise wrong_size(self.name, self._announced, self._size)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._upload._fail(error)
        self.close()

    def __del__(self) -> None:
        """Unlike other files, this one is not closed by the collector: that would store it."""
