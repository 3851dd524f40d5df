"""`ckpt run`."""

import os
import signal
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from ...client.config import load_config
from ...client.operations import Operations
from ...client.requirements import parse_requirements
from ...model.errors import Invalid
from ...model.names import parse_job
from ...runner import schedulers
from ...runner.job_run import JobRun
from ...runner.options import RunOptions
from ...runner.workdir.patterns import Patterns
from ..common import Parser, argument, say
from . import options
from .display import warn


@argument
def _signal(text: str) -> signal.Signals:
    name = "SIG" + text.upper().removeprefix("SIG")
    for each in signal.Signals:
        if name == each.name or text == str(each.value):
            return each
    raise Invalid(f"{text!r} is not a signal; write it like TERM, USR1 or 15")


def _parser() -> Parser:
    parser = options.command(
        "run",
        "Restore DIR, run CMD in it, and store DIR whenever CMD says that it is whole: by calling\n"
        "`ckpt commit`, by a rename onto --watch, by closing --watch-closed, or by exiting 85.\n"
        "CMD can be asked to save, or be stored as a process image if it cannot.\n"
        "On TERM, USR1 or USR2, stop CMD and have the job requeued (exit 99).\n"
        "Under a batch scheduler, JOB may be left out.",
        "ckpt run sim --dir work -- python3 $PWD/train.py",
        "ckpt run sim --dir work --every 10m --save-signal USR1 --watch-closed state -- /opt/sim",
        "ckpt run sim --dir work --every 10m --image criu -- /opt/sim",
        "ckpt run --dir $TMPDIR/md --watch state.cpt --done-if confout.gro \\",
        "    --append-only md.log --append-only ener.edr -- gmx mdrun -s $PWD/topol.tpr -cpi",
        usage="ckpt run [JOB] [--dir DIR] [options] -- CMD...",
        refuses=["--json"],
    )
    add = parser.add_argument
    add("job", metavar="JOB", nargs="?")
    add("--dir", metavar="DIR", help="the job's state; with none, CMD must store for itself")
    add("--cwd", metavar="PATH", help="run CMD there, and not in DIR")
    for flag, about in {
        "--watch": "store when something is renamed onto this",
        "--watch-closed": "store when this is closed after writing",
        "--append-only": "files that may grow while they are stored",
        "--exclude": "files to neither store nor restore",
        "--prefer-local": "files that a resume leaves as DIR has them",
    }.items():
        add(flag, metavar="GLOB", action="append", default=[], help=f"{about}; repeatable")
    add("--save-signal", metavar="SIG", type=_signal, help="what asks CMD to save")
    add("--save-command", metavar="TEXT", help="what asks CMD to save; sh runs it in DIR")
    add("--image", choices=["criu", "dmtcp"], help="take process images, of a CMD that cannot save")
    add(
        "--every",
        metavar="TIME",
        type=options.time_span,
        help="ask for a save or take an image this often, and not only at an eviction",
    )
    add("--done-if", metavar="FILE", help="exit 0 means finished only if DIR has this")
    add(
        "--evict-signal",
        metavar="SIG",
        type=_signal,
        help="what tells CMD to save and stop (default TERM)",
    )
    add(
        "--deadline",
        metavar="TIME",
        type=options.time_span,
        help="for stopping and storing (default: what the scheduler allows)",
    )
    add(
        "--warn-after",
        metavar="TIME",
        type=options.time_span,
        default="30m",
        help="warn of work that has had no checkpoint for this long (default 30m; 0 for never)",
    )
    add(
        "--max-restarts",
        metavar="N",
        type=options.whole_number,
        default=5,
        help="how many in a row may be without progress (default 5)",
    )
    options.add_keep(parser)
    add("--reopen", action="store_true", help="run a finished job again")
    add(
        "--from",
        dest="source",
        metavar="JOB",
        help="with no checkpoint of its own, begin from that job's newest",
    )
    add("--from-token-file", metavar="FILE", help="read that job with this token")
    options.add_transfer_options(
        parser, "resume only where this matches: os, kernel, arch, libc, host, or KEY=VALUE"
    )
    add("--force", action="store_true", help="resume despite --require")
    return parser


