"""`ckpt token`."""

import os
import stat
import sys

from ....protocol.tokens import Claims, parse_claims, parse_token
from ...common import say
from .. import options
from ..display import local_time, show, warn


def token(arguments: list[str]) -> None:
    parser = options.command(
        "token",
        "Print a token with at most your own rights. Keep it as secret as a password.\n"
        "If you use a token yourself, the new one ends when yours does.",
        "ckpt token --expires 30d > laptop.token",
        "ckpt token --job train --read-only --expires 7d > for-bob.token",
    )
    parser.add_argument("--job", metavar="JOB", help="good only for this job")
    parser.add_argument("--read-only", action="store_true", help="good only for reading")
    parser.add_argument(
        "--expires", metavar="TIME", type=options.time_span, help="how long it is good for"
    )
    flags = parser.parse_args(arguments)
    with options.connect(flags) as client:
        made = client.token(**options.pick(flags, "job", "read_only", "expires"))
    claims = parse_claims(parse_token(made, "the new token").claims)
    facts = {
        "token": made,
        "id": claims.token_id,
        "owner": claims.owner,
        "job": claims.job and f"{claims.owner}/{claims.job}",
        "admin": claims.admin,
        "read_only": claims.read_only,
        "expires": claims.expires,
    }
    show(flags, facts, [made], is_data=True)
    mode = os.fstat(sys.stdout.fileno()).st_mode
    if stat.S_ISREG(mode) and mode & stat.S_IROTH:
        warn("everyone who can reach the token's file can read it; protect it with `chmod 600`")
    if sys.stderr.isatty() and not flags.quiet:
        say("ckpt", _describe(claims))


def _describe(claims: Claims) -> str:
    may = "read" if claims.read_only else "read and change"
    jobs = f"{claims.owner}/{claims.job}" if claims.job else f"all of {claims.owner}'s jobs"
    until = "and never expires" if claims.expires is None else f"until {local_time(claims.expires)}"
    return f"the token {claims.token_id} may {may} {'every job' if claims.admin else jobs} {until}"
