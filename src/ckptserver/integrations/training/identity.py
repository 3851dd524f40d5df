"""Which of a job's trainings this is. A job may run several scripts, and skip what it has done."""

import json
import os
import sys
import traceback
from collections import Counter
from typing import NamedTuple

from ...model.blocks import digest_of
from .journal import Entry

CURE = "if the job has several trainings, give each a Checkpointer(name=...) of its own"


class Key(NamedTuple):
    site: str
    """Its name, or the lines of code that have made its Checkpointer."""
    arguments: str
    turn: int
    """How many trainings with the same site and arguments this process has begun before it."""


def short_digest(*values: object) -> str:
    return digest_of(json.dumps(values, default=str).encode()).hex()[:12]


class Identity:
    _begun: Counter[tuple[str, str]] = Counter()  # noqa: RUF012

    def __init__(self, name: str | None, folder: str) -> None:
        self.is_named = name is not None
        # By their text, so that an edit elsewhere in the script changes nothing.
        lines = [each.line for each in traceback.extract_stack() if _is_foreign(each.filename)]
        self._site = short_digest(name if self.is_named else [os.path.basename(sys.argv[0]), lines])
        self._words = [each.replace(folder, "") for each in sys.argv[1:]]
        self.output: str | None = None
        self._current: Key | None = None

    @property
    def key(self) -> Key:
        """Of the training that is under way or has failed, or else of the next."""
        kind = self._site, "" if self.is_named else short_digest(self._words, self.output)
        return self._current or Key(*kind, self._begun[kind])

    def begin(self) -> None:
        if self._current is None:
            self._current = key = self.key
            self._begun[key.site, key.arguments] += 1

    def end(self) -> None:
        self._current = None

    def matches(self, entry: Entry) -> bool:
        return [*self.key] in entry.keys

    def find(self, entries: list[Entry]) -> Entry | None:
        """A job's only training is still itself after an edit, until it has ended.

        A job that begins from another's results is meant to go on with other arguments.
        """
        for entry in filter(self.matches, entries):
            return entry
        match entries:
            case [only] if not (only.has_ended or only.is_of_this_run):
                return only if Key(*only.keys[0]).turn == self.key.turn else None
            case [only] if only.is_anothers_result:
                theirs = Key(*only.keys[0])
                return (
                    only if (theirs.site, theirs.turn) == (self.key.site, self.key.turn) else None
                )
        return None

    def near_miss(self, entries: list[Entry]) -> Entry | None:
        """One of an earlier run that this training may be, although it starts afresh."""
        for entry in entries:
            theirs, ours = Key(*entry.keys[0]), self.key
            alike = theirs.turn == ours.turn and (theirs.site == ours.site or not entry.has_ended)
            if alike and not entry.is_of_this_run:
                return entry
        return None


def _is_foreign(file: str) -> bool:
    """An upgrade of this package, or of one that calls the script's code, must change nothing."""
    return (
        not file.startswith(os.path.dirname(os.path.dirname(__file__))) and "-packages" not in file
    )
