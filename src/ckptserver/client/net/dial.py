"""Opening a connection: the local socket or TCP, TLS, the greetings and the proofs."""

import os
import select
import socket
import threading
import time
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from ...config.address import local_socket_name
from ...model.errors import CANCELLED, Denied, Unavailable, reason
from ...model.fields import Fields, dump, optional
from ...protocol import frames, tokens
from ...protocol.requests import Request
from ...protocol.tokens import Token
from ...system.platform import this_platform
from ...system.users import is_somebody, peer_uid, user_name
from ..config import Config, Endpoint
from .connection import Connection
from .retry import WAIT_SLICE, RetryPolicy

_CONNECT_SECONDS = 5.0
_WILDCARDS = ("0.0.0.0", "::")

Purpose = Request | None
"""The request to come, so that the server can record it if it denies us."""
_Address = tuple[socket.AddressFamily, Any]
_Transcript = tuple[bytes, bytes, bytes]

_transcripts: WeakKeyDictionary[Connection, _Transcript] = WeakKeyDictionary()


def dial(
    config: Config, endpoint: Endpoint, policy: RetryPolicy, purpose: Purpose, patience: float
) -> Connection:
    """`patience` is how long the server may be silent before its hello."""
    addresses = _resolve(endpoint, policy)
    connection, doubt = None, None
    if config.token is None:
        connection, doubt = _connect_local(config, endpoint, addresses, policy, patience)
    try:
        if connection is not None:
            transcript = _greet(connection, b"")
            # The socket is named after the port alone, so it may be another address's daemon.
            served = optional(connection.hello, "addresses", list) or []
            if not any(host in served for host in (*_WILDCARDS, *(a[0] for _, a in addresses))):
                connection.close()
                connection = None
        if connection is None:
            connection = _connect_tcp(endpoint, addresses, policy, patience)
            certificate = b""
            if endpoint.tls:
                from .tls import start_tls  # ssl is slow to import

                certificate = start_tls(connection, endpoint, config.ca_file)
            transcript = _greet(connection, certificate)
        _transcripts[connection] = transcript
        _authenticate(connection, config, transcript, purpose)
    except BaseException as error:
        if connection is not None:
            connection.close()
        if doubt and isinstance(error, Denied):
            raise Denied(doubt) from None
        raise
    return connection


def _unreachable(endpoint: Endpoint, cause: str) -> Unavailable:
    return Unavailable(
        f"cannot reach the server {endpoint}: {cause}; check that it runs, and CKPT_SERVER"
    )


def _resolve(endpoint: Endpoint, policy: RetryPolicy) -> list[_Address]:
    """In a thread, since a resolver that gets no answer blocks for long."""
    # Text would go through the idna codec, which is slow to import.
    host = endpoint.host.encode() if endpoint.host.isascii() else endpoint.host
    found: list[_Address] = []
    cause = "bad name"

    def look_up() -> None:
        nonlocal cause
        try:
            answer = socket.getaddrinfo(host, endpoint.port, type=socket.SOCK_STREAM)
            found.extend((family, address) for family, *_, address in answer)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or cause

    began, thread = time.monotonic(), threading.Thread(target=look_up, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # the job may have no more threads, or Python is exiting
        look_up()
    else:
        thread.join(WAIT_SLICE)
    while thread.is_alive():
        policy.check()
        policy.warn_if_long(began, f"the name of the server {endpoint} has not resolved")
        thread.join(WAIT_SLICE)
        policy.active()
    if not found:
        raise _unreachable(endpoint, cause)
    return found


def _is_this_host(family: socket.AddressFamily, address: Any) -> bool:
    """A datagram socket sends nothing when it connects, and shows which route it would take."""
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            ours = probe.getsockname()[0]
            return bool(ours == probe.getpeername()[0] or ours.startswith("127."))
    except OSError:
        return False


def _connect_local(
    config: Config,
    endpoint: Endpoint,
    addresses: list[_Address],
    policy: RetryPolicy,
    patience: float,
) -> tuple[Connection | None, str | None]:
    """The connection, or else why the socket that is there cannot be trusted."""
    if not any(_is_this_host(*address) for address in addresses):
        return None, None
    try:
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    except OSError as error:
        raise _unreachable(endpoint, reason(error)) from None
    try:
        sock.connect(local_socket_name(endpoint.port))
        uid = peer_uid(sock)
    except OSError as error:
        sock.close()
        if isinstance(error, BlockingIOError):
            raise _unreachable(endpoint, "it has too many connections waiting") from None
        return None, None
    if is_somebody(uid) and (uid in (0, os.geteuid()) or user_name(uid) == config.server_user):
        return Connection(sock, str(endpoint), policy, patience), None
    sock.close()
    return None, (
        f"the local socket of port {endpoint.port} belongs to the user {user_name(uid)}; "
        "if that is the server's account, name it in CKPT_SERVER_USER, and otherwise use a token"
    )


def _connect_tcp(
    endpoint: Endpoint, addresses: list[_Address], policy: RetryPolicy, patience: float
) -> Connection:
    causes = []
    for family, address in addresses:
        try:
            with ExitStack() as on_failure:
                sock = on_failure.enter_context(socket.socket(family))
                connection = Connection(sock, str(endpoint), policy, patience)
                _connect(connection, address)
                on_failure.pop_all()
                return connection
        except OSError as error:
            causes.append(reason(error))
    raise _unreachable(endpoint, causes[0])


def _connect(connection: Connection, address: Any) -> None:
    sock = connection.socket
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        sock.connect(address)
    except BlockingIOError:
        try:
            connection.wait(select.POLLOUT, _CONNECT_SECONDS)
        except Unavailable:
            raise TimeoutError("it does not answer") from None
        if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code)) from None


def _greet(connection: Connection, certificate: bytes) -> _Transcript:
    hello = {
        "type": "hello",
        "versions": [frames.VERSION],
        "nonce": os.urandom(16).hex(),
        "platform": this_platform(),
        "features": [CANCELLED],
    }
    ours = dump(hello)
    return ours, connection.greet(ours), certificate


class _TooOld(Denied): ...


def prove(connection: Connection, token: Token, role: str = "source") -> Fields:
    """Shows the server on this connection, and nobody else, that we hold the token."""
    if not connection.offers("tokens") and tokens.parse_claims(token.claims).parent is not None:
        raise _TooOld(
            f"the server {connection.server} is too old for a token that is read-only or made "
            "from another; upgrade it"
        )
    return {"claims": token.claims, "proof": tokens.proof(token, role, *_transcripts[connection])}


def _authenticate(
    connection: Connection, config: Config, transcript: _Transcript, purpose: Purpose
) -> None:
    token = config.token
    about = {"type": purpose and purpose.kind, "job": getattr(purpose, "job", None)}
    auth: Fields = {"type": "auth", "purpose": about}
    if token is None and connection.offers("munge"):
        from .munge import log_in  # ctypes is slow to import

        log_in(connection, config, transcript, auth)
        return
    if token is None:
        connection.call(auth | {"user": user_name(os.geteuid())}, "welcome")
        return
    try:
        auth |= prove(connection, token, "client")
    except _TooOld as error:
        if len(config.endpoints) > 1:  # amid an upgrade, the next one may know it
            raise Unavailable(str(error), retry=False) from None
        raise
    proof = optional(connection.call(auth, "welcome"), "proof", str) or ""
    if not tokens.proofs_match(proof, tokens.proof(token, "server", *transcript)):
        raise Denied(
            f"the server {connection.server} could not prove that it issued the token; "
            "check CKPT_SERVER"
        )
