"""Which of an allocation's jobs, if any, is the work at hand.

A wrong match ends in another's results, and a missed one only costs time. So a finished job must
match closely, and each guess comes with a warning.
"""

from typing import NamedTuple

from ..workdir.folder import Folder
from .work import Work


class Slot(NamedTuple):
    """One of the names that the calls in an allocation take in turn."""

    name: str
    place: int
    run: int = 0
    """Its latest, or 0 if there is no such job."""
    stored: bool = False
    finished: bool = False
    work: Work | None = None
    """None if it has no checkpoint, or none from a `ckpt run` that notes this."""
    elsewhere: bool = False
    """Whether it may be running on another host."""


class Match(NamedTuple):
    slot: Slot
    doubt: str | None = None


class Matcher(NamedTuple):
    work: Work
    folder: Folder
    restarted: bool | None

    def is_stranger(self, slot: Slot) -> bool:
        """Whether it was there before the scheduler first started this job."""
        other = slot.work
        return self.restarted is False and other is not None and other.launch != self.work.launch

    def best(self, slots: list[Slot], alone: bool) -> Match | None:
        """`alone` says that the allocation has only ever had one job."""
        known = [(slot, slot.work) for slot in slots if slot.work]
        sure = [(slot, other) for slot, other in known if self._is_same(slot, other)]
        if sure:
            (slot, other), tied = self._likest(sure)
            return Match(slot, self._doubt(slot, other, tied))
        if failed := [(slot, other) for slot, other in known if self._is_retry(slot, other)]:
            (slot, _), _ = self._likest(failed)
            return Match(slot, "that call, which did not finish, had other arguments")
        if earlier := [(slot, other) for slot, other in known if self._is_earlier(other)]:
            (slot, other), tied = self._likest(earlier)
            if not tied and self._may_be_same(slot, other, alone):
                return Match(slot, "its command or its input was not quite the same")
        for slot in slots:
            if slot.stored and not slot.work and not (slot.finished and self.restarted is False):
                return Match(slot, "its checkpoints do not say which command made them")
        return None

    def _is_earlier(self, other: Work) -> bool:
        """Whether it is from before a requeue, and no call has claimed it since."""
        return other.launch != self.work.launch and self.restarted is not False

    def _is_same(self, slot: Slot, other: Work) -> bool:
        work = self.work
        if work.command != other.command or other.is_replaced_in(self.folder):
            return False
        same_folder, same_input = work.folder == other.folder, work.input in ("", other.input)
        if self._is_earlier(other):
            return same_folder or same_input
        same_environment = work.environment == other.environment
        if slot.finished:  # so this is the script's next call, unless nothing at all has changed
            same_call = same_folder and same_environment and work.verbatim == other.verbatim
            return same_call and work.input in ("", other.output)
        return not slot.elsewhere and (same_folder or (same_input and same_environment))

    def _is_retry(self, slot: Slot, other: Work) -> bool:
        """As in `ckpt run -- sim || ckpt run -- sim --resume`."""
        if not slot.stored or slot.finished or slot.elsewhere or self._is_earlier(other):
            return False
        return self.work.shares_program_and_folder(other) and not other.is_replaced_in(self.folder)

    def _may_be_same(self, slot: Slot, other: Work, alone: bool) -> bool:
        work = self.work
        if slot.finished:
            same_place = work.folder == other.folder or work.input in ("", other.input)
            replaced = other.is_replaced_in(self.folder)
            return work.outline == other.outline and same_place and not replaced
        if not self.restarted:  # the id may have been given again
            return work.outline == other.outline
        return alone or any(self._likeness(other)[:4])

    def _likeness(self, other: Work) -> tuple[bool, ...]:
        facts = ("command", "leaves", "outline", "folder", "environment", "input", "verbatim")
        return tuple(getattr(self.work, fact) == getattr(other, fact) for fact in facts)

    def _likest(self, known: list[tuple[Slot, Work]]) -> tuple[tuple[Slot, Work], bool]:
        """The first of the likest, since a script makes its calls in order, and whether it ties."""
        scores = [(*self._likeness(other), self._is_earlier(other)) for _, other in known]
        return known[scores.index(max(scores))], scores.count(max(scores)) > 1

    def _doubt(self, slot: Slot, other: Work, tied: bool) -> str | None:
        if not slot.stored:
            return None
        if self.work.environment != other.environment:
            return "its environment variables were not the same"
        if tied:
            return "other calls had the same command and input, so only their order tells"
        requeued = other.submission and other.submission == self.work.submission
        if self._is_earlier(other) and not (self.restarted or (requeued and not slot.finished)):
            return "the scheduler does not say that it has started this job before"
        if self.work.folder != other.folder and (slot.finished or not self._is_earlier(other)):
            return "it had the same command, but another --dir"
        if slot.finished and not self._is_earlier(other):
            return "it was the very same call"
        return None
