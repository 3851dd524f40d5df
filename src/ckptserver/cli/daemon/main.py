"""The entry point of `ckptserver`."""

import sys
from collections.abc import Callable

import trio

from ..._version import __version__
from ...daemon.logs import configure_logging
from ...daemon.main import serve
from ..common import Parser, run_command
from . import keys
from .check import check
from .config import add_flags, load_settings, spool_of
from .import_condor import import_condor
from .init import init
from .move import move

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
Times are written 30s, 5m, 2d; sizes 64MiB, 2G.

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
    settings = load_settings(parser.parse_args(arguments))
    spool_of(settings)
    configure_logging(settings.log_level)
    trio.run(serve, settings)


def main() -> int:
    arguments = sys.argv[1:]
    if arguments and arguments[0] in _SUBCOMMANDS:
        return run_command("ckptserver", lambda: _SUBCOMMANDS[arguments[0]](arguments[1:]))
    return run_command("ckptserver", lambda: _serve(arguments))
