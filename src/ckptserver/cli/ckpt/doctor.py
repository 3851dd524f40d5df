"""`ckpt doctor`."""

from ...client.config import load_config
from ...client.doctor import Doctor
from . import options
from .display import show, warn

_TIMEOUT_SECONDS = 5.0


def doctor(arguments: list[str]) -> None:
    parser = options.command(
        "doctor",
        "Check that this host can use the server, and name what recent failures have in common.\n"
        "It looks at the transfers and jobs that you may see, so an admin learns the most.",
        "ckpt doctor",
        "ckpt doctor --since 2h --json",
    )
    parser.add_argument(
        "--since", metavar="TIME", type=options.time_span, default="1d", help="look back (1d)"
    )
    flags = parser.parse_args(arguments)
    timeout = _TIMEOUT_SECONDS if flags.timeout is None else flags.timeout
    config = load_config(flags.server, timeout=timeout)
    found = Doctor(flags.since)
    found.examine(config, warn)
    result = {
        "checks": found.checks,
        "suspects": found.suspects,
        "stuck": [*found.stuck.values()],
        "overdue": [*found.overdue.values()],
        "pending": [step for steps in found.pending.values() for step in steps],
    }
    lines = (f"{each['state']:<9}{each['check']:<12}{each['detail']}" for each in found.checks)
    show(flags, result, lines, is_data=True)
    if found.error is not None:
        raise found.error