def _parse(arguments: list[str]) -> Namespace:
    parser = _parser()
    split = arguments.index("--") if "--" in arguments else len(arguments)
    command = arguments[split + 1 :]
    if not command and {"-h", "--help"}.isdisjoint(arguments):
        parser.error("put the command to run after --")
    flags = parser.parse_args(arguments[:split])
    flags.command = command
    if flags.json:
        parser.error("--json does not apply, since stdout belongs to the command")
    if problem := next(_problems(flags), None):
        parser.error(problem)
    parse_requirements(flags.require)
    if flags.source:
        parse_job(flags.source, "caller")
    flags.dir = flags.dir or ""
    if not (flags.evict_signal or flags.save_signal or flags.save_command or flags.image):
        flags.evict_signal = signal.SIGTERM
    return flags


def _given(flags: Namespace, *names: str) -> list[str]:
    return ["--" + name.replace("_", "-") for name in names if getattr(flags, name)]


def _problems(flags: Namespace) -> Iterator[str]:
    texts = {"the command": flags.command[0], "--dir": flags.dir, "--cwd": flags.cwd}
    texts |= {"--done-if": flags.done_if, "--save-command": flags.save_command}
    texts |= {"--from": flags.source, "--from-token-file": flags.from_token_file}
    yield from (
        f"{name} is empty text; is a variable unset?" for name in texts if texts[name] == ""
    )
    ways = _given(flags, "save_signal", "save_command", "image")
    if len(ways) > 1:
        yield f"{ways[0]} and {ways[1]} each bring a save about; give one of them"
    if flags.every is not None and not ways:
        yield (
            "--every needs a way to bring a save about: --save-signal, --save-command or --image; "
            "for Lightning or the Trainer, add --save-signal USR1 or use Checkpointer(every=...)"
        )
    if flags.from_token_file and not flags.source:
        yield "--from-token-file needs --from, the job that it is for"
    if flags.every == 0:
        yield "--every must be more than 0; leave it out to save only at an eviction"
    if flags.save_signal in (signal.SIGKILL, signal.SIGSTOP):
        yield f"no program can save on {flags.save_signal.name}; for one that cannot, use --image"
    if flags.dir is None:
        patterns = "watch", "watch_closed", "append_only", "exclude", "prefer_local"
        for flag in _given(flags, *patterns, "image", "require", "force", "compress"):
            yield f"{flag} needs --dir, the folder that is stored"
    if flags.cwd and not os.path.isdir(flags.cwd):
        inside = flags.dir and Path(flags.cwd).resolve().is_relative_to(Path(flags.dir).resolve())
        if not inside:  # there, a resume may bring it
            yield f"--cwd {flags.cwd} is not a folder"


def run(arguments: list[str]) -> int:
    flags = _parse(arguments)
    scheduler = schedulers.detect(os.environ)
    run_options = RunOptions(
        job=scheduler.job_name(flags.job),
        given=flags.job,
        folder=flags.dir,
        cwd=flags.cwd and os.path.abspath(flags.cwd),
        watch=Patterns(flags.watch, flags.dir),
        watch_closed=Patterns(flags.watch_closed, flags.dir),
        append_only=Patterns(flags.append_only, flags.dir),
        exclude=Patterns(flags.exclude, flags.dir),
        prefer_local=Patterns(flags.prefer_local, flags.dir),
        tell=lambda text: None if flags.quiet else say("ckpt", text),
        warn=warn,
        **options.pick(flags, "command", "done_if", "evict_signal", "deadline", "max_restarts"),
        **options.pick(flags, "every", "save_signal", "save_command", "image"),
        **options.pick(flags, "source", "from_token_file"),
        **options.pick(flags, "reopen", "keep", "require", "force", "compress", "warn_after"),
    )
    with closing(Operations(load_config(flags.server, timeout=flags.timeout), warn)) as ops:
        if flags.server:
            os.environ["CKPT_SERVER"] = flags.server
        return JobRun(ops, run_options, scheduler).run()
