"""Uploads that wait for their commit. Each group is a folder that is laid out as a checkpoint."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from ...model.errors import Damaged
from ...model.names import Job
from ...model.parts import Group
from ...model.summary import Summary
from ...system.disk import durable
from ..arrivals import Arrivals
from ..interface import Upload
from .layout import PARTS, part_folder
from .reader import SpoolReader, read_summary
from .trash import Trash
from .upload import SpoolUpload

_GROUP = re.compile(r"aside-([a-z0-9]{1,32})")
_PART = re.compile(r"0|[1-9][0-9]{0,8}")
_REPLACED = ".replaced"


class PendingFolders:
    """The groups in one folder. It has one caller at a time."""

    def __init__(self, folder: str, trash: Trash) -> None:
        self._folder = folder
        self._trash = trash

    def folder(self, name: str) -> str:
        assert _GROUP.fullmatch(f"aside-{name}")
        return f"{self._folder}/aside-{name}"

    def member(self, group: Group, rank: int) -> str:
        return part_folder(self.folder(group.name), rank if group.parts else None)

    def open(self, group: Group, rank: int = 0) -> SpoolReader:
        return SpoolReader(self.folder(group.name), rank if group.parts else None, self._trash)

    def add(self, group: Group, rank: int, upload: Upload) -> None:
        """Make a sealed upload a member, durably. After a failure, call `read` before all else."""
        assert isinstance(upload, SpoolUpload)
        target = self.member(group, rank)
        if group.parts:
            os.makedirs(os.path.dirname(target), 0o700, exist_ok=True)
        if replacing := os.path.lexists(target):
            os.rename(target, target + _REPLACED)
        with upload.handing_over() as source:
            os.rename(source, target)
            with self._trash.on_failure(target):
                _sync_names(self.folder(group.name), bool(group.parts))
        if replacing:
            self._trash.add(target + _REPLACED)

    def read(self) -> list[Arrivals]:
        """All that is whole and durable, oldest first. A group with nothing of that kind goes."""
        found = []
        for name in [each[1] for each in self._settled(self._folder, _GROUP)]:
            arrivals, since = None, float("inf")
            for rank, summary in self._members(folder := self.folder(name)):
                since = min(since, summary.time)
                group = Group(name, summary.run, summary.label, summary.parts, since)
                arrivals = arrivals or Arrivals(group)
                arrivals.group = group
                arrivals.add(rank, summary)
            if arrivals is None:
                self._trash.add(folder)
            else:
                _sync_names(folder, bool(arrivals.group.parts))  # a killed daemon may not have
                found.append(arrivals)
        return sorted(found, key=lambda each: each.group.since)

    def _members(self, folder: str) -> Iterator[tuple[int, Summary]]:
        ranks = [int(each[0]) for each in self._settled(f"{folder}/{PARTS}", _PART)]
        for part in ranks if os.path.lexists(f"{folder}/{PARTS}") else (None,):
            with suppress(Damaged):
                yield part or 0, read_summary(part_folder(folder, part))

    def _settled(self, folder: str, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        """The names that match, once each replacement that was cut short is ended or undone."""
        try:
            names = set(os.listdir(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []
        for name in [each.removesuffix(_REPLACED) for each in names if each.endswith(_REPLACED)]:
            if pattern.fullmatch(name) and name in names:
                self._trash.add(f"{folder}/{name}{_REPLACED}")
            elif pattern.fullmatch(name):
                os.rename(f"{folder}/{name}{_REPLACED}", f"{folder}/{name}")
                names.add(name)
        return [*filter(None, map(pattern.fullmatch, names))]


Folders = Callable[[Job], PendingFolders]


def _sync_names(folder: str, in_parts: bool) -> None:
    for each in [f"{folder}/{PARTS}", folder] if in_parts else []:
        durable.sync_folder(each)
    durable.sync_folder(os.path.dirname(folder))
