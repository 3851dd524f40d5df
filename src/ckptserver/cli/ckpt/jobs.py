"""The commands that change a job: `start`, `finish`, `pin`, `unpin`, `reject`, `cp`, `rm`."""

import os

from ...client.results import Run
from ...config.units import format_size, parse_age
from ...model.names import plural
from ...runner.naming import origin
from ..common import argument
from . import options
from .display import ProgressDisplay, show, warn
from .listing import job_table


def start(arguments: list[str]) -> None:
    parser = options.command(
        "start",
        "Begin a run and print its number. Stores of earlier runs are refused from then on.",
        "CKPT_RUN=$(ckpt start sim) && export CKPT_RUN",
        'started=$(ckpt start sim --key "$ATTEMPT" --shell) && eval "$started"',
    )
    parser.add_argument("job", metavar="JOB")
    parser.add_argument("--key", metavar="K", help="calls with the same key share one run")
    parser.add_argument("--reopen", action="store_true", help="run a finished job again")
    options.add_keep(parser)
    parser.add_argument(
        "--shell",
        action="store_true",
        help="print commands for eval that set CKPT_RUN and CKPT_RESUMED",
    )
    flags = parser.parse_args(arguments)
    if flags.shell and flags.json:
        parser.error("give either --shell or --json")
    with options.connect(flags) as client:
        run = client.start(flags.job, key=flags.key, reopen=flags.reopen, keep=flags.keep)
    if origin.is_inherited() and os.environ.get("CKPT_JOB", run.job) != run.job:
        warn(
            "CKPT_JOB is inherited from the job that submitted this one, so CKPT_RUN would be "
            f"ignored; set CKPT_JOB to {run.job} too"
        )
    lines = _exports(run) if flags.shell else [str(run.number)]
    show(flags, vars(run) | {"run": run.number}, lines, is_data=True)


def _exports(run: Run) -> list[str]:
    resumed = f"export CKPT_RESUMED={run.resume_from}" if run.resume_from else "unset CKPT_RESUMED"
    return [f"export CKPT_RUN={run.number}", resumed]


def finish(arguments: list[str]) -> None:
    parser = options.command(
        "finish",
        "Record that a job has finished. Only its newest checkpoint and pinned ones stay.\n"
        "`start` and `store` then exit 9, and `restore` still works.",
        "ckpt finish sim",
    )
    parser.add_argument("job", metavar="JOB")
    options.add_run(parser)
    flags = parser.parse_args(arguments)
    with options.connect(flags) as client:
        job = client.finish(flags.job, run=flags.run)
    kept = f"checkpoint {job.newest} is kept" if job.newest else "it has no checkpoint"
    pins = f", and what is pinned as {', '.join(job.pins)}" if job.pins else ""
    show(flags, job, [f"{job.job} has finished; {kept}{pins}"])


def pin(arguments: list[str]) -> None:
    parser = options.command(
        "pin",
        "Give the newest good checkpoint a name, and keep it from being pruned for as long as it\n"
        "has that name. If another checkpoint of the job has the name, the pin moves.",
        "ckpt pin train best",
        "ckpt pin train paper-v1 --number 7",
    )
    parser.add_argument("job", metavar="JOB")
    parser.add_argument("name", metavar="NAME")
    options.add_number(parser, "this checkpoint, and not the newest")
    options.add_run(parser)
    flags = parser.parse_args(arguments)
    with options.connect(flags) as client:
        pinned = client.pin(flags.job, flags.name, number=flags.number, run=flags.run)
    show(flags, pinned, [f"checkpoint {pinned.number} of {pinned.job} is pinned as {flags.name}"])


def unpin(arguments: list[str]) -> None:
    parser = options.command(
        "unpin",
        "Take a pin off. Its checkpoint stays until the job's next store or `finish` prunes it.",
        "ckpt unpin train best",
    )
    parser.add_argument("job", metavar="JOB")
    parser.add_argument("name", metavar="NAME")
    options.add_run(parser)
    flags = parser.parse_args(arguments)
    with options.connect(flags) as client:
        number = client.unpin(flags.job, flags.name, run=flags.run)
    result = {"pin": flags.name, "number": number}
    show(flags, result, [f"checkpoint {number} of {flags.job} is no longer pinned as {flags.name}"])


