"""An upload whose files are copied to memory, and sent while the program goes on."""

import os
import threading
from contextvars import Context

from ...model.errors import CheckpointError, Invalid
from ...model.tree import Entry
from ...protocol.requests import Store
from ..net.retry import OnProgress
from ..operations import Operations, Time
from ..results import Progress, Stored
from .memory import BlockStock, MemoryFile
from .saves import Save, set_exit_status, wait_for_room
from .sources import Sendable, Source
from .upload import Upload, UploadFile, wrong_size

# A save that names no run joins the one that is current when the server first answers. The loop
# waits this long for that, so that the save cannot slip into a run that starts afterwards.
_RUN_SECONDS = 0.25


class BackgroundUpload(Upload):
    def __init__(
        self,
        ops: Operations,
        request: Store,
        deadline: Time | None,
        progress: OnProgress | None,
        pack: bool,
        stock: BlockStock,
    ) -> None:
        self._begun = begun = threading.Event()

        def on_progress(report: Progress) -> None:
            begun.set()
            if progress is not None:
                progress(report)

        super().__init__(ops, request, ops.policy(deadline, on_progress), pack)
        self._stock = stock
        self._sources: list[Sendable] = []
        self._save: Save | None = None
        self._pid = os.getpid()

    def _begin(self) -> None:
        self._saves.wait(self._policy.check)
        wait_for_room(self._policy.check)

    def _open(self, entries: list[Entry]) -> UploadFile:
        file = MemoryFile(self, entries[-1], self._stock)
        sources: list[Sendable] = [*(Source(each, b"") for each in entries[:-1]), file]
        for source in sources:
            self._rules.add(source.entry)
            self._sources.append(source)
        return file

    def _commit(self) -> CheckpointError | None:
        self._check_process()
        request, size = self._request, sum(each.entry.size for each in self._sources)
        if request.size not in (None, size):
            raise wrong_size("the upload", request.size, size)
        self._save = save = Save(self._ops.config, request.job, request.label)
        if not threading.main_thread().is_alive():  # as in atexit, when nothing would wait for it
            self._send(save)
            if error := self._saves.unheard():
                set_exit_status(error.exit_status)
            return error
        try:
            # A daemon, since the wait at the interpreter's exit is the one that reports errors.
            threading.Thread(target=Context().run, args=[self._send, save], daemon=True).start()
        except RuntimeError as no_thread:
            save.end(no_thread, self._ops.warn)
        if request.run is None:
            self._begun.wait(_RUN_SECONDS)
        return self._saves.unheard("a later one is under way", besides=save)

    def _send(self, save: Save) -> None:
        failed = None
        try:
            save.wait_for_turn()
            # With `on_sent`, even a small store has the server's `ready` before it moves.
            self._note_stored(
                self._ops.store(
                    self._request, self._sources, self._policy, self._pack, lambda _: None
                )
            )
        except BaseException as error:
            failed = error
        self._begun.set()
        self._release()
        save.end(failed, self._ops.warn)

    def wait(self, timeout: float | None = None) -> Stored:
        if (save := self._save) is not None:
            self._check_process()
            save.wait(timeout=timeout)
            if save.error is not None:
                save.heard = True
                raise save.error
        return super().wait()

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise Invalid("this was opened before a fork; open it again in the child process")

    def _abandon(self, error: BaseException) -> None:
        if self._save is None:
            self._release()

    def _release(self) -> None:
        sources, self._sources = self._sources, []
        for source in reversed(sources):
            if isinstance(source, MemoryFile):
                source.release()
