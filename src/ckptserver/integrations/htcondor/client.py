"""The client, with the calls that only the plug-ins need."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence

from ...client.api import Client
from ...client.net.call import ask
from ...client.restore.folder import restore_into
from ...client.restore.receiver import Receiver
from ...client.results import Stored
from ...client.store.files import store_sources
from ...client.store.sources import Source, scan
from ...model import paths
from ...model.errors import CheckpointError, local_failure
from ...model.tree import FILE, FOLDER, Entry

NO_SUCH_FILE = "no-such-file"


class PluginClient(Client):
    def limit_timeout(self, seconds: float) -> None:
        config = self._servers.config
        self._servers.config = config._replace(timeout=min(config.timeout, seconds))

    def retain(
        self,
        job: str,
        sources: list[Source],
        label: str | None = None,
        meta: Mapping[str, str] | None = None,
        run: int | None = None,
    ) -> Stored:
        """Store a checkpoint that is exempt from --keep."""
        sender = self._sender(job, label, meta, run, require=(), compress=False, delta=True)
        sender.request["retain"] = True
        return store_sources(self._servers, sender, sources, self._policy(None, None))

    def remove_empty(self, job: str) -> None:
        ask(self._servers, {"type": "remove_empty", "job": job})

    def fetch(self, job: str, number: int | None, files: Sequence[tuple[bytes, bytes]]) -> int:
        """Bring each path of one checkpoint to its local name, once all are here and checked.

        Returns the checkpoint's number.
        """
        request = {"type": "restore", "job": job, "number": number}

        def open_receiver() -> Receiver:
            receiver = Receiver(self._servers, request, self._policy(None, None), pack=False)
            try:
                receiver.open()
                receiver.entries = _only(receiver, [path for path, _ in files])
            except BaseException as error:
                receiver.line.end(error)
                raise
            return receiver

        try:
            with tempfile.TemporaryDirectory(prefix=".ckpt-download-", dir=".") as staged:
                restored = restore_into(staged, open_receiver, on_stray=None, fall_back=False)
                _hand_over(os.fsencode(staged), files)
        except OSError as error:
            raise local_failure("write", error.filename2 or error.filename or ".", error) from None
        return restored.number


def _folders_above(path: bytes) -> Iterator[bytes]:
    while path := paths.parent(path):
        yield path


def describe(files: Mapping[bytes, bytes]) -> list[Source]:
    """The sources of a checkpoint, from the local name of each of its paths."""
    found: dict[bytes, Source] = {}
    for path, local in sorted(files.items()):
        # HTCondor hashes what a link points to, and expects that back.
        real = os.path.realpath(local)
        # Among a job's outputs, HTCondor 23.9 names folders too. Their files follow, and win.
        for source in scan([real], warn=lambda _: None):
            _, slash, below = source.entry.path.partition(b"/")
            entry = source.entry._replace(path=path + slash + below)
            found[entry.path] = source._replace(entry=entry)
        for folder in _folders_above(path):
            above = Entry(FOLDER, folder, 0o700, found[path].entry.mtime_ns)
            found.setdefault(folder, Source(above, b""))
    return [found[path] for path in sorted(found)]


def _only(receiver: Receiver, wanted: list[bytes]) -> list[Entry]:
    files = {entry.path: entry for entry in receiver.entries if entry.kind == FILE}
    for path in wanted:
        if path not in files:
            info = receiver.info
            text = f"checkpoint {info.number} of {info.job} has no file {paths.shown(path)}"
            raise CheckpointError(text, NO_SUCH_FILE)
    folders = {folder for path in wanted for folder in _folders_above(path)}
    return [
        *(Entry(FOLDER, folder, 0o700, 0) for folder in sorted(folders)),
        *map(files.__getitem__, dict.fromkeys(wanted)),
    ]


def _hand_over(staged: bytes, files: Sequence[tuple[bytes, bytes]]) -> None:
    moved: dict[bytes, bytes] = {}
    for path, local in files:
        os.makedirs(os.path.dirname(local) or b".", exist_ok=True)
        if path not in moved:
            os.replace(os.path.join(staged, path), local)
            moved[path] = local
        elif moved[path] != local:
            shutil.copy2(moved[path], local)
