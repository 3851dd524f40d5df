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
    flags = parser.parse_args(arguments)
    if flags.server is not None or flags.timeout is not None:
        parser.error("give --server and --timeout to `ckpt run`")
    show(
        flags, program_side.commit(label=flags.label, meta=dict(flags.meta), saved=flags.saved), []
    )
