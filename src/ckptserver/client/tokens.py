"""Making a token with at most the caller's own rights."""

import os
import time

from ..config.units import format_time, parse_time
from ..model.errors import Denied, Invalid, failure
from ..model.fields import optional, required
from ..model.limits import MAX_TOKEN_BYTES
from ..model.names import parse_job
from ..protocol import requests, tokens
from ..protocol.tokens import Token
from .operations import Operations, Time


def make_token(ops: Operations, job: str | None, read_only: bool, expires: Time | None) -> Token:
    """All limits are added here, so nobody on the way to the server can take one out."""
    lifetime = None if expires is None else parse_time(expires)
    if lifetime == 0:
        raise Invalid("a token's time to expire must be more than zero")
    requests.Status(job=job)  # a bad name is refused before the server is asked
    parent = ops.config.token or _ask_server(ops)
    if ops.config.token is None and job is None and not read_only and lifetime is None:
        return parent
    own, now = tokens.parse_claims(parent.claims), time.time()
    if own.end <= now:
        raise Denied("your token has expired, so none can be made from it; ask for a new one")
    claims = own._replace(
        token_id=os.urandom(8).hex(),
        issued=round(now, 3),
        read_only=own.read_only or bool(read_only),
    )
    if job is not None:
        owner, name = parse_job(job, own.owner)
        claims = claims._replace(owner=owner, job=name, admin=False)
        if not own.covers(claims):
            allowed = f"{own.owner}'s jobs" if own.job is None else f"{own.owner}/{own.job}"
            raise Denied(f"{owner}/{name} is not yours: you may use only {allowed}")
    if lifetime is not None:
        if (end := round(now + lifetime, 3)) > own.end:
            ops.warn(f"the new token expires with your own, in {format_time(own.end - now)}")
        claims = claims._replace(expires=min(end, own.end))
    token = tokens.derive(parent, claims)
    if (size := len(token.reveal())) > MAX_TOKEN_BYTES:
        raise failure(
            "limit",
            f"the token would have {size} bytes, and the limit is {MAX_TOKEN_BYTES}; "
            "a token holds all that it was made from, so make it from an earlier one",
        )
    return token


def _ask_server(ops: Operations) -> Token:
    answer = ops.ask(requests.Token())
    if (sealed := optional(answer, "munge", str)) is None:
        return tokens.parse_token(required(answer, "token", str), "the server's answer")
    from .net.munge import unseal  # ctypes is slow to import

    return tokens.parse_token(unseal(sealed, ops.config), "the server's answer")
