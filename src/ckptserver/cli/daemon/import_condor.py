"""`ckptserver import-condor`."""

import json
import os
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import trio

from ...config.settings import parse_path
from ...config.units import format_size
from ...daemon.condor_wire import importing
from ...daemon.condor_wire.importing import FAILED, IMPORTED, PRESENT, SKIPPED, Outcome, import_file
from ...daemon.logs import configure_logging
from ...daemon.opening import open_service
from ...model.errors import Invalid, reason
from ...model.names import plural, printable
from ...service.coordinator import Service
from ...system.disk.durable import FOLDER_FLAGS
from ..common import argument
from .config import check_own, load_settings, spool_of, subcommand


def import_condor(arguments: list[str]) -> int:
    parser = subcommand(
        "import-condor",
        ("spool", "remote"),
        "Copy the checkpoints of Condor's checkpoint server into a stopped spool.\n"
        "OLD is only read, and a repeat takes only what is new. Exits 1 if a file failed.",
        "ckptserver import-condor /var/lib/condor/ckpt --spool /var/ckpt",
    )
    parser.add_argument("old", metavar="OLD", type=argument(parse_path), help="its CKPT_SERVER_DIR")
    parser.add_argument("--json", action="store_true", help="print every file's outcome as JSON")
    flags = parser.parse_args(arguments)
    settings = load_settings(flags)
    spool, old = spool_of(settings), flags.old
    if Path(os.path.realpath(spool)).is_relative_to(os.path.realpath(old)):
        raise Invalid(f"the spool {spool} lies in {old}, which must stay as it is; choose another")
    check_own(spool)
    configure_logging("critical")
    with ExitStack() as stack:
        try:
            stack.callback(os.close, folder := importing.open_quietly(old, FOLDER_FLAGS))
        except OSError as error:
            raise Invalid(f"cannot read the old spool {old}: {reason(error)}") from None
        service = open_service(stack, settings, create=not settings.no_create).service
        outcomes = trio.run(_import_all, service, spool, folder, flags.json)
    counts = Counter(outcome.result for outcome in outcomes)
    if flags.json:
        print(json.dumps([outcome._asdict() for outcome in outcomes]))
    else:
        size = format_size(sum(outcome.bytes for outcome in outcomes))
        print(
            f"imported {plural(counts[IMPORTED], 'checkpoint')}, {size}; {counts[PRESENT]} "
            f"there already, {counts[SKIPPED]} skipped, {counts[FAILED]} failed"
        )
    if counts[SKIPPED] == len(outcomes) and not any(outcome.job for outcome in outcomes):
        warning = f"{old} has no checkpoint at ADDRESS/OWNER/NAME; is it the CKPT_SERVER_DIR?"
        print(printable(f"ckptserver: warning: {warning}"), file=sys.stderr)
    return 1 if counts[FAILED] else 0


async def _import_all(service: Service, spool: str, old: int, quiet: bool) -> list[Outcome]:
    outcomes = []
    for item in importing.walk(old):
        outcome = item if isinstance(item, Outcome) else await import_file(service, spool, item)
        outcomes.append(outcome)
        if outcome.reason and not quiet:
            print(printable(f"{outcome.result} {outcome.path}: {outcome.reason}"), flush=True)
    return outcomes
