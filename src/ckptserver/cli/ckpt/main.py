"""The entry point of `ckpt`. Only the chosen command's module is imported."""

import gc
import importlib
import signal
import sys

from ..._version import __version__
from ...model.errors import Invalid
from ..common import Terminated, run_command

# Each command's module, and its line in the help.
COMMANDS = {
    "run": ("run", "run a program, and carry its folder through evictions"),
    "commit": ("commit", "under `ckpt run`: store the folder now"),
    "store": ("store", "store files, folders or a stream as a checkpoint"),
    "restore": ("restore", "bring the newest good checkpoint, or some of it, into a folder"),
    "cat": ("restore", "write one file of a checkpoint to stdout"),
    "files": ("restore", "list the files of a checkpoint"),
    "ls": ("listing", "list jobs, or a job's checkpoints"),
    "verify": ("listing", "have the server read a job's checkpoints back"),
    "start": ("jobs", "begin a run, which fences the earlier ones"),
    "finish": ("jobs", "record that a job has finished"),
    "pin": ("jobs", "name a checkpoint, and keep it from being pruned"),
    "unpin": ("jobs", "take a pin off"),
    "reject": ("jobs", "set a checkpoint aside"),
    "cp": ("jobs", "copy a checkpoint to another job, on the server"),
    "rm": ("jobs", "remove a checkpoint, a job, or idle jobs"),
    "history": ("history", "show a job's runs, and the work lost at each eviction"),
    "report": ("report", "write a web page that shows whether the work is safe"),
    "doctor": ("doctor", "check the way to the server, and find what failures share"),
    "status": ("status", "show the server's space and load"),
    "transfers": ("control.transfers", "list the stores and restores that run or wait"),
    "cancel": ("control.transfers", "end one of those"),
    "token": ("control.token", "print a token for another host, or for a colleague"),
    "completion": ("completion", "print the script that completes words in bash or zsh"),
}

_HELP = """\
usage: ckpt COMMAND [options]

Store a job's checkpoints on a ckptserver, and get them back on any node.
A JOB is OWNER/NAME, or a bare NAME for one of your own.

commands, each with its own --help:
{commands}

environment:
  CKPT_SERVER                   HOST[:PORT], ckpt://... or ckpts://... (default localhost)
  CKPT_TOKEN, CKPT_TOKEN_FILE   who you are; not needed on the server's own host
  CKPT_RUN, CKPT_JOB            the run to act as, and the only job that this applies to
  CKPT_CA_FILE, CKPT_TIMEOUT

exit status:
  0 done    1 failed     2 wrong usage   3 there is none   4 unreachable or busy   5 denied
  6 no space   7 damaged   8 superseded   9 job has finished   10 incompatible platform

examples:
  ckpt run sim --dir work --watch state.dat -- solver --resume
  ckpt store sim state/ --label step-100
  ckpt restore sim --to /scratch/sim
  ckpt ls sim"""


def dispatch(arguments: list[str]) -> int | None:
    name = arguments[0] if arguments else None
    if name in ("-h", "--help", "help"):
        if len(arguments) > 1:
            return dispatch([arguments[1], "--help"])
        lines = (f"  {name:<12}{about}" for name, (_, about) in COMMANDS.items())
        return print(_HELP.format(commands="\n".join(lines)))
    if name == "--version":
        return print(f"ckpt {__version__}")
    if name not in COMMANDS:
        if name is None or name.startswith("-"):
            raise Invalid("name a command first, and its options after it; see `ckpt --help`")
        raise Invalid(f"there is no command {name!r}; use one of {', '.join(COMMANDS)}")
    module = importlib.import_module(f".{COMMANDS[name][0]}", __package__)
    status: int | None = getattr(module, name)(arguments[1:])
    return status


def _terminate(number: int, frame: object) -> None:
    raise Terminated(number)


def main() -> int:
    gc.freeze()  # or each collection, and the exit, would go through all that was imported
    # So that a restore takes its staging away, and the server learns why a transfer ended.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _terminate)
    return run_command("ckpt", lambda: dispatch(sys.argv[1:]))
