"""One job's dealings with the server, and how long it has gone without progress."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise

from ..client.net.retry import OnProgress
from ..client.operations import Operations, restore_request, store_request
from ..client.requirements import compare_platforms, parse_requirements
from ..client.restore.folder import restore_into
from ..client.restore.install import OnReplace, OnStray
from ..client.results import CheckpointInfo, Restored, Run, RunInfo, Stored
from ..client.store.sources import Source
from ..model import limits, paths
from ..model.errors import CheckpointError, Finished, Invalid, NotFound, Superseded
from ..model.names import check_pairs
from ..model.runs.copies import FINAL, OF_RESULTS
from ..model.runs.progress import Content, last_progress, progress_note
from ..model.tree import Entry
from ..protocol.requests import History
from .images.mark import check_checkpoint
from .naming import origin
from .naming.namer import Namer
from .notes import DOUBT, SAVED, saved_path, spare
from .options import RunOptions
from .overdue.saves import Saves
from .seed import Seed
from .workdir import links
from .workdir.folder import Folder
from .workdir.junk import is_repeat, looks_same

_ABOUT_THE_START = ("CKPT_RESUMED", "CKPT_SAVED", "CKPT_FROM_RESULTS")


class JobProgress:
    run: Run

    def __init__(self, ops: Operations, options: RunOptions, namer: Namer) -> None:
        self._ops = ops
        self._namer = namer
        self.options = options
        self._content = Content()
        self.entries: dict[bytes, Entry] = {}
        """Those of the newest checkpoint."""
        self._progress_run = 0
        self.newest: int | None = None
        self._notes: dict[str, str] = {}
        self._may_have_spares = bool(options.watch_closed)
        self.stored: Stored | None = None
        self.saves = Saves()
        self.advances = 0
        """How many stores have had something new."""
        self.repeats = 0
        """How many stores in a row have had nothing new."""

    @property
    def idle_runs(self) -> int:
        """How many runs in a row, this one too, have stored nothing new."""
        return self.run.number - self._progress_run

    def discount_earlier_runs(self) -> None:
        """Run numbers go on past a removal, a reopening or a rejection, which each begin anew."""
        if self.idle_runs > 1:
            with suppress(CheckpointError):
                runs = self._ops.results(RunInfo, History(job=self.options.job))
                for earlier, later in pairwise(runs):
                    had = max([earlier.resumed_from or 0, *earlier.checkpoints])
                    closed = earlier.ending in ("finished", "removed", "expired")
                    if closed or had > (self.newest or 0):
                        self._progress_run = max(self._progress_run, later.run - 1)

    def start(self) -> Run:
        """Raises Finished."""
        os.environ.pop("CKPT_RUN", None)
        while not hasattr(self, "run"):
            job, after = self._namer.choose()
            self.options = self.options._replace(job=job)
            if after is None:
                with suppress(NotFound):
                    self._consider_newest()
            if self.options.source and self._is_new():
                self._seed().check()
            try:
                self.run = self._ops.start(
                    job, reopen=self.options.reopen, after=after, keep=self.options.keep
                )
            except (Superseded, Finished):
                if after is None:
                    raise
        if self.run.resume_from is None and self.options.source:
            self.run.resume_from = self._seed().plant(self.run, self._seed_notes())
            self._progress_run = self.run.number
        self.newest = self.run.resume_from
        if self.newest is None:
            self._namer.check_released_name(self.options.job)
        os.environ.update(CKPT_JOB=self.run.job, CKPT_RUN=str(self.run.number))
        origin.export()
        return self.run

    def _is_new(self) -> bool:
        try:
            self._ops.list(self.options.job)
        except NotFound:
            return True
        return False

    def _seed(self) -> Seed:
        return Seed(self._ops, self.options, self._check_resumable)

    def _consider_newest(self) -> None:
        options, ops = self.options, self._ops
        for newest in [each for each in ops.list(options.job) if each.state == "good"][-1:]:
            if FINAL in newest.meta and not options.reopen:
                self._namer.check_results(options.job, newest)
                # A run that died between storing its results and saying so must not be repeated.
                with suppress(Superseded):  # the job has been reopened since
                    ops.finish(options.job, run=newest.run)
            else:
                # Before the start, which would fence a healthy run for one that cannot resume.
                self._check_resumable(newest)

    def _check_resumable(self, checkpoint: CheckpointInfo) -> None:
        options = self.options
        compare_platforms(checkpoint, parse_requirements(options.require), options.force)
        check_checkpoint(options.image, checkpoint)
        if checkpoint.parts:
            raise Invalid(
                f"checkpoint {checkpoint.number} of {checkpoint.job} is in parts, which its "
                "program must restore for itself; leave out --dir"
            )

    def _seed_notes(self) -> dict[str, str]:
        """So that a requeue finds the job by its copy too."""
        return self._namer.note({})

    def restore(
        self, folder: Folder, on_stray: OnStray | None, on_replace: OnReplace, force: bool
    ) -> Restored:
        options, ops = self.options, self._ops

        def select(info: CheckpointInfo, entries: list[Entry]) -> list[Entry]:
            entries = [each for each in entries if not folder.leaves_alone(each.path)]
            entries = links.moved_to(folder.path, entries, info.meta)
            self.entries = {each.path: each for each in entries}
            self._content = Content.of(entries, options.append_only.cover)
            self._progress_run = last_progress(
                info.meta, info.run or 0, lambda _, before: not self._content.is_past(before)
            )
            return folder.without_local(entries, options.prefer_local)

        request = restore_request(options.job)
        opener = ops.opener(request, ops.policy(), options.require, force, options.compress, select)
        restored = restore_into(
            os.fsdecode(folder.path), opener, ops.warn, on_stray, True, on_replace
        )
        self.newest, self._notes = restored.number, dict(restored.meta)
        return restored

    def program_env(self) -> dict[str, str]:
        """For the program's next start."""
        env = {key: text for key, text in os.environ.items() if key not in _ABOUT_THE_START}
        if self.newest is not None:
            env["CKPT_RESUMED"] = str(self.newest)
            if OF_RESULTS in self._notes:
                env["CKPT_FROM_RESULTS"] = "1"
            if (saved := saved_path(self._notes)) is not None and (
                not saved or saved in self.entries
            ):
                folder = os.path.realpath(self.options.folder)
                env["CKPT_SAVED"] = os.path.normpath(os.path.join(folder, os.fsdecode(saved)))
        return env

    def _with_notes(self, meta: Mapping[str, str], sources: Sequence[Source]) -> dict[str, str]:
        """A checkpoint that names no save inherits one, and the doubt while that is unchanged."""
        entries, noted = {each.entry.path: each.entry for each in sources}, dict(meta)
        saved = saved_path(meta if SAVED in meta else self._notes)
        if saved and saved not in entries:
            location = os.path.join(self.options.folder, os.fsdecode(saved))
            if noted.pop(SAVED, None) and os.path.lexists(location):
                self.options.warn(
                    f"{paths.shown(saved)} is not in the checkpoint, so CKPT_SAVED will be unset; "
                    "name a file that is not under --exclude"
                )
        elif saved is not None and SAVED not in meta:
            noted |= {key: self._notes[key] for key in (SAVED, OF_RESULTS) if key in self._notes}
            if saved and DOUBT in self._notes and looks_same(entries[saved], self.entries):
                noted[DOUBT] = self._notes[DOUBT]
        return noted

    def _remove_spares(self) -> None:
        """What fails here is tried again after the next store."""
        with suppress(CheckpointError):
            listed = self._ops.list(self.options.job)
            for number in spare([each for each in listed if each.number <= (self.newest or 0)]):
                if not any(each.pins for each in listed if each.number == number):
                    self._ops.remove(self.options.job, number)
            self._may_have_spares = DOUBT in self._notes

    def stored_already(self, sources: Sequence[Source]) -> Stored | None:
        """This run's last store, if it holds just this and is still the job's newest."""
        if self.stored and is_repeat(sources, self.entries):
            with suppress(NotFound):
                listed = self._ops.list(self.options.job)
                if [each.number for each in listed if each.state == "good"][-1:] == [self.newest]:
                    self.repeats += 1
                    return self.stored
        return None

    def store(
        self,
        sources: Iterable[Source],
        label: str | None,
        meta: Mapping[str, str],
        deadline: float | None,
        progress: OnProgress,
        retain: bool = False,
        pin: str | None = None,
    ) -> Stored:
        options, before = self.options, self._content
        sources = list(sources)
        meta = {**self._with_notes(meta, sources), **progress_note(self._progress_run, before)}
        with suppress(CheckpointError):  # the user's own metadata comes first
            meta = check_pairs("metadata", meta | self._namer.note(meta), limits.MAX_META_BYTES)
        request = store_request(
            options.job,
            self.run.number,
            None,
            options.require,
            label=label,
            meta=meta,
            retain=retain or DOUBT in meta,
            pin=pin,
        )
        # With the digests that were sent, judging progress needs no second reading.
        sent: list[Entry] = []
        with self.saves.storing(progress) as progress:
            policy = self._ops.policy(deadline, progress)
            self.stored = self._ops.store(request, sources, policy, options.compress, sent.append)
        self._may_have_spares |= DOUBT in meta or DOUBT in self._notes
        self.newest, self._notes = self.stored.number, meta
        self.entries = latest = {
            entry.path: entry for entry in (*(e.entry for e in sources), *sent)
        }
        self._content = Content.of(latest.values(), options.append_only.cover)
        if self._content.is_past(before):
            self._progress_run, self.repeats = self.run.number, 0
            self.advances += 1
        else:
            self.repeats += 1
        if self._may_have_spares:
            self._remove_spares()
        return self.stored
