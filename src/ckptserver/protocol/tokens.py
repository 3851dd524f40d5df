"""Tokens, and the proofs that show one without sending its signature.

A token is signed with a server's key, or else it is derived: its claims hold those of a parent,
whose signature is its key. So a holder can hand on fewer rights without asking the server, and a
server that knows nothing of this finds the signature wrong.
"""

import binascii
import hashlib
import hmac
import math
from typing import NamedTuple

from ..model.errors import CheckpointError, Denied
from ..model.fields import dump, load, read_annotated

_PREFIX = "ckpt1"


class Claims(NamedTuple):
    key_id: str
    token_id: str
    owner: str
    job: str | None = None
    """The name of the owner's one job that the token is good for."""
    admin: bool = False
    expires: float | None = None
    issued: float | None = None
    read_only: bool = False
    """Only ever in a derived token, since an older server would ignore it in any other."""
    parent: str | None = None
    """The encoded claims of the token that this one is derived from."""

    def covers(self, other: "Claims") -> bool:
        """Whether the other has no right that these lack, and lasts no longer."""
        own_jobs = other.owner == self.owner and self.job in (None, other.job)
        return (
            (self.admin or (own_jobs and not other.admin))
            and other.read_only >= self.read_only
            and other.end <= self.end
        )

    @property
    def end(self) -> float:
        return math.inf if self.expires is None else self.expires


class Token(NamedTuple):
    claims: str
    """Encoded, exactly as signed. This part travels."""
    signature: bytes

    def __repr__(self) -> str:
        return "Token(...)"

    def reveal(self) -> str:
        return f"{_PREFIX}.{self.claims}.{self.signature.hex()}"


def sign(claims: str, secret: bytes) -> Token:
    return Token(claims, hmac.digest(secret, f"{_PREFIX}.{claims}".encode(), "sha256"))


def issue(claims: Claims, secret: bytes) -> Token:
    fields = claims._asdict() | {"read_only": claims.read_only or None}
    raw = dump({name: value for name, value in fields.items() if value is not None})
    encoded = binascii.b2a_base64(raw, newline=False).decode()
    return sign(encoded.rstrip("=").replace("+", "-").replace("/", "_"), secret)


def derive(parent: Token, claims: Claims) -> Token:
    return issue(claims._replace(parent=parent.claims), parent.signature)


def parse_claims(encoded: str, strict: bool = False) -> Claims:
    """A server must be `strict`, since a claim that it does not know may be a limit."""
    try:
        standard = encoded.replace("-", "+").replace("_", "/") + "=" * (-len(encoded) % 4)
        fields = load(binascii.a2b_base64(standard, strict_mode=True))
        claims = Claims(**read_annotated(Claims, fields))
    except (ValueError, CheckpointError):
        raise Denied("the token is malformed; copy it again, whole") from None
    if strict and fields.keys() - Claims.__annotations__.keys():
        raise Denied("the token is of a later release than this server; upgrade the server")
    return claims


def lineage(encoded: str) -> list[tuple[str, Claims]]:
    """The claims of a token and of its ancestors, encoded and not. The server's own come first."""
    links = [(encoded, parse_claims(encoded, strict=True))]
    while (parent := links[0][1].parent) is not None:
        links.insert(0, (parent, parse_claims(parent, strict=True)))
    return links


def parse_token(text: str, source: str) -> Token:
    """`source` names where the text came from. The text itself is never shown."""
    parts = text.split(".")
    if len(parts) == 3 and parts[0] == _PREFIX and parts[1].isascii():
        try:
            signature = bytes.fromhex(parts[2])
        except ValueError:
            signature = b""
        # One spelling only, so that every altered token is refused.
        if len(signature) == 32 and signature.hex() == parts[2]:
            return Token(parts[1], signature)
    raise Denied(
        f"{source} does not hold a token; "
        "give it the line that `ckpt token` or `ckptserver token` prints"
    )


def binding(role: str, client_hello: bytes, server_hello: bytes, cert: bytes) -> bytes:
    """Names this connection and direction, so that what is signed with it cannot be replayed."""
    seen = b"".join(hashlib.sha256(part).digest() for part in (client_hello, server_hello, cert))
    return role.encode() + seen


def proof(token: Token, role: str, client_hello: bytes, server_hello: bytes, cert: bytes) -> str:
    signed = binding(role, client_hello, server_hello, cert)
    return hmac.digest(token.signature, signed, "sha256").hex()


def proofs_match(given: str, expected: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, expected)
