"""Where the last save of each of a job's trainings is. It lies in DIR, and is stored with it."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = ".ckpt-training"
_PREFIX = "training-"


class Save(NamedTuple):
    path: str
    """From DIR."""
    step: int
    stopped_under: Any = None
    """If the training has ended here, its limits. One with other limits may go on."""


class Entry(NamedTuple):
    id: str
    keys: list[list[Any]]
    """Each rank's `Key`, since their arguments may differ."""
    traits: list[Any]
    """What else each rank knows of the training, but only once that has begun."""
    run: list[str | None]
    save: Save

    @property
    def is_of_this_run(self) -> bool:
        return self.run == this_run()

    @property
    def is_anothers_result(self) -> bool:
        return "CKPT_FROM_RESULTS" in os.environ and self.run[0] != this_run()[0]

    @property
    def has_ended(self) -> bool:
        return self.save.stopped_under is not None


def this_run() -> list[str | None]:
    return [os.environ.get("CKPT_JOB"), os.environ.get("CKPT_RUN")]


def _all(folder: Path) -> dict[Path, Entry]:
    found = {
        path: json.loads(path.read_bytes()) for path in folder.glob(f"{FOLDER}/{_PREFIX}*.json")
    }
    return {path: Entry(**e | {"save": Save(*e["save"])}) for path, e in sorted(found.items())}


def _is_stale(entry: Entry) -> bool:
    """A job that was removed to start over must not find its old self in the folder."""
    return "CKPT_RESUMED" not in os.environ and not entry.is_of_this_run


def read(folder: Path) -> list[Entry]:
    return [entry for entry in _all(folder).values() if not _is_stale(entry)]


def write(folder: Path, entry: Entry) -> None:
    """Each has a file of its own, since a job's trainings may run at once."""
    (folder / FOLDER).mkdir(exist_ok=True)
    for path, other in _all(folder).items():
        if _is_stale(other):
            path.unlink(missing_ok=True)
    (new := folder / FOLDER / f"{_PREFIX}{entry.id}.new").write_text(json.dumps(entry._asdict()))
    new.replace(new.with_suffix(".json"))
