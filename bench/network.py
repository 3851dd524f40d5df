"""Hosts joined by shaped links, in network namespaces of the benchmark's own.

The namespaces have no names, so the kernel removes them with the last process that uses them.
"""

import ctypes
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from . import delay
from .crowd import Crowd
from .lab import Lab
from .processes import Failed, Skipped, need, run
from .sizes import MIB

CLIENT, SERVER = "10.56.0.1", "10.56.0.2"
_DEVICE = "wire"
_CLONE_NEWNET = 0x40000000
_OWN = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextmanager
def _coming_back() -> Iterator[None]:
    with open(_OWN) as home:
        try:
            yield
        finally:
            _checked(_libc.setns(home.fileno(), _CLONE_NEWNET))


class Host:
    def __init__(self, lab: Lab) -> None:
        try:
            with _coming_back():
                _checked(_libc.unshare(_CLONE_NEWNET))
                self._namespace = os.open(_OWN, os.O_RDONLY)
        except PermissionError:
            raise Skipped("making network namespaces needs root") from None
        lab.callback(os.close, self._namespace)
        self.path = f"/proc/{os.getpid()}/fd/{self._namespace}"

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets, threads and processes that are made in this block are on this host."""
        with _coming_back():
            _checked(_libc.setns(self._namespace, _CLONE_NEWNET))
            yield


def _join(near: Host, far: Host, device: str) -> None:
    with near.entered():
        run(
            [
                "ip",
                "link",
                "add",
                "name",
                device,
                "type",
                "veth",
                "peer",
                "name",
                device,
                "netns",
                far.path,
            ]
        )


def _bring_up(host: Host, address: str, device: str, mbits: int) -> None:
    with host.entered():
        run(["ip", "address", "add", f"{address}/30", "dev", device])
        run(["ip", "link", "set", "dev", device, "up"])
        run(["ip", "link", "set", "dev", "lo", "up"])
        shape = ["tbf", "rate", f"{mbits}mbit", "burst", "256kb", "latency", "50ms"]
        run(["tc", "qdisc", "add", "dev", device, "root", *shape])


@contextmanager
def _making_links() -> Iterator[None]:
    try:
        yield
    except (Failed, OSError) as error:
        raise Skipped(f"this machine cannot make the link ({error})") from None


class Star:
    """One host for the clients, with a link of its own to each server's host."""

    def __init__(self, lab: Lab, servers: int, mbits: int) -> None:
        need("ip", "tc")
        self.client = Host(lab)
        self.servers = {f"10.56.{index}.2": Host(lab) for index in range(servers)}
        with _making_links():
            for index, (address, host) in enumerate(self.servers.items()):
                _join(self.client, host, device := f"{_DEVICE}{index}")
                _bring_up(self.client, f"10.56.{index}.1", device, mbits)
                _bring_up(host, address, device, mbits)


class Link:
    """1 Gbit/s each way. What the server's host sends to itself does not cross it."""

    def __init__(self, lab: Lab, round_trip: float = 0) -> None:
        need("ip", "tc")
        self.client, self.server = Host(lab), Host(lab)
        with _making_links():
            if round_trip:
                self._join_with_delay(lab, round_trip)
            else:
                _join(self.client, self.server, _DEVICE)
            for host, address in ((self.client, CLIENT), (self.server, SERVER)):
                _bring_up(host, address, _DEVICE, 1000)

    def _join_with_delay(self, lab: Lab, round_trip: float) -> None:
        ends = []
        for host in (self.client, self.server):
            with host.entered():
                ends.append(delay.open_tun(_DEVICE))
                lab.callback(os.close, ends[-1])
                run(["ip", "link", "set", "dev", _DEVICE, "mtu", delay.MTU])
                # The default of 4 MiB would hold any one connection far below 1 Gbit/s.
                for way in ("rmem", "wmem"):
                    Path(f"/proc/sys/net/ipv4/tcp_{way}").write_text(f"4096 131072 {32 * MIB}")
        lab.enter_context(Crowd([partial(delay.relay, *ends, round_trip / 2)])).release()

    def bytes_carried(self) -> int:
        """Both ways, as the interface counts them."""
        with self.client.entered():
            table = Path("/proc/thread-self/net/dev").read_text()
        counters = table.partition(f"{_DEVICE}:")[2].split()
        return int(counters[0]) + int(counters[8])

    def time_plain_tcp(self, size: int) -> float:
        """From connecting until the far end, which discards the bytes, confirms the last one."""
        with self.server.entered():
            listener = socket.create_server((SERVER, 0))
        block = memoryview(os.urandom(MIB))
        with listener, Crowd([partial(_discard, listener, size)]) as sink, self.client.entered():
            began = sink.release()
            with socket.create_connection(listener.getsockname()) as connection:
                for offset in range(0, size, MIB):
                    connection.sendall(block[: size - offset])
                if not connection.recv(1):
                    raise Failed("the plain TCP transfer broke off")
                return time.monotonic() - began


def _discard(listener: socket.socket, size: int) -> None:
    buffer = bytearray(MIB)
    with listener.accept()[0] as connection:
        while size and (count := connection.recv_into(buffer)):
            size -= count
        connection.sendall(b"!")