def reject(arguments: list[str]) -> None:
    parser = options.command(
        "reject",
        "Set aside a checkpoint that crashes its job. Restores then take the next older one.",
        "ckpt reject sim --number 7",
        "ckpt reject sim --number 7 --undo",
    )
    parser.add_argument("job", metavar="JOB")
    options.add_number(parser, "the checkpoint", required=True)
    parser.add_argument("--undo", action="store_true", help="take the rejection back")
    flags = parser.parse_args(arguments)
    with options.connect(flags) as client:
        marked = client.reject(flags.job, number=flags.number, undo=flags.undo)
    show(flags, marked, [f"checkpoint {marked.number} of {marked.job} is {marked.state}"])


def cp(arguments: list[str]) -> None:
    parser = options.command(
        "cp",
        "Copy the newest good checkpoint of the job FROM, with all its parts, to the new job TO.\n"
        "The server does the work, and no data crosses the network.",
        "ckpt cp train train-lr2",
        "ckpt cp train release-1 --pin best",
        "ckpt cp alice/train mine --from-token-file alice.token",
        usage="ckpt cp FROM TO [options]",
    )
    add = parser.add_argument
    add("source", metavar="FROM")
    add("job", metavar="TO")
    options.add_number(parser, "this checkpoint of FROM, and no other")
    add("--pin", metavar="NAME", help="the checkpoint of FROM with this pin, and no other")
    add("--force", action="store_true", help="copy although TO exists, and stop any run of it")
    add("--from-token-file", metavar="FILE", help="read FROM with this token, and not as yourself")
    flags = parser.parse_args(arguments)
    for name in (flags.source, flags.job):
        if name.partition("/")[0] in ("", ".", "..", "~") or "://" in name:
            parser.error(f"{name!r} is no job; for files, use `ckpt store` or `ckpt restore`")
    with options.connect(flags) as client, ProgressDisplay(flags, "copying") as display:
        how = options.pick(flags, "number", "pin", "force", "from_token_file")
        copied = client.copy(flags.source, flags.job, progress=display, **how)
    label = f"{copied.label}, " if copied.label else ""
    size = f"{label}{plural(copied.files, 'file')}, {format_size(copied.bytes)}"
    line = f"copied {flags.source} to checkpoint {copied.number} of {copied.job}: {size}"
    show(flags, copied, [line])


def rm(arguments: list[str]) -> None:
    parser = options.command(
        "rm",
        "Remove one checkpoint, a whole job, or all idle jobs that you may see.\n"
        "A pinned checkpoint goes only with its whole job.",
        "ckpt rm sim --number 3",
        "ckpt rm sim",
        "ckpt rm --idle 30d --dry-run",
    )
    add = parser.add_argument
    add("job", metavar="JOB", nargs="?")
    options.add_number(parser, "only this checkpoint")
    add("--idle", metavar="TIME", type=argument(parse_age), help="the jobs not used for this long")
    add("--dry-run", action="store_true", help="with --idle: only show what would go")
    flags = parser.parse_args(arguments)
    if (flags.job is None) == (flags.idle is None):
        parser.error("give either a JOB or --idle TIME")
    if flags.dry_run if flags.idle is None else flags.number is not None:
        parser.error("--dry-run goes with --idle, and --number with a JOB")
    with options.connect(flags) as client:
        if flags.idle is None:
            job = client.remove(flags.job, number=flags.number)
            what = job if flags.number is None else f"checkpoint {flags.number} of {job}"
            return show(flags, {"job": job, "number": flags.number}, [f"removed {what}"])
        jobs = client.remove_idle(flags.idle, dry_run=flags.dry_run)
    total = f"{plural(len(jobs), 'job')}, {format_size(sum(job.bytes for job in jobs))}"
    last = f"{'would remove' if flags.dry_run else 'removed'} {total}"
    return show(flags, jobs, [*job_table(jobs), last] if jobs else [last], flags.dry_run)
