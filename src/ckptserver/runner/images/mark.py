"""The metadata that marks a checkpoint as a process image, and says what its restart needs."""

import os
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from ...client.results import CheckpointInfo, Restored
from ...model.errors import CheckpointError, Incompatible
from ...model.runs.copies import FINAL

if TYPE_CHECKING:  # a run with no --image loads only this module
    from .engine import Engine

MARK = "ckpt-run.image"


@cache
def load_engine(name: str) -> "Engine":
    engine: Engine = getattr(import_module(f".{name}", __package__), name.capitalize())()
    return engine


def mark_of(engine: "Engine") -> dict[str, str]:
    return {MARK: f"{engine.name} {engine.version} {os.uname().machine}"}


def check_checkpoint(engine: str | None, checkpoint: CheckpointInfo | Restored) -> None:
    """Raises unless a run with this engine, or with none, can go on from it."""
    which = f"checkpoint {checkpoint.number} of {checkpoint.job}"
    name, version, arch = (*checkpoint.meta.get(MARK, "").split(), "", "", "")[:3]
    if not name:
        if engine and FINAL not in checkpoint.meta:  # --reopen asks to begin again from results
            raise Incompatible(
                f"{which} holds no process image, so --image would start the program from the "
                "beginning; leave out --image, or give the job a new name"
            )
    elif name != engine:
        raise Incompatible(f"{which} is a process image that needs `--image {name}`")
    elif arch != (ours := os.uname().machine):
        raise Incompatible(
            f"{which} is a process image for the architecture {arch}, and this host is {ours}; "
            "run the job on a matching host"
        )
    else:
        try:
            load_engine(name).check_version(version)
        except CheckpointError as error:
            raise Incompatible(f"{which} cannot be restarted here: {error}") from None
