"""The client's side of TLS."""

import os
import select
import ssl
from functools import lru_cache

from ..model.errors import CheckpointError, Invalid, Unavailable, reason
from .config import Endpoint
from .connection import Connection


def _context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file) if ca_file else _system_context()
    except OSError as error:
        raise Invalid(f"cannot load the CA file {ca_file}: {reason(error)}") from None


@lru_cache(1)
def _system_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def start_tls(connection: Connection, endpoint: Endpoint, ca_file: str | None) -> bytes:
    """Returns the server's certificate in DER, once it is checked."""
    context = _context(ca_file)
    try:
        secured = context.wrap_socket(
            connection.socket, server_hostname=endpoint.host, do_handshake_on_connect=False
        )
        connection.socket, connection.encrypted = secured, True
        connection.would_block = (ssl.SSLWantReadError, ssl.SSLWantWriteError)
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
        # A server at its limit also says so in plain text, so that is worth a retry.
        plain = getattr(error, "reason", None) == "WRONG_VERSION_NUMBER"
        if plain and b"TLS" in _leftover(connection):
            raise CheckpointError(
                f"the server {endpoint} does not offer TLS; name it as ckpt://, or give it "
                "--tls-cert",
                "tls",
            ) from None
        raise Unavailable(f"the TLS handshake with {endpoint} failed: {reason(error)}") from None


def _leftover(connection: Connection) -> bytes:
    """What OpenSSL did not read of an answer that was no TLS."""
    try:
        return os.read(connection.socket.fileno(), 4096)
    except OSError:
        return b""
