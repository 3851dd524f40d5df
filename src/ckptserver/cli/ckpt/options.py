"""The options that `ckpt`'s commands share."""

from argparse import SUPPRESS, Namespace
from collections.abc import Container
from typing import Any

from ...client.api import Client
from ...config.units import parse_time
from ...model.errors import Invalid
from ...protocol.requests import check_keep
from ..common import Parser, argument
from .display import warn


@argument
def whole_number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise Invalid(f"{text!r} is not a whole number")
    return int(text)


time_span = argument(parse_time)
parsers: dict[str, Parser] = {}
"""Of the commands that have been called, for the completion."""


def command(
    name: str,
    description: str,
    *examples: str,
    usage: str | None = None,
    refuses: Container[str] = (),
) -> Parser:
    """The help leaves out the general options that the command `refuses`, with its own reason."""
    epilog = "examples:\n" + "\n".join(f"  {example}" for example in examples)
    parser = Parser(prog=f"ckpt {name}", usage=usage, description=description, epilog=epilog)
    parsers[name] = parser
    group = parser.add_argument_group("general options")

    def add(*flags: str, help: str, **how: Any) -> None:
        group.add_argument(*flags, help=SUPPRESS if flags[-1] in refuses else help, **how)

    add("--server", metavar="HOST[:PORT]", help="in place of CKPT_SERVER")
    add(
        "--timeout", metavar="TIME", type=time_span, help="give up after this long without progress"
    )
    add("--json", action="store_true", help="print the result as JSON")
    add("-q", "--quiet", action="store_true", help="print only data and problems")
    return parser


def add_number(parser: Parser, help: str, required: bool = False) -> None:
    parser.add_argument("--number", metavar="N", type=whole_number, help=help, required=required)


def add_keep(parser: Parser) -> None:
    parser.add_argument(
        "--keep",
        metavar="N",
        type=argument(lambda text: check_keep(whole_number(text))),
        help="how many checkpoints this job keeps from now on",
    )


def add_run(parser: Parser) -> None:
    parser.add_argument(
        "--run", metavar="N", type=whole_number, help="the run to act as, in place of CKPT_RUN"
    )


def add_transfer_options(parser: Parser, require_help: str) -> None:
    parser.add_argument("--require", metavar="KEY", action="append", default=[], help=require_help)
    parser.add_argument("--compress", action="store_true", help="use zstd, for a slow link")


def add_deadline(parser: Parser) -> None:
    parser.add_argument(
        "--deadline",
        metavar="TIME",
        type=time_span,
        help="give up after this long; the earliest deadline is served first",
    )


def connect(flags: Namespace) -> Client:
    return Client(flags.server, timeout=flags.timeout, on_warning=warn)


def pick(flags: Namespace, *names: str) -> dict[str, Any]:
    """The flags that go on as keyword arguments of the same names."""
    return {name: getattr(flags, name) for name in names}
