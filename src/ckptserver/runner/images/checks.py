"""What can be known before a run starts, and so before it fences another."""

import os
import shutil
import sys
import tempfile
from contextlib import closing

from ...model.errors import CheckpointError, Invalid
from ..options import RunOptions
from .engine import Engine
from .keeper import NO_NAMESPACES
from .mark import load_engine
from .program import Program, Setting

_SLEEPER = [sys.executable, "-IS", "-c", "import time; time.sleep(600)"]


def find_engine(options: RunOptions) -> Engine:
    for flag, given in {
        "--watch": options.watch,
        "--watch-closed": options.watch_closed,
        "--save-signal": options.save_signal,
        "--save-command": options.save_command,
        "--done-if": options.done_if,
        "--prefer-local": options.prefer_local,
    }.items():
        if given:
            raise Invalid(
                f"{flag} is for a program that saves for itself, and with --image every "
                "checkpoint is an image with the files of that moment; leave out one of the two"
            )
    engine, program = load_engine(options.image or ""), options.command[0]
    start = os.path.join(options.cwd or options.folder, program)
    engine.check_program(options.command, shutil.which(start if "/" in program else program) or "")
    return engine


def rehearse(engine: Engine) -> bool:
    """Take an image of a small program, and restart it. Returns whether namespaces can be had."""
    try:
        try:
            _rehearse(engine, isolated=True)
        except CheckpointError as error:
            if error.code != NO_NAMESPACES or engine.needs_namespaces:
                raise
            _rehearse(engine, isolated=False)
            return False
    except CheckpointError as error:
        cause = "a trial with a small program has failed"
        if error.code == NO_NAMESPACES:
            cause = "it needs root or user namespaces, unlike --image dmtcp"
        raise CheckpointError(f"--image {engine.name} cannot work here: {cause}: {error}") from None
    return True


def _rehearse(engine: Engine, isolated: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="ckpt-trial-") as folder:
        setting = Setting(engine, isolated, folder, None, None)
        with closing(Program(setting, _SLEEPER, os.environ)) as program:
            note = program.dump(image := setting.new_folder())
        Program(setting, _SLEEPER, os.environ, (image, note)).close()
