"""Listening sockets, and an accept loop that no failure ends."""

import errno
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

import trio

from ..config.address import format_host_port, local_socket_name
from ..model.errors import SHORTAGE_ERRNOS, CheckpointError, reason
from .tasks import Tasks

_BACKLOG = 4096
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
_PAUSE_WHEN_SHORT = 0.05


def listen_tcp(stack: ExitStack, host: str, port: int, flag: str) -> list[socket.socket]:
    """On every address of `host`, or of this machine if it is empty, and all on one port."""
    listeners: list[socket.socket] = []
    try:
        found = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        for family, address in sorted({(family, address) for family, *_, address in found}):
            shared_port = listeners[0].getsockname()[1] if listeners else port
            try:
                sock = socket.create_server(
                    (address[0], shared_port, *address[2:]), family=family, backlog=_BACKLOG
                )
            except OSError as error:
                if family == socket.AF_INET6 and listeners and error.errno in _NO_IPV6:
                    continue
                raise
            listeners.append(stack.enter_context(sock))
    except (OSError, UnicodeError) as error:
        cause = reason(error).partition(" (")[0] if isinstance(error, OSError) else "bad host name"
        where = format_host_port(host, port)
        raise CheckpointError(f"cannot listen on {where}: {cause}; change {flag}") from None
    return listeners


def listen_local(stack: ExitStack, port: int) -> socket.socket:
    sock = stack.enter_context(socket.socket(socket.AF_UNIX))
    try:
        sock.bind(local_socket_name(port))
    except OSError as error:
        raise CheckpointError(
            f"cannot take the local socket @ckptserver-{port}: {reason(error)}; "
            "see who has it with `ss -xlp`, or choose another port"
        ) from None
    sock.listen(_BACKLOG)
    return sock


async def accept_one(
    listener: socket.socket,
    on_connection: Callable[[socket.socket, Any], None],
    on_shortage: Callable[[], None] = lambda: None,
    wait_for_room: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Or none, if accepting it fails. The listener must not be blocking."""
    await trio.lowlevel.wait_readable(listener)
    if wait_for_room is not None:
        await wait_for_room()
    try:
        sock, address = listener.accept()
    except OSError as error:
        # Any other error is about that one connection.
        if error.errno in SHORTAGE_ERRNOS:
            on_shortage()
            await trio.sleep(_PAUSE_WHEN_SHORT)
    else:
        with ExitStack() as on_failure:
            on_failure.enter_context(sock)
            on_connection(sock, address)
            on_failure.pop_all()


def start_accepting(
    tasks: Tasks,
    listener: socket.socket,
    on_connection: Callable[[socket.socket, Any], None],
    on_shortage: Callable[[], None] = lambda: None,
    wait_for_room: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """The task closes the listener when cancelled."""

    async def accept_forever() -> None:
        with listener:
            while True:
                with tasks.guarding("accepting a connection"):
                    await accept_one(listener, on_connection, on_shortage, wait_for_room)
                    continue
                await trio.sleep(_PAUSE_WHEN_SHORT)

    listener.setblocking(False)
    tasks.start("accepting connections", accept_forever)
