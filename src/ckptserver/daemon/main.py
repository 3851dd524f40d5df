"""The daemon: its parts put together, started, and stopped."""

import os
import signal
import socket
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain, repeat
from typing import TypeVar

import structlog
import trio

from .._version import __version__
from ..config.address import format_host_port
from ..config.settings import Settings
from ..model.errors import CheckpointError
from . import logs
from .auth.handshake import Greeter
from .auth.keyring import KeyFile
from .auth.tls import load_tls
from .condor_wire.server import CondorServer
from .disk import DiskMaintenance
from .http.monitoring import Monitoring
from .listeners import listen_local, listen_tcp, start_accepting
from .native.connections import Connections
from .opening import open_service
from .systemd import SystemdNotifier
from .tasks import Tasks

log = structlog.get_logger()

_LOOK_SECONDS = 1.0
_RELOAD_SECONDS = 10.0
_SECONDS_TO_END = 5.0
_ADOPT_SECONDS = 20.0

T = TypeVar("T")
Reread = Callable[[], Settings]
"""Gives the settings as their file has them now."""


class _Silent(CheckpointError):
    """A file does not answer."""


async def _read(what: str, read: Callable[[], T]) -> T:
    with trio.move_on_after(_RELOAD_SECONDS):
        return await trio.to_thread.run_sync(read, abandon_on_cancel=True)
    raise _Silent(f"{what} does not answer")


