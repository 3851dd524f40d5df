"""The commands that read a checkpoint: `ckpt restore`, `ckpt cat` and `ckpt files`."""

import stat
import sys

from ...client.restore.checkpoint import Checkpoint
from ...client.restore.merge import ALL_PARTS
from ...client.results import FileInfo
from ...config.units import format_size
from ...model.blocks import BLOCK_SIZE
from ...model.errors import Damaged, Invalid
from ...model.names import some_names
from ...model.tree import FILE, FOLDER, LINK
from ...system.disk import durable
from ..common import Parser, say
from ..streams import writing_stdout
from . import options
from .display import ProgressDisplay, local_time, show, table

_WHICH = ("number", "label", "pin", "part")
_CHOICE = (*_WHICH, "require", "force", "compress")
_TYPE_BITS = {FILE: stat.S_IFREG, FOLDER: stat.S_IFDIR, LINK: stat.S_IFLNK}


def _add_choice(parser: Parser, part_help: str) -> None:
    parser.add_argument("job", metavar="JOB")
    options.add_number(parser, "this checkpoint, and no other")
    parser.add_argument("--label", metavar="L", help="the newest checkpoint with this label")
    parser.add_argument("--pin", metavar="NAME", help="the checkpoint with this pin, and no other")
    parser.add_argument("--part", metavar="I[/N]", help=part_help)


def _add_fetching(parser: Parser) -> None:
    _add_choice(parser, "this part, from 0, or `all` as one tree; it never falls back")
    options.add_transfer_options(
        parser, "a platform key that must match, or KEY=VALUE to state what is used here"
    )
    parser.add_argument("--force", action="store_true", help="go on despite --require")


def _add_paths(parser: Parser) -> None:
    parser.add_argument(
        "paths", metavar="PATH", nargs="*", default=[], help="only these files or folders"
    )


def restore(arguments: list[str]) -> None:
    parser = options.command(
        "restore",
        "Restore the newest good checkpoint. The folder changes only when all is fetched and\n"
        "checked. Exit 3, and no other status, means that there is no such checkpoint.",
        "ckpt restore sim --to /scratch/sim",
        "ckpt restore sim --label step-100 --to state --exact",
        "ckpt restore sim logs out/energy.dat --to look",
        "ckpt restore train --pin best --to model",
        "ckpt restore fluid --part all --to results",
        usage="ckpt restore JOB [PATH...] [options]",
    )
    _add_fetching(parser)
    _add_paths(parser)
    parser.add_argument("--to", metavar="DIR", default=".", help="the folder to fill (default .)")
    parser.add_argument(
        "--exact", action="store_true", help="delete all else that DIR holds, or each PATH in it"
    )
    options.add_deadline(parser)
    flags = parser.parse_intermixed_args(arguments)
    with options.connect(flags) as client, ProgressDisplay(flags, "restoring") as display:
        how = options.pick(flags, *_CHOICE, "exact", "deadline")
        restored = client.restore(
            flags.job, flags.to, paths=flags.paths or None, progress=display, **how
        )
    which = f"checkpoint {restored.number} of {restored.job}"
    if flags.part is not None:
        which = f"all of {which}" if flags.part == ALL_PARTS else f"part {flags.part} of {which}"
    if flags.paths:
        which = f"{some_names(flags.paths)} from {which}"
    summary = display.summary(restored)
    show(flags, restored, [f"restored {which} into {flags.to}: {summary}"])
    if restored.finished and not flags.quiet:
        say("ckpt", f"{restored.job} has finished; this checkpoint holds its results")


def cat(arguments: list[str]) -> None:
    parser = options.command(
        "cat",
        "Write one file of the newest good checkpoint to stdout. Every byte is checked first,\n"
        "and only exit 0 means that the output is whole.",
        "ckpt cat sim state/step.txt",
        "ckpt cat sim | gunzip > image          # FILE may be left out if there is only one",
        usage="ckpt cat JOB [FILE] [options]",
        refuses=["--json"],
    )
    _add_fetching(parser)
    parser.add_argument("file", metavar="FILE", nargs="?")
    flags = parser.parse_intermixed_args(arguments)
    if flags.json:
        parser.error("cat writes the file itself, so it has no --json")
    written, tried = 0, set()
    with options.connect(flags) as client:
        while True:
            number = None
            try:
                with client.checkpoint(flags.job, **options.pick(flags, *_CHOICE)) as saved:
                    number = saved.number
                    with saved.open(flags.file or _only_file(saved)) as file:
                        while data := file.read(BLOCK_SIZE):
                            with writing_stdout():
                                durable.write_all(sys.stdout.fileno(), data)
                            written += len(data)
                return
            except Damaged:
                # An older checkpoint can take over only while nothing has been written.
                if written or flags.part is not None or number is None or number in tried:
                    raise
                tried.add(number)


def _only_file(saved: Checkpoint) -> str:
    if len(saved.names) != 1:
        raise Invalid(f"name a FILE: checkpoint {saved.number} has {some_names(saved.names)}")
    return saved.names[0]


def files(arguments: list[str]) -> None:
    parser = options.command(
        "files",
        "List the files, folders and links of the newest good checkpoint, without fetching them.",
        "ckpt files sim",
        "ckpt files train logs --pin best",
        "ckpt files fluid --number 7 --part 0 --json",
        usage="ckpt files JOB [PATH...] [options]",
    )
    _add_choice(parser, "this part, from 0, in place of all")
    _add_paths(parser)
    flags = parser.parse_intermixed_args(arguments)
    with options.connect(flags) as client:
        how = options.pick(flags, *_WHICH)
        found = client.files(flags.job, paths=flags.paths or None, **how)
    show(flags, found, [] if flags.json else _table(found), is_data=True)


def _table(found: list[FileInfo]) -> list[str]:
    first = 0 if any(each.part is not None for each in found) else 1
    columns = (">PART", "MODE", ">SIZE", "MODIFIED", "PATH")
    return table(columns[first:], (_row(each)[first:] for each in found))


def _row(file: FileInfo) -> tuple[object, ...]:
    mode = stat.filemode(_TYPE_BITS[file.type] | file.mode)
    size = format_size(file.size) if file.type == FILE else None
    ending = {FOLDER: "/", LINK: f" -> {file.target}"}.get(file.type, "")
    try:
        modified = local_time(file.mtime)
    except (OverflowError, OSError, ValueError):  # past the calendar's end
        modified = None
    return file.part, mode, size, modified, file.path + ending
