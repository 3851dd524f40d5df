"""Why a close has not become a checkpoint, each with its cure."""

import signal

from .....model import paths
from .writing import Writing

LEFT_OPEN = (
    "{path} matches --watch-closed and stays open while other files are saved, so checkpoints "
    "lack it until it is closed; if it is a log, name it in --append-only"
)
LEFT_TORN = (
    "{path} may be half-written, so checkpoints lack it until it is written again; those from "
    "before are kept meanwhile"
)
AHEAD = (
    "{path} changed just after {saved} was closed, so the checkpoint has its later content; if it "
    "is part of the save, name it in --watch-closed too, and if it is not needed, in --exclude"
)
PAUSES = (
    "the program changed {path} before it had been read, so from now on the program is paused at "
    "each save while its files are copied"
)
NO_REST = (
    "{path} is closed again and again, but the watched files never rest long enough to be taken "
    "whole; have the program save less often, rename its file into place, or call `ckpt commit`"
)
NEVER_CLOSED = (
    "{path} is written but not closed, and --watch-closed waits for a close; have the program "
    "close it after each save, or call `ckpt commit`"
)
EMPTY = (
    "{path} was closed empty, which is no save; give --watch-closed the file that holds the "
    "program's state, or call `ckpt commit`"
)
OVERFLOW = "files changed too fast to follow, so a checkpoint may be missed"


def spoiled(writing: Writing) -> str:
    assert writing.culprit is not None
    name, status = writing.culprit.name, writing.culprit.status
    if status is None:
        how = "vanished"
        cure = (
            "Linux before 6.15 does not tell how, so have it rename the file into place, or call "
            "`ckpt commit` when it has succeeded"
        )
    else:
        how = f"exited {status}" if status > 0 else f"was killed ({signal.strsignal(-status)})"
        cure = "a program that stops after a save must exit 0 or 85, or call `ckpt commit` first"
    return (
        f"{paths.shown(writing.path)} was not stored: {name} {how} as it was closed, so it may be "
        f"half-written; {cure}"
    )
