"""Tokens, and the proofs that show one without sending its signature."""

import binascii
import hashlib
import hmac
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
    raw = dump({name: value for name, value in claims._asdict().items() if value is not None})
    encoded = binascii.b2a_base64(raw, newline=False).decode()
    return sign(encoded.rstrip("=").replace("+", "-").replace("/", "_"), secret)


def parse_claims(encoded: str) -> Claims:
    try:
        standard = encoded.replace("-", "+").replace("_", "/") + "=" * (-len(encoded) % 4)
        fields = load(binascii.a2b_base64(standard, strict_mode=True))
        return Claims(**read_annotated(Claims, fields))
    except (ValueError, CheckpointError):
        raise Denied("the token is malformed; copy it again, whole") from None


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
    raise Denied(f"{source} does not hold a token; give it the line that `ckptserver token` prints")


def binding(role: str, client_hello: bytes, server_hello: bytes, cert: bytes) -> bytes:
    """Names this connection and direction, so that what is signed with it cannot be replayed."""
    seen = b"".join(hashlib.sha256(part).digest() for part in (client_hello, server_hello, cert))
    return role.encode() + seen


def proof(token: Token, role: str, client_hello: bytes, server_hello: bytes, cert: bytes) -> str:
    signed = binding(role, client_hello, server_hello, cert)
    return hmac.digest(token.signature, signed, "sha256").hex()


def proofs_match(given: str, expected: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, expected)
