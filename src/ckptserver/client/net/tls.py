"""The client's side of TLS."""

import os
import select
import ssl
from contextlib import suppress
from functools import cache

from ...model.errors import CheckpointError, Invalid, Unavailable, reason
from ...model.fields import Fields, load
from ..config import Endpoint
from .connection import Connection

_system_context = cache(ssl.create_default_context)


def _context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file) if ca_file else _system_context()
    except OSError as error:
        raise Invalid(f"cannot load the CA file {ca_file}: {reason(error)}") from None


def start_tls(connection: Connection, endpoint: Endpoint, ca_file: str | None) -> bytes:
    """Returns the server's certificate in DER, once it is checked."""
    context = _context(ca_file)
    try:
        secured = context.wrap_socket(
            connection.socket, server_hostname=endpoint.host, do_handshake_on_connect=False
        )
        connection.use_tls(secured, (ssl.SSLWantReadError, ssl.SSLWantWriteError))
        while True:
            try:
                secured.do_handshake()
                return secured.getpeercert(binary_form=True) or b""
            except ssl.SSLWantReadError:
                connection.wait(select.POLLIN)
            except ssl.SSLWantWriteError:
                connection.wait(select.POLLOUT)
    except ssl.SSLCertVerificationError as error:
        raise CheckpointError(
            f"the certificate of {endpoint} is not trusted ({error.verify_message}); "
            "check the server's name, and CKPT_CA_FILE",
            "tls",
        ) from None
    except OSError as error:
        raise _handshake_failure(endpoint, error, _plain_answer(connection)) from None


def _handshake_failure(endpoint: Endpoint, error: OSError, answer: Fields) -> CheckpointError:
    """Nobody vouches for the answer, so it may explain the failure and never mean more."""
    if answer.get("code") == "unsupported":
        return CheckpointError(
            f"the server {endpoint} does not offer TLS; name it as ckpt://, or give it --tls-cert",
            "tls",
        )
    cause = answer.get("message") if answer.get("code") == "busy" else reason(error)
    return Unavailable(f"the TLS handshake with {endpoint} failed: {cause}")


def _plain_answer(connection: Connection) -> Fields:
    """The error that a server sent in place of TLS. OpenSSL has eaten its first bytes."""
    with suppress(OSError, ValueError, CheckpointError):
        rest = os.read(connection.socket.fileno(), 4096)
        return load(rest[rest.rindex(b'{"type":') :])
    return {}
