"""`ckptserver check`."""

import json
from contextlib import ExitStack
from itertools import chain

import attrs

from ...config.units import format_size
from ...daemon.logs import configure_logging
from ...daemon.opening import open_service
from ...model.errors import Damaged
from ...model.names import plural, printable
from ...service.maintenance.check import Finding, Report
from .config import check_own, load_settings, spool_of, subcommand


def check(arguments: list[str]) -> int:
    parser = subcommand(
        "check",
        ("spool", "remote"),
        "Read every checkpoint of a stopped spool, and compare it with its manifest.\n"
        "It changes nothing without --repair, and never deletes. Exits 7 if it finds damage.",
        "ckptserver check --spool /var/ckpt",
    )
    parser.add_argument(
        "--repair",
        action="store_true",
        help="mark damaged checkpoints, clear wrong marks, and rewrite unreadable job records",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    flags = parser.parse_args(arguments)
    settings = load_settings(flags)
    spool_of(settings)
    configure_logging("critical")
    report = Report()
    with ExitStack() as stack:
        service, spool, *_ = open_service(stack, settings, create=False)
        if flags.repair:
            check_own(spool.layout.format)
        nameless = (Finding(path, None, "no file names its job") for path in spool.nameless())
        for finding in chain(service.check(flags.repair, report), nameless):
            report.findings.append(finding)
            if not flags.json:
                print(printable(str(finding)), flush=True)
    if flags.json:
        print(json.dumps(attrs.asdict(report)))
    else:
        print(
            f"checked {plural(report.checkpoints, 'checkpoint')} of {plural(report.jobs, 'job')}, "
            f"{format_size(report.bytes)}: {plural(len(report.findings), 'problem')}"
        )
    return Damaged.exit_status if any(not each.mended for each in report.findings) else 0
