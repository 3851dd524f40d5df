"""The daemon: its parts put together, started, and stopped."""

import signal
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack

import structlog
import trio

from .._version import __version__
from ..config.address import format_host_port
from ..config.settings import Settings
from ..model.errors import CheckpointError
from .auth.handshake import Greeter
from .auth.keyring import KeyFile
from .auth.tls import load_tls
from .condor_wire.server import CondorServer
from .disk import DiskMaintenance
from .http.monitoring import Monitoring
from .listeners import accept_forever, listen_local, listen_tcp
from .native.connections import Connections
from .opening import open_service
from .systemd import SystemdNotifier

log = structlog.get_logger()


class Daemon:
    """Making one takes the spool and the ports, which `stack` lets go again."""

    def __init__(self, stack: ExitStack, settings: Settings) -> None:
        self._settings = settings
        tls = load_tls(settings.tls_cert, settings.tls_key)
        if settings.remote is not None and settings.key_file is not None:
            from . import fleet

            fleet.check_key_file(settings.remote, settings.key_file)
        create = not settings.no_create
        self._opened = opened = open_service(stack, settings, create, collecting=True)
        self.service, self.spool, self.storage = opened.service, opened.spool, opened.storage
        keys = KeyFile(settings.key_file or self.spool.layout.key)
        self._listeners = listen_tcp(stack, *settings.listen, "--listen")
        self.port: int = self._listeners[0].getsockname()[1]
        addresses = [listener.getsockname()[0] for listener in self._listeners]
        self._local = listen_local(stack, self.port)
        self._metrics = (
            listen_tcp(stack, *settings.metrics, "--metrics") if settings.metrics else []
        )
        self.metrics_port = self._metrics[0].getsockname()[1] if self._metrics else None
        self.condor = None
        if settings.condor:
            self.condor = CondorServer(stack, self.service, settings, opened.metrics)
        self._greeter = Greeter(settings, self.storage.store_id, keys, tls, addresses)
        self._systemd = SystemdNotifier(stack)
        self._stop = trio.Event()
        self._drain = trio.CancelScope()

    def stop(self) -> None:
        """The first call stops accepting and lets transfers finish; a second cuts them off."""
        if self._stop.is_set():
            self._drain.cancel()
        self._stop.set()

    def reload(self) -> None:
        self._systemd.reloading()
        try:
            self._greeter.tls = load_tls(self._settings.tls_cert, self._settings.tls_key)
        except CheckpointError as error:
            log.error("certificate-not-reloaded", error=str(error))
        else:
            log.info("reloaded")
        self._systemd.reloaded()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        settings, metrics = self._settings, self._opened.metrics
        disk = DiskMaintenance(self._opened)
        self.service.expiry.start()
        self.service.scrub.start(self.spool.layout.scrub_position)

        def trouble() -> str | None:
            return "stopping" if self._stop.is_set() else disk.trouble() or self.storage.outage

        async with trio.open_nursery() as tasks:
            connections = Connections(self.service, self._greeter, metrics, tasks)
            monitoring = Monitoring(metrics.registry, trouble, tasks)
            for listener in self._metrics:
                tasks.start_soon(accept_forever, listener, monitoring.admit, connections.shed)
            tasks.start_soon(connections.send_notices)
            tasks.start_soon(self.service.transfers.tend_queues)
            tasks.start_soon(self._systemd.run, self.spool.layout.root)
            async with trio.open_nursery() as accepting:
                for listener in (*self._listeners, self._local):
                    accepting.start_soon(
                        accept_forever, listener, connections.admit, connections.shed
                    )
                if self.condor:
                    self.condor.start(accepting, tasks, self._opened.tasks)
                self._announce(connections.limit)
                self._systemd.ready()
                task_status.started()
                await self._stop.wait()
                accepting.cancel_scope.cancel()
            log.info("stopping", transfers=len(self.service.transfers))
            self._systemd.stopping(settings.drain_timeout)
            self._drain.deadline = trio.current_time() + settings.drain_timeout
            with self._drain:
                async with trio.open_nursery() as draining:
                    draining.start_soon(connections.drain)
                    if self.condor:
                        draining.start_soon(self.condor.drain)
            tasks.cancel_scope.cancel()
        log.info("stopped")

    def _announce(self, max_connections: int) -> None:
        if self._settings.no_auth:
            log.warning("no-auth", detail="whoever reaches the port may read or remove any job")
        log.info(
            "ready",
            version=__version__,
            spool=self.spool.layout.root,
            listen=_shown(self._listeners),
            metrics=_shown(self._metrics),
            condor=_shown(self.condor.listeners if self.condor else []),
            tls=self._greeter.tls is not None,
            max_connections=max_connections,
        )


def _shown(listeners: list[socket.socket]) -> list[str]:
    return [format_host_port(*listener.getsockname()[:2]) for listener in listeners]


async def serve(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT."""
    with (
        trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals,
        ExitStack() as stack,
    ):
        daemon = Daemon(stack, settings)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_obey, daemon, signals)
            await daemon.run()
            nursery.cancel_scope.cancel()


async def _obey(daemon: Daemon, signals: AsyncIterator[int]) -> None:
    async for number in signals:
        if number == signal.SIGHUP:
            daemon.reload()
        else:
            daemon.stop()
