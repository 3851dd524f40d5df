"""Real processes that start in milliseconds, since their parent has done the imports."""

import itertools
import math
import multiprocessing
import os
import signal
from contextlib import ExitStack

import trio

import ckptserver
from ckptserver.config.settings import Settings
from ckptserver.daemon.logs import configure_logging
from ckptserver.daemon.main import Daemon
from ckptserver.system.disk import syncfs
from tests.support.crash.calls import CHANGING, changes_disk, intercepted
from tests.support.servers import Server

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__])


def _serve(spool, pipe, skip_fsync):
    async def serve():
        with ExitStack() as stack:
            daemon = Daemon(stack, Settings(spool=spool, listen=("127.0.0.1", 0), metrics=None))
            pipe.send(daemon.port)
            await daemon.run()

    syncfs._LITTLE_KIB = math.inf  # or the test's own writes would keep `syncfs` from being used
    if skip_fsync:
        os.fsync = syncfs._sync_file_system = lambda fd: None
    configure_logging("error")
    trio.run(serve)


class ForkedServer(Server):
    def __init__(self, spool, skip_fsync=False):
        super().__init__(spool)
        self._skip_fsync = skip_fsync

    def start(self):
        ours, theirs = _CONTEXT.Pipe()
        arguments = str(self.spool), theirs, self._skip_fsync
        self._process = _CONTEXT.Process(target=_serve, args=arguments, daemon=True)
        with ours:
            with theirs:
                self._process.start()
            self.port = ours.recv()

    def kill(self):
        self._process.kill()

    def stop(self):
        self.kill()
        self._process.join()


def _restore(address, token, job, target, options, fatal_step):
    steps = itertools.count()

    def hook(name, call):
        if changes_disk(name, call) and next(steps) == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
        return call()

    with ckptserver.Client(address, token=token) as client, intercepted(CHANGING, hook):
        client.restore(job, target, **options)


def restore_killed_at(step, server, job, target, **options):
    """Whether the client came as far as that disk call, and so was killed."""
    arguments = server.address, server.token(), job, str(target), options, step
    process = _CONTEXT.Process(target=_restore, args=arguments, daemon=True)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0
