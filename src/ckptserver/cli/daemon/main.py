"""The entry point of `ckptserver`."""

import sys
from collections.abc import Callable

import structlog
import trio

from ..._version import __version__
from ...daemon.logs import configure_logging
from ...daemon.main import serve
from ..common import Parser, run_command, say
from . import keys
from .check import check
from .config import (
    add_flags,
    futile_settings,
    load_settings,
    rereading,
    spool_of,
    unknown_variables,
)
from .import_condor import import_condor
from .init import init
from .move import move

log = structlog.get_logger()

_SUBCOMMANDS: dict[str, Callable[[list[str]], int | None]] = {
    "init": init,
    "token": keys.token,
    "revoke": keys.revoke,
    "key": keys.key,
    "check": check,
    "move": move,
    "import-condor": import_condor,
}

_EPILOG = """\
Each option is also a key of the config file (max_stores = 4) and a variable
(CKPTSERVER_MAX_STORES=4). A flag wins over a variable, and a variable over the file.
Times are written 30s, 1h30m, 2d or 01:30:00; sizes 64MiB, 2G.

subcommands, each with its own --help:
  init            make a spool without serving
  token OWNER     print a token
  revoke TOKEN    revoke one
  key             list, rotate or retire the keys that sign tokens
  check           read a stopped spool, and report damage
  move            move a stopped spool's jobs into a bucket
  import-condor   copy the spool of Condor's checkpoint server

examples:
  ckptserver --spool /var/ckpt
  ckptserver --spool /var/ckpt --keep 3 --quota 500G --tls-cert cert.pem --tls-key key.pem
"""


def _serve(arguments: list[str]) -> None:
    parser = Parser(
        prog="ckptserver",
        usage="ckptserver --spool DIR [options]\n       ckptserver SUBCOMMAND ...",
        description="Keep batch jobs' checkpoints, and give them back on any node.",
        epilog=_EPILOG,
    )
    parser.add_argument("--version", action="version", version=f"ckptserver {__version__}")
    add_flags(parser)
    _, unknown = parser.parse_known_args(arguments)
    if unknown and not unknown[0].startswith("-"):
        parser.error(
            f"{unknown[0]!r} is not expected here; a subcommand comes first, "
            f"and is one of {', '.join(_SUBCOMMANDS)}"
        )
    settings = load_settings(flags := parser.parse_args(arguments))
    spool_of(settings)
    configure_logging(settings.log_level)
    for text in (*unknown_variables(), *futile_settings(settings)):
        log.warning("setting-ignored", detail=text)
    trio.run(serve, settings, rereading(flags))


def _dispatch(arguments: list[str]) -> int | None:
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    if not arguments or arguments[0] not in _SUBCOMMANDS:
        _serve(arguments)
        return None
    for text in unknown_variables():
        say("ckptserver", f"warning: {text}")
    return _SUBCOMMANDS[arguments[0]](arguments[1:])


def main() -> int:
    return run_command("ckptserver", lambda: _dispatch(sys.argv[1:]))
