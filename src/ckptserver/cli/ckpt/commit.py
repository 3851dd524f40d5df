"""`ckpt commit`."""

from ...runner import commit as program_side
from . import options
from .display import show
from .store import add_notes


def commit(arguments: list[str]) -> None:
    parser = options.command(
        "commit",
        "Under `ckpt run`, say that the job's folder is whole, and wait until it is durable.\n"
        "The server and the timeout are those of `ckpt run`, which reports the checkpoint.",
        "ckpt commit --label step-100",
        refuses=["--server", "--timeout"],
    )
    add_notes(parser)
    parser.add_argument(
        "--saved", metavar="PATH", help="the file or folder that a resume names in CKPT_SAVED"
    )
    parser.add_argument("--pin", metavar="NAME", help="move this pin to the new checkpoint")
    parser.add_argument(
        "--no-wait", action="store_true", help="return once the files are fixed, before the store"
    )
    flags = parser.parse_args(arguments)
    if flags.server is not None or flags.timeout is not None:
        parser.error("give --server and --timeout to `ckpt run`")
    given = options.pick(flags, "label", "saved", "pin")
    show(flags, program_side.commit(meta=dict(flags.meta), wait=not flags.no_wait, **given), [])
