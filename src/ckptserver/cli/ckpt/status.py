"""`ckpt status`."""

from ...config.units import format_size, format_time
from ...model.fields import Fields
from ...model.names import plural
from . import options
from .display import show
from .listing import pending_lines, table_with_extras


def status(arguments: list[str]) -> None:
    parser = options.command(
        "status",
        "Show the server's space and load, and who it takes you for.",
        "ckpt status",
        "ckpt status --owners",
    )
    parser.add_argument("--owners", action="store_true", help="add what each owner uses")
    flags = parser.parse_args(arguments)
    with options.connect(flags) as client:
        facts = client.status(owners=flags.owners, pending=True)
    lines = _overview(facts)
    if flags.owners:
        columns = ("OWNER", ">JOBS", ">CHECKPOINTS", ">SIZE", ">OF QUOTA")
        lines += [
            "",
            *table_with_extras(columns, map(_owner_row, facts["owners"]), facts["owners"]),
        ]
    show(flags, facts, lines, is_data=True)


def identity(facts: Fields) -> str:
    rights = ["admin"] * facts["admin"] + ["read-only"] * bool(facts.get("read_only"))
    rights += [f"only {job}"] if (job := facts.get("only_job")) else []
    return f"{facts['owner']} ({', '.join(rights)})" if rights else str(facts["owner"])


def _overview(facts: Fields) -> list[str]:
    quota = "no quota" if facts["quota"] is None else f"your quota is {format_size(facts['quota'])}"
    most = facts.get("max_keep", 0)
    asked = f" (up to {most:,} with --keep)" * (most > facts["keep"])
    incomplete = facts.get("pending_complete") is False
    return [
        f"server    ckptserver {facts['version']}, up {format_time(facts['uptime'])}",
        f"you       {identity(facts)}",
        f"space     {format_size(facts['free_bytes'])} free of {format_size(facts['total_bytes'])}",
        f"keeps     {plural(facts['keep'], 'checkpoint')} a job{asked}, {quota}",
        f"stores    {facts['stores_active']} active, {facts['stores_queued']} queued",
        f"restores  {facts['restores_active']} active, {facts['restores_queued']} queued",
        *pending_lines(facts.get("pending", ())),
        *(["pending   not every job was looked at; see `ckpt ls`"] * incomplete),
        *(f"trouble   {trouble['detail']}" for trouble in facts.get("troubles", ())),
    ]


def _owner_row(owner: Fields) -> tuple[object, ...]:
    share = f"{owner['bytes'] / owner['quota']:.0%}" if owner["quota"] else None
    return owner["owner"], owner["jobs"], owner["checkpoints"], format_size(owner["bytes"]), share
