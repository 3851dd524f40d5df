"""Telling a service manager how the daemon is, as sd_notify(3) describes."""

import os
import socket
import time
from contextlib import ExitStack, suppress

import structlog
import trio

from ..model.errors import CheckpointError, reason
from ..service.threads import Lane
from .disk import write_through

log = structlog.get_logger()

_BEATS_PER_WATCHDOG_PERIOD = 4
_SECONDS_TO_CLEAR_UP = 30
_PAUSE_WHEN_FULL = 0.05


class SystemdNotifier:
    """Without NOTIFY_SOCKET it does nothing. A manager that is deaf or gone stops no transfer."""

    def __init__(self, stack: ExitStack) -> None:
        name = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + name[1:] if name.startswith("@") else name
        self._watchdog_seconds = _watchdog_seconds() if name else 0
        # Opened now, so that a shortage of descriptors does not look like a hang.
        self._socket = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self._unsent: list[str] = []
        self._news = trio.Event()
        self._serving = False

    def ready(self) -> None:
        self._serving = True
        self._tell("READY=1")

    def reloading(self) -> None:
        if self._serving:
            self._tell(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def reloaded(self) -> None:
        if self._serving:
            self._tell("READY=1")

    def stopping(self, drain_seconds: float) -> None:
        self._serving = False
        microseconds = round((drain_seconds + _SECONDS_TO_CLEAR_UP) * 1e6)
        self._tell(f"STOPPING=1\nEXTEND_TIMEOUT_USEC={microseconds}")

    async def run(self, spool: str) -> None:
        async with trio.open_nursery() as nursery:
            if self._watchdog_seconds:
                nursery.start_soon(self._feed_watchdog, spool)
            while True:
                await self._news.wait()
                self._news = trio.Event()
                while self._unsent:
                    await trio.sleep(_PAUSE_WHEN_FULL)
                    self._flush()

    async def _feed_watchdog(self, spool: str) -> None:
        """Each beat needs the loop, a thread and the disk. An error is an answer, not a hang."""
        lane = Lane(1)
        while True:
            with suppress(CheckpointError):
                await lane.run(write_through, spool)
            if not self._unsent:
                self._tell("WATCHDOG=1")
            await trio.sleep(self._watchdog_seconds / _BEATS_PER_WATCHDOG_PERIOD)

    def _tell(self, message: str) -> None:
        if self._address:
            self._unsent.append(message)
            self._flush()
            self._news.set()

    def _flush(self) -> None:
        while self._unsent:
            try:
                self._socket.sendto(self._unsent[0].encode(), socket.MSG_DONTWAIT, self._address)
            except BlockingIOError:
                return
            except OSError as error:
                log.error("background-error", doing="notifying systemd", error=reason(error))
            del self._unsent[0]


def _watchdog_seconds() -> float:
    """Zero if no watchdog watches this process."""
    if os.environ.get("WATCHDOG_PID", str(os.getpid())) != str(os.getpid()):
        return 0
    text = os.environ.get("WATCHDOG_USEC", "")
    return int(text) / 1e6 if text.isdecimal() and len(text) <= 20 else 0
