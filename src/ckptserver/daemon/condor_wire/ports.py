"""Who may connect, and the ports that they connect to."""

import errno
import socket
from contextlib import ExitStack
from ipaddress import IPv4Address
from typing import Any

import structlog

from ...config.settings import Settings
from ...model.errors import CheckpointError, reason
from ...service.reporting.metrics import Metrics
from ..listeners import accept_one, listen_tcp
from .packets import Port, Refusal, Status

log = structlog.get_logger()


def listen(stack: ExitStack, host: str) -> list[socket.socket]:
    try:
        addresses = socket.gethostbyname_ex(host)[2]
    except (OSError, UnicodeError):
        raise CheckpointError(f"{host} has no IPv4 address; change --condor") from None
    return [
        listener
        for address in sorted(set(addresses))
        for port in Port
        for listener in listen_tcp(stack, address, port.value, "--condor")
    ]


class Ports:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._networks = settings.condor_allow
        self._ports = settings.condor_data_ports or range(1)
        self._refused = metrics.refused
        self._next_port = 0

    def admits(self, sock: socket.socket, address: str) -> bool:
        """Closes the connection of a stranger."""
        if any(IPv4Address(address) in network for network in self._networks):
            return True
        sock.close()
        self._refused.labels("denied").inc()
        log.warning("refused", peer=address, error="the address is not in --condor-allow")
        return False

    def data_port(self, address: str) -> socket.socket:
        # In rotation, so that a job that comes too late is unlikely to meet another's grant.
        for _ in self._ports:
            port = self._ports[self._next_port]
            self._next_port = (self._next_port + 1) % len(self._ports)
            try:
                return socket.create_server((address, port))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise Refusal(
                        Status.NO_DATA_PORT, f"cannot open a data port: {reason(error)}"
                    ) from None
        raise Refusal(Status.NO_DATA_PORT, "every data port is in use; widen --condor-data-ports")

    async def first_admitted(self, listener: socket.socket) -> tuple[socket.socket, str]:
        """A stranger does not use the port up. It is closed afterwards."""
        admitted: list[tuple[socket.socket, str]] = []

        def consider(sock: socket.socket, address: Any) -> None:
            if self.admits(sock, address[0]):
                admitted.append((sock, address[0]))

        with listener:
            listener.setblocking(False)
            while not admitted:
                await accept_one(listener, consider)
        return admitted[0]