class Daemon:
    """Making one takes the spool and the ports, which `stack` lets go again."""

    def __init__(self, stack: ExitStack, settings: Settings, reread: Reread | None = None) -> None:
        self._settings = settings
        self._reread = reread or (lambda: settings)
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
        disk = DiskMaintenance(opened)
        stack.callback(disk.save_clock_if_quick)
        self._systemd = SystemdNotifier(stack)
        self._stop = trio.Event()
        self._drain = trio.CancelScope()
        self._reload = trio.Event()
        self._reload_failed = self._reload_hung = self._quotas_stale = False
        self._troubles: dict[str, str] = {}
        self._counted_drops = 0
        self.cut_off = trio.Event()
        """Set when the transfers have had their time. Only a stuck thread delays the end then."""
        self._connections: Connections | None = None

    def stop(self) -> None:
        """The first call stops accepting and lets transfers finish; a second cuts them off."""
        if self._stop.is_set():
            self._drain.cancel()
        self._stop.set()

    def reload(self) -> None:
        self._reload.set()

    def hang_up(self) -> None:
        if self._connections is not None:
            self._connections.hang_up()

    async def _serve_reloads(self) -> None:
        while True:
            await self._reload.wait()
            self._reload = trio.Event()
            self._systemd.reloading()
            try:
                await self._load_quotas()
                await self._load_certificate()
            finally:
                self._systemd.reloaded()

    async def _load_quotas(self) -> None:
        try:
            settings = await _read("the config file", self._reread)
        except CheckpointError as error:
            self._quotas_stale = True
            log.error("quotas-not-reloaded", error=str(error))
            return
        quotas, self._quotas_stale = self.service.quotas, False
        if (quotas.general, quotas.by_owner) != (settings.quota, settings.quotas):
            quotas.general, quotas.by_owner = settings.quota, settings.quotas
            log.info("quotas-changed", quota=settings.quota, owners=len(settings.quotas))

    async def _load_certificate(self) -> None:
        files = self._settings.tls_cert, self._settings.tls_key
        try:
            tls = await _read(f"the certificate {files[0]} or its key", partial(load_tls, *files))
        except CheckpointError as error:
            self._reload_failed, self._reload_hung = True, isinstance(error, _Silent)
            log.error("certificate-not-reloaded", error=str(error))
        else:
            self._greeter.tls, self._reload_failed, self._reload_hung = tls, False, False
            log.info("reloaded")

    def _watch_health(self) -> None:
        health, keys, tasks = self._opened.metrics.health, self._greeter.keys, self._opened.tasks
        health.time("stderr", logs.stderr.outlet.stopwatch, "nothing reads the daemon's stderr")
        health.time("keys", keys.stopwatch, "the key file does not answer")
        health.advise("keys", lambda: keys.fault and "the key file cannot be loaded; see the log")
        stale = "the certificate could not be reloaded; see the log"
        health.add("certificate", lambda: stale if self._reload_hung else None)
        health.advise("certificate", lambda: stale if self._reload_failed else None)
        old_quotas = "the quotas could not be reloaded; see the log"
        health.advise("quotas", lambda: old_quotas if self._quotas_stale else None)
        tasks.start("reading the key file", repeat(_LOOK_SECONDS), keys.refresh)
        tasks.start("watching the health", repeat(_LOOK_SECONDS), self._note_changes)

    def _note_changes(self) -> None:
        metrics, dropped = self._opened.metrics, logs.stderr.dropped
        self.service.clock.look()
        metrics.dropped_lines.labels("stderr").inc(dropped - self._counted_drops)
        self._counted_drops = dropped
        before, self._troubles = self._troubles, metrics.health.troubles()
        for part in self._troubles.keys() - before.keys():
            jobs = {"jobs": [*map(str, metrics.health.stuck_jobs())]} if part == "job" else {}
            log.error("trouble", part=part, detail=self._troubles[part], **jobs)
        for part in before.keys() - self._troubles.keys():
            log.info("trouble-over", part=part)

    async def _adopt_pending(self) -> None:
        """The other parts may come at once, but a large group must not hold up the start."""
        if not os.path.lexists(self.spool.layout.pending):
            return
        tried = threading.Event()

        def adopt() -> None:
            try:
                self.service.adopt_pending()
            finally:
                tried.set()

        pauses = chain([0], repeat(_ADOPT_SECONDS))
        self._opened.tasks.start("adopting pending parts", pauses, adopt)
        await trio.to_thread.run_sync(tried.wait, _ADOPT_SECONDS)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        settings, metrics, periodic = self._settings, self._opened.metrics, self._opened.tasks

        def trouble() -> str | None:
            return "stopping" if self._stop.is_set() else "\n".join(metrics.health.failures())

        self._watch_health()
        await self._adopt_pending()
        self.service.expiry.start()
        self.service.scrub.start(self.spool.layout.scrub_position)
        async with trio.open_nursery() as nursery:
            tasks = Tasks(nursery, periodic.on_error)
            connections = Connections(self.service, self._greeter, metrics, tasks)
            self._connections = connections
            monitoring = Monitoring(metrics.registry, trouble, tasks)
            for listener in self._metrics:
                start_accepting(tasks, listener, monitoring.admit, connections.shed)
            tasks.keep("sending notices", connections.send_notices)
            tasks.keep("tending the queues", self.service.transfers.tend_queues)
            tasks.keep("notifying systemd", self._systemd.run, self.spool.layout.root)
            tasks.keep("reloading", self._serve_reloads)
            async with trio.open_nursery() as listening:
                accepting = Tasks(listening, periodic.on_error)
                for listener in (*self._listeners, self._local):
                    start_accepting(accepting, listener, connections.admit, connections.shed)
                if self.condor:
                    self.condor.start(accepting, tasks, periodic)
                self._announce(connections.limit)
                self._systemd.ready()
                task_status.started()
                await self._stop.wait()
                listening.cancel_scope.cancel()
            log.info("stopping", transfers=len(self.service.transfers))
            self._systemd.stopping(settings.drain_timeout)
            self._drain.deadline = trio.current_time() + settings.drain_timeout
            with self._drain:
                async with trio.open_nursery() as draining:
                    draining.start_soon(connections.drain)
                    if self.condor:
                        draining.start_soon(self.condor.drain)
            self.cut_off.set()
            nursery.cancel_scope.cancel()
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


async def serve(settings: Settings, reread: Reread | None) -> None:
    """Run until SIGTERM or SIGINT."""
    with trio.open_signal_receiver(signal.SIGHUP) as reloads, ExitStack() as stack:
        # A start can hang on its files, so until it is over these signals end the process at once.
        daemon = Daemon(stack, settings, reread)
        stops = stack.enter_context(trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_obey, reloads, daemon.reload)
            nursery.start_soon(_obey, stops, daemon.stop)
            nursery.start_soon(_bound_the_end, daemon)
            await daemon.run()
            nursery.cancel_scope.cancel()


async def _obey(signals: AsyncIterator[int], action: Callable[[], None]) -> None:
    async for _ in signals:
        action()


async def _bound_the_end(daemon: Daemon) -> None:
    def leave_threads_behind() -> None:
        """As safe as a kill, which the spool is made to survive."""
        log.warning("stopped", detail="work that is stuck was left behind")
        daemon.hang_up()
        logs.stderr.flush()
        os._exit(0)

    await daemon.cut_off.wait()
    timer = threading.Timer(_SECONDS_TO_END, leave_threads_behind)
    timer.daemon = True
    with suppress(RuntimeError):  # no thread is to be had
        timer.start()
