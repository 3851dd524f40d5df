"""A delay line between two TUN devices, since not every kernel has netem."""

import fcntl
import os
import select
import struct
import time
from collections import deque
from contextlib import suppress

# Packets this large let a Python loop carry 1 Gbit/s on a small share of one core.
MTU = 65000
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


def open_tun(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI))
    return device


def relay(one: int, other: int, seconds: float) -> None:
    opposite = {one: other, other: one}
    held: deque[tuple[float, int, bytes]] = deque()
    parent = os.getppid()
    while os.getppid() == parent:
        pause = max(held[0][0] - time.monotonic(), 0) if held else 1
        for device in select.select([one, other], [], [], pause)[0]:
            with suppress(BlockingIOError):
                while packet := os.read(device, MTU):
                    held.append((time.monotonic() + seconds, opposite[device], packet))
        while held and held[0][0] <= time.monotonic():
            _, device, packet = held.popleft()
            with suppress(OSError):  # a device that is still down drops it, as a wire would
                os.write(device, packet)
