"""When a training saves, how its saves are committed, and how it leaves at an eviction."""

import math
import os
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from ...config.units import parse_time
from ...model.errors import CheckpointError, Invalid, Unavailable
from ...model.names import printable
from ...runner.commit import check_reach, commit_routinely, is_under_run
from . import journal
from .identity import CURE, Identity, short_digest
from .journal import Entry, Save
from .ranks import Ranks, own_rank
from .signals import Need, listener

_RESTART_STATUS = 85
_ATTEMPTS = 3
# Nothing can be saved during a validation, and one that takes this long may outlast a deadline.
_LONG_VALIDATION = 5.0
_WORTH_SAVING = 30.0


class Saver:
    """One Checkpointer's state. From `begin` on, every rank must make the same calls."""

    def __init__(self, every: str | float | None, name: str | None, keyword: str) -> None:
        """`keyword` is the framework's name for the path to resume from."""
        self._every = math.inf if every is None else parse_time(every)
        if not self._every:
            raise Invalid("every must be more than 0; give None for no saves on a timer")
        self._cure = f"pass {keyword}=saver.resume_from, where saver is the Checkpointer"
        self._was_asked = False
        self.validation_seconds = math.inf
        self.is_active = is_under_run()
        if self.is_active and "CKPT_DIR" not in os.environ:
            raise Invalid("a Checkpointer saves to files, so give `ckpt run` a --dir to store")
        self.folder = Path(os.environ.get("CKPT_DIR", ""))
        self.identity = Identity(name, str(self.folder))

    def _entry(self) -> Entry | None:
        return self.identity.find(journal.read(self.folder)) if self.is_active else None

    @property
    def last(self) -> Save | None:
        """Of the training that is under way, or else of the next."""
        return entry.save if (entry := self._entry()) else None

    def resume_from(self) -> Path | None:
        self._was_asked = True
        if (last := self.last) and not (self.folder / last.path).exists():
            raise Invalid(
                f"the save to resume from, {self.folder / last.path}, is missing; keep it out of "
                "--exclude, and let the script delete no checkpoint that is the newest"
            )
        return self.folder / last.path if last else None

    def inside(self, path: str | os.PathLike[str]) -> str | None:
        """From DIR, if it lies there."""
        with suppress(ValueError):
            if "://" not in os.fspath(path):
                return str(Path(path).resolve().relative_to(self.folder))
        return None

    def begin(self, device: Any, step: int) -> Save | None:
        """Returns the save that has been resumed from. What cannot work fails now."""
        listener.listen()
        self.ranks = Ranks(device)
        self._saved_at = time.monotonic()
        self._leader = 0
        entry, last, trouble = self._entry(), self.last, None
        try:
            check_reach()
        except Unavailable as error:
            trouble = f"no rank can commit: {error}"
        found = self.ranks.gather((trouble, self.folder.is_dir(), last))
        for rank, (_, sees_folder, its_last) in enumerate(found):
            if not sees_folder or its_last != found[0][2]:
                raise Invalid(
                    f"rank {rank} does not see the job's folder, {self.folder}; put it on a file "
                    "system that all hosts share, and mount it at that path in a container"
                )
        if all(each[0] for each in found):
            raise Unavailable(found[0][0])
        self._leader = [each[0] for each in found].index(None)
        keys = [[*key] for key in dict.fromkeys(self.ranks.gather(self.identity.key))]
        traits = self.ranks.gather(self._traits)
        self.id = entry.id if entry else short_digest(keys[0])
        self._entry_of = partial(Entry, self.id, keys, traits, journal.this_run())
        if last and last.step != step:
            raise Invalid(
                f"the job was saved at step {last.step}, but this training begins at step {step}; "
                f"{self._cure}"
            )
        if not (self._was_asked or last):
            self.warn(f"this script will not resume after an eviction; {self._cure}")
        return last

    def identify(self, traits: Any = None) -> None:
        """Before `begin`, and also for a training that has ended and so never begins."""
        self._traits = traits
        self.identity.begin()
        if (entry := self._entry()) is None:
            if other := self.identity.near_miss(journal.read(self.folder)):
                self.warn(
                    f"this training does not resume from {other.save.path}, which was saved by "
                    "other code or with other arguments; if it should, pass that path yourself"
                )
            return
        differs = traits not in entry.traits and not self.identity.is_named
        if differs and entry.has_ended and not entry.is_anothers_result:
            raise Invalid(
                f"another training has ended at {entry.save.path}, in this one's place; {CURE}"
            )
        if differs or not self.identity.matches(entry):
            self.warn(
                f"this training resumes from {entry.save.path}, which was saved by other code or "
                f"with other arguments; {CURE}"
            )
        elif entry.has_ended and entry.is_of_this_run:
            self.warn(f"this training has already ended in this run, and goes no further; {CURE}")

    def others_in(self, folder: str) -> list[Entry]:
        """The trainings that have ended with a save there."""
        ended = [
            each for each in journal.read(self.folder) if each.has_ended and each.id != self.id
        ]
        return [each for each in ended if os.path.dirname(each.save.path) == folder]

    @property
    def leads(self) -> bool:
        """The lowest rank on the host of `ckpt run` commits."""
        return self.ranks.rank == self._leader

    def warn(self, text: str) -> None:
        """Not through `logging` or `warnings`, which training scripts often silence."""
        if own_rank() == 0:
            with suppress(OSError):
                print(f"ckpt: warning: {printable(text)}", file=sys.stderr, flush=True)

    def need(self, wants_save: bool = False, validates_next: bool = False) -> Need:
        """The most that any rank needs."""
        unsaved = time.monotonic() - self._saved_at
        is_at_risk = validates_next and self.validation_seconds >= _LONG_VALIDATION
        is_due = wants_save or unsaved >= self._every or (is_at_risk and unsaved >= _WORTH_SAVING)
        return Need(
            self.ranks.highest(max([*listener.needs, Need.SAVE if is_due else Need.NOTHING]))
        )

    def record(self, save: Save, replaced: str | None = None) -> None:
        """For the leader. Earlier trainings whose saves lay in `replaced` get this one too."""
        for each in [] if replaced is None else self.others_in(replaced):
            theirs = save._replace(stopped_under=each.save.stopped_under)
            journal.write(self.folder, each._replace(save=theirs))
        journal.write(self.folder, self._entry_of(save))

    def commit(self, save: Save) -> None:
        """After `record`. Training goes on if it fails, as `ckpt run` retries what it has taken."""
        listener.needs.discard(Need.SAVE)
        for left in reversed(range(_ATTEMPTS if self.leads else 0)):
            try:
                commit_routinely(f"step-{save.step}", str(self.folder / save.path))
                break
            except CheckpointError as error:
                if not (left and error.code == "source-changed"):  # by a logger's thread, say
                    self.warn(f"step {save.step} was saved, but not committed: {error}")
                    break
        self.ranks.barrier()
        self._saved_at = time.monotonic()

    def leave_if_warned(self) -> None:
        """Only where all that has been trained is saved."""
        if self.need() == Need.STOP:
            self.leave()

    def leave(self) -> NoReturn:
        listener.ignore()
        raise SystemExit(_RESTART_STATUS)
