"""`ckpt report`: one HTML page, with no script, that answers "is my work safe?"."""

import sys
from contextlib import closing
from pathlib import Path

from ....client.config import load_config
from ....client.operations import Operations
from ....model.errors import local_failure
from ...streams import writing_stdout
from .. import listing, options
from ..display import show, warn
from .gather import gather_job, gather_site
from .job import job_page
from .site import site_page


def report(arguments: list[str]) -> None:
    parser = options.command(
        "report",
        "Write one HTML page that shows whether the work is safe, worst first: of one job, or of\n"
        "all that you may see. It opens in any browser, and needs no network.",
        "ckpt report --output jobs.html",
        "ckpt report sim --output sim.html",
        "ckpt report --owner alice --since 7d --output alice.html",
        usage="ckpt report [JOB] --output FILE [options]",
        refuses=["--json"],
    )
    add = parser.add_argument
    add("job", metavar="JOB", nargs="?")
    add("--output", "-o", metavar="FILE", required=True, help="where the page goes; - for stdout")
    add("--since", metavar="TIME", type=options.time_span, help="look back for failures (1d)")
    listing.add_filters(parser)
    flags = parser.parse_args(arguments)
    wanted = listing.filters(parser, flags)
    if flags.json:
        parser.error("a report is a page; `ls`, `history` and `doctor` give its facts as JSON")
    if flags.since is not None and flags.job is not None:
        parser.error("--since is for the failures of all jobs, so give no JOB")
    if not flags.output:
        parser.error("--output is empty text; is a variable unset?")
    with closing(Operations(load_config(flags.server, timeout=flags.timeout), warn)) as ops:
        if flags.job is None:
            page = site_page(
                gather_site(ops, wanted, 86400 if flags.since is None else flags.since)
            )
        else:
            page = job_page(gather_job(ops, flags.job))
    if flags.output == "-":
        with writing_stdout():
            sys.stdout.buffer.write(page.html.encode())
        return
    try:
        Path(flags.output).write_bytes(page.html.encode())
    except OSError as error:
        raise local_failure("write", flags.output, error) from None
    show(flags, None, [f"wrote {flags.output}: {page.headline}"])
