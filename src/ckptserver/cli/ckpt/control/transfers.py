"""`ckpt transfers` and `ckpt cancel`."""

from ....client.results import TransferInfo
from ....config.units import format_size, format_time
from .. import options
from ..display import show, table


def transfers(arguments: list[str]) -> None:
    parser = options.command(
        "transfers",
        "List the stores and restores that run or wait, on every server in the list.\n"
        "You see those of your own jobs, and an admin sees all.",
        "ckpt transfers",
        "ckpt transfers sim --json",
    )
    parser.add_argument("job", metavar="JOB", nargs="?", help="only this job's")
    flags = parser.parse_args(arguments)
    with options.connect(flags) as client:
        found = client.transfers(flags.job)
    show(flags, found, _lines(found) if found else ["no transfers"], is_data=bool(found))


def _lines(found: list[TransferInfo]) -> list[str]:
    columns = ["ID", "JOB", "KIND", "USER", "HOST", "STATE", ">DONE", ">OF", ">SPEED", ">AGE"]
    if len({each.server for each in found}) == 1:
        return table(columns, map(_row, found))
    return table([*columns, "SERVER"], ([*_row(each), each.server] for each in found))


def _row(each: TransferInfo) -> list[object]:
    return [
        each.id,
        each.job,
        each.direction if each.part is None else f"{each.direction} part {each.part}",
        each.user + " (read-only)" * each.read_only,
        each.host,
        each.state if each.position is None else f"{each.state} #{each.position}",
        format_size(each.done),
        None if each.total is None else format_size(each.total),
        f"{format_size(each.rate)}/s" if each.state == "moving" else None,
        format_time(each.seconds),
    ]


def cancel(arguments: list[str]) -> None:
    parser = options.command(
        "cancel",
        "End a store or a restore. Its client fails, and does not try it again.\n"
        "The job's earlier checkpoints stay, and its later ones are stored as usual.",
        "ckpt cancel 3f9c1a7e52d0",
    )
    parser.add_argument("id", metavar="ID", help="as `ckpt transfers` shows it")
    flags = parser.parse_args(arguments)
    with options.connect(flags) as client:
        ended = client.cancel(flags.id)
    what = f"the {ended.direction} of {ended.job} by {ended.user} on {ended.host}"
    show(flags, ended, [f"cancelled {what}, after {format_size(ended.done)}"])
