"""Uploads that wait for their commit. Each group is a folder that is laid out as a checkpoint."""

import os
import re
from collections.abc import Callable
from contextlib import suppress

from ...model.errors import Damaged, NotFound
from ...model.names import Job
from ...system.disk import durable
from ..interface import Pending, Upload
from .layout import PARTS, part_folder
from .reader import SpoolReader, read_summary
from .trash import Trash
from .upload import SpoolUpload

_GROUP = re.compile(r"aside-([a-z0-9]{1,32})")
_PART = re.compile(r"0|[1-9][0-9]{0,8}")


class PendingFolders:
    def __init__(self, job_folder: Callable[[Job], str], trash: Trash) -> None:
        self._job_folder = job_folder
        self._trash = trash

    def folder(self, job: Job, group: str) -> str:
        assert _GROUP.fullmatch(f"aside-{group}")
        return f"{self._job_folder(job)}/aside-{group}"

    def add(self, job: Job, group: str, part: int | None, upload: Upload) -> None:
        """Make a sealed upload a member of the group, durably."""
        assert isinstance(upload, SpoolUpload)
        target = part_folder(folder := self.folder(job, group), part)
        if part is not None:
            os.makedirs(os.path.dirname(target), 0o700, exist_ok=True)
        if os.path.lexists(target):
            self._trash.add(target)
        with upload.handing_over() as source:
            os.rename(source, target)
            with self._trash.on_failure(target):
                _sync_names(folder, in_parts=part is not None)

    def members(self, job: Job) -> list[Pending]:
        """All that is whole and durable. A group with nothing of that kind goes into the trash."""
        found: list[Pending] = []
        for group in filter(None, map(_GROUP.fullmatch, _names(self._job_folder(job)))):
            folder, before = self.folder(job, group[1]), len(found)
            parts = [int(name) for name in _names(f"{folder}/{PARTS}") if _PART.fullmatch(name)]
            for part in parts if os.path.lexists(f"{folder}/{PARTS}") else (None,):
                with suppress(Damaged):
                    found.append(Pending(group[1], part, read_summary(part_folder(folder, part))))
            if len(found) == before:
                self._trash.add(folder)
            else:
                _sync_names(folder, in_parts=bool(parts))  # a killed daemon may not have
        return found

    def open(self, job: Job, group: str, part: int | None = None) -> SpoolReader:
        require(job, folder := self.folder(job, group))
        return SpoolReader(folder, part, self._trash)


def require(job: Job, folder: str) -> None:
    if not os.path.lexists(folder):
        raise NotFound(f"{job} has no upload that waits for its commit")


def _sync_names(folder: str, in_parts: bool) -> None:
    for each in [f"{folder}/{PARTS}", folder] if in_parts else []:
        durable.sync_folder(each)
    durable.sync_folder(os.path.dirname(folder))


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
