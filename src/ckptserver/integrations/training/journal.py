"""Where the last save of each of a script's trainings is. It lies in DIR, and is stored with it."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = ".ckpt-training"


class Save(NamedTuple):
    path: str
    """From DIR."""
    step: int
    stopped_under: Any = None
    """If the training has ended here, its limits. One with other limits may go on."""


def _this_run() -> list[str | None]:
    return [os.environ.get("CKPT_JOB"), os.environ.get("CKPT_RUN")]


def read(folder: Path) -> dict[int, Save]:
    """By the training's place in the script, from 0."""
    try:
        journal = json.loads((folder / FOLDER / "saves.json").read_bytes())
    except FileNotFoundError:
        return {}
    # A job that was removed to start over must not find its old self in the folder.
    if "CKPT_RESUMED" not in os.environ and journal["run"] != _this_run():
        return {}
    return {int(index): Save(**fields) for index, fields in journal["saves"].items()}


def write(folder: Path, saves: dict[int, Save]) -> None:
    journal = {"run": _this_run(), "saves": {index: s._asdict() for index, s in saves.items()}}
    (folder / FOLDER).mkdir(exist_ok=True)
    (new := folder / FOLDER / "saves.new").write_text(json.dumps(journal))
    new.replace(new.with_suffix(".json"))
