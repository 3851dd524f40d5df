"""`ckptserver token`, `revoke` and `key`. They work beside a running daemon."""

import functools
import os
import shlex
import sys
import time
from argparse import Namespace

from ...config.units import parse_time
from ...daemon.auth.keyring import Keyring, edit_keyring, read_keyring
from ...model.errors import CheckpointError, Invalid
from ...model.names import check_owner, parse_job, printable
from ...protocol import tokens
from ...storage.local.layout import Layout
from ..common import argument, say
from .config import load_settings, spool_of, subcommand

_SETTINGS = ("spool", "key_file")
# Other programs take an action in the place where `token` takes an owner.
_ACTIONS = (
    *("add", "check", "create", "delete", "generate", "help", "info", "inspect", "issue", "list"),
    *("ls", "make", "new", "remove", "renew", "retire", "revoke", "rm", "rotate", "show", "verify"),
)
_NO_ACTIONS = (
    "`token` takes no action, and the server keeps no list of tokens; "
    "see `ckptserver token --help`, `ckptserver revoke` and `ckptserver key list`"
)


def _key_file(flags: Namespace, must_exist: bool = True) -> str:
    settings = load_settings(flags)
    path = settings.key_file or Layout(spool_of(settings)).key
    try:
        os.stat(path)
    except FileNotFoundError:
        if must_exist or not settings.key_file:
            raise CheckpointError(
                f"there is no key file {path}; check the path, or start the daemon once to make it"
            ) from None
    return path


def token(arguments: list[str]) -> None:
    parser = subcommand(
        "token",
        _SETTINGS,
        "Print a token. Keep it as secret as a password.",
        "ckptserver token alice --spool /var/ckpt > alice.token",
        "ckptserver token alice --spool /var/ckpt --job sim --expires 14d",
        "ckptserver token shadow --spool /var/ckpt --admin",
    )
    parser.add_argument("owner", metavar="OWNER", type=argument(check_owner))
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--job", metavar="NAME", help="good only for the job OWNER/NAME")
    scope.add_argument("--admin", action="store_true", help="good for every owner's jobs")
    parser.add_argument("--read-only", action="store_true", help="good only for reading")
    parser.add_argument(
        "--expires", metavar="TIME", type=argument(parse_time), help="how long it is good for"
    )
    flags, unknown = parser.parse_known_args(arguments)
    like_action = flags.owner.lower() in _ACTIONS
    if unknown and like_action:
        raise Invalid(f"give only an OWNER: {_NO_ACTIONS}")
    flags = parser.parse_args(arguments)
    if flags.expires == 0:
        parser.error("--expires must be more than zero")
    job = None if flags.job is None else parse_job(f"{flags.owner}/{flags.job}", flags.owner).name
    expires = None if flags.expires is None else round(time.time() + flags.expires, 3)
    keyring = read_keyring(_key_file(flags))
    made = keyring.issue(flags.owner, job, flags.admin, expires, flags.read_only)
    if job is not None and job.startswith(f"{flags.owner}/"):
        say("ckptserver", f"note that this token is for the job {flags.owner}/{job}")
    if like_action:
        whose = f"this token is for an owner called {flags.owner!r}"
        say("ckptserver", f"note that {whose}: {_NO_ACTIONS}")
    print(made.reveal())
    if sys.stderr.isatty():
        token_id = tokens.parse_claims(made.claims).token_id
        say("ckptserver", f"its id, for revoking it, is {token_id}")


def revoke(arguments: list[str]) -> None:
    parser = subcommand(
        "revoke",
        _SETTINGS,
        "Revoke a token, or all of an owner's, and with them every token made from them.\n"
        "A running daemon refuses their next request.",
        "ckptserver revoke - --spool /var/ckpt < alice.token",
        "ckptserver revoke --owner alice --spool /var/ckpt",
    )
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument(
        "token", metavar="TOKEN", nargs="?", help="the token, its id, or - to read one a line"
    )
    which.add_argument(
        "--owner",
        metavar="NAME",
        type=argument(check_owner),
        action="append",
        help="every token that this owner has had until now; it can repeat",
    )
    flags = parser.parse_args(arguments)
    path = _key_file(flags)
    if owners := flags.owner:
        edit_keyring(path, lambda ring: functools.reduce(Keyring.with_revoked_owner, owners, ring))
        for owner in owners:
            print(printable(f"revoked every token that {owner} has had until now in {path}"))
        return
    given = sys.stdin.read().split() if flags.token == "-" else [flags.token]
    ids = [_token_id(each, path) for each in given or [""]]
    edit_keyring(path, lambda keyring: functools.reduce(Keyring.with_revoked, ids, keyring))
    for token_id in ids:
        print(f"revoked the token {token_id} in {path}")


def _token_id(given: str, key_file: str) -> str:
    if os.path.isfile(given):
        raise Invalid(f"{given} is a file; write `ckptserver revoke - < {shlex.quote(given)}`")
    if "." not in given:
        return given
    claims = tokens.parse_token(given, "TOKEN").claims
    read_keyring(key_file).token_for(claims)
    return tokens.parse_claims(claims).token_id


def key(arguments: list[str]) -> None:
    parser = subcommand(
        "key",
        _SETTINGS,
        "list: show the keys.\n"
        "rotate: add a key, which signs from now on. Earlier tokens stay good.\n"
        "retire ID: drop a key, and with it every token that it signed.",
        "ckptserver key rotate --spool /var/ckpt",
    )
    parser.add_argument("action", choices=("list", "rotate", "retire"))
    parser.add_argument("id", metavar="ID", nargs="?")
    flags = parser.parse_intermixed_args(arguments)
    if (flags.action == "retire") != (flags.id is not None):
        raise Invalid("`retire` needs a key's id, and the other actions take none")
    path = _key_file(flags, must_exist=flags.action != "rotate")
    if flags.action == "rotate":
        keyring = edit_keyring(path, Keyring.with_new_key)
    elif flags.action == "retire":
        keyring = edit_keyring(path, lambda keyring: keyring.without_key(flags.id))
    else:
        keyring = read_keyring(path)
    *earlier, signing = keyring.keys
    print(*(f"{key_id} verifies" for key_id in earlier), f"{signing} signs", sep="\n")
