"""Listing what a checkpoint holds, without fetching any of it."""

import os
from functools import partial

from ...model.errors import Invalid
from ...model.tree import LINK, Entry
from ...protocol.requests import Restore
from ..operations import Operations
from ..results import FileInfo
from .selection import NOTHING, Selection


def list_files(ops: Operations, request: Restore, selection: Selection | None) -> list[FileInfo]:
    request = request if selection is None else selection.narrow(request)
    opener = partial(ops.opener, request, ops.policy(), selection=NOTHING)
    try:
        receiver = opener()()
    except Invalid:
        if request.part is not None:
            raise
        receiver = opener(merged=True)()  # it was stored in parts
    with receiver.call:
        for warning in receiver.warnings:
            ops.warn(warning)
        found = [(entry, part) for part, entries in receiver.each_part() for entry in entries]
        receiver.confirm()
    if selection is not None:
        selection.check_found((entry for entry, _ in found), receiver.name_with_part)
        found = [(entry, part) for entry, part in found if selection.covers(entry.path)]
    found.sort(key=lambda pair: pair[0].path.split(b"/"))
    return [_describe(*pair) for pair in found]


def _describe(entry: Entry, part: int | None) -> FileInfo:
    return FileInfo(
        path=os.fsdecode(entry.path),
        type=entry.kind,
        size=entry.size,
        mode=entry.mode,
        mtime=entry.mtime_ns / 1e9,
        target=os.fsdecode(entry.target) if entry.kind == LINK else None,
        part=part,
    )
