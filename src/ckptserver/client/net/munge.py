"""Logging in with MUNGE, where there is no token and the server offers it."""

import pwd

from ...model.errors import Denied, Unavailable
from ...model.fields import Fields, optional
from ...protocol.tokens import binding
from ...system import munge
from ..config import Config
from .connection import Connection

# The largest means "anyone" to MUNGE.
_UIDS = range((1 << 32) - 1)


def log_in(
    connection: Connection, config: Config, transcript: tuple[bytes, bytes, bytes], auth: Fields
) -> None:
    # Never the server's own word: it could then collect credentials that Slurm would take.
    server_uid = _uid_of(config.server_user)
    try:
        ours = munge.encode(binding("client", *transcript), server_uid, config.munge_socket)
    except munge.MungeError as error:
        raise Denied(
            f"there is no token, and MUNGE does not work on this host ({error}); "
            "start munged, or set CKPT_TOKEN"
        ) from None
    theirs = optional(connection.call(auth | {"munge": ours}, "welcome"), "munge", str)
    try:
        proved = munge.decode(theirs or "", config.munge_socket)
    except munge.MungeError as error:
        if error.passing:
            raise Unavailable(f"munged does not answer on this host ({error})") from None
        proved = None
    if proved != (server_uid, binding("server", *transcript)):
        raise Denied(
            f"the server {connection.server} could not prove with MUNGE that it runs as "
            f"{config.server_user}; check CKPT_SERVER"
        )


def unseal(credential: str, config: Config) -> str:
    """A secret that the server has encrypted for us."""
    try:
        uid, secret = munge.decode(credential, config.munge_socket)
    except munge.MungeError as error:
        kind = Unavailable if error.passing else Denied
        raise kind(f"MUNGE cannot open the server's answer ({error})") from None
    if uid != _uid_of(config.server_user):
        raise Denied(f"the answer is not from {config.server_user}; check CKPT_SERVER")
    return secret.decode(errors="replace")


def _uid_of(user: str) -> int:
    if user.isascii() and user.isdigit() and len(user) < 11 and int(user) in _UIDS:
        return int(user)
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise Denied(
            f"there is no token, and MUNGE needs the server's account, but this host has no user "
            f"{user}; set CKPT_SERVER_USER to its name or uid, or set CKPT_TOKEN"
        ) from None
