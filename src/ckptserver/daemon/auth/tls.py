"""The server's certificate."""

import re
import ssl
from typing import NamedTuple

from ...model.errors import Invalid, reason
from ...system.disk import durable
from .files import check_regular

_FIRST_CERTIFICATE = re.compile("-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.S)


class Tls(NamedTuple):
    context: ssl.SSLContext
    certificate: bytes
    """In DER, for binding proofs to the connection."""


def load_tls(cert_file: str | None, key_file: str | None) -> Tls | None:
    if cert_file is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # A resumed session would show no certificate to bind the proofs to.
    context.num_tickets = 0
    context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
    try:
        for path in (cert_file, key_file or cert_file):
            check_regular(path)
        pem = durable.read_file(cert_file)
        # With no password given, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(cert_file, key_file, password="")
        if durable.read_file(cert_file) != pem:  # every proof would fail
            raise ValueError("it changed while it was being read")
        first = _FIRST_CERTIFICATE.search(pem.decode("latin-1"))
        return Tls(context, ssl.PEM_cert_to_DER_cert(first[0] if first else ""))
    except (OSError, ValueError) as error:
        cause = reason(error) if isinstance(error, OSError) else str(error)
        raise Invalid(
            f"cannot load the certificate {cert_file} with the key {key_file or cert_file} "
            f"({cause}); they must be a matching pair in PEM, with no password"
        ) from None
