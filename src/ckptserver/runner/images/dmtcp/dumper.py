"""Having DMTCP write an image at a moment when it leaves nothing out."""

import os
import shutil
import signal
import time
from contextlib import suppress
from functools import cache

from ....config.units import format_size
from ....model.errors import CheckpointError
from . import gaps
from .log import warn
from .session import PATIENCE_SECONDS, Session

_ATTEMPTS = 5
# Under DMTCP a waiting parent looks for its children's ends only once a second.
_SETTLE_SECONDS = 2.0
_LOOK_SECONDS = 0.02
_STUCK = "Still draining socket"
_GET_PLUGIN = (
    "a plug-in mends that in a job that first starts with a C compiler on the PATH as `cc`, with "
    "DMTCP's `include` beside its `bin`, and with no space or colon in its folder's path"
)


class Dumper:
    def __init__(self, session: Session) -> None:
        self._session, self._coordinator = session, session.coordinator
        self._scratch = session.host.scratch
        self._warn_once = cache(warn)
        self._ended_since: dict[gaps.Member, float] = {}
        self._settled: set[gaps.Member] = set()
        """Those that have ended, and whose parents are not waiting for them."""

    def hold(self) -> dict[int, dict[int, str]]:
        """Return with a whole image in the scratch folder, and the program standing still.

        Gives each process's descriptors, but for those that DMTCP has opened for the occasion.
        """
        for _ in range(_ATTEMPTS):
            self._wait_for_a_good_moment()
            self._check_room()
            self._session.log.text = ""
            before = {pid: gaps.descriptors(pid).items() for pid in self._coordinator.pids.values()}
            self._coordinator.request()
            self._wait_for_images()
            if not (gap := self._gap(gaps.members()) or self._gap_in_descriptors()):
                return {
                    virtual: dict(gaps.descriptors(pid).items() & before.get(pid, ()))
                    for virtual, pid in self._coordinator.pids.items()
                }
            self._coordinator.release()
        raise CheckpointError(gap or "")

    def _wait_for_a_good_moment(self) -> None:
        if not self._session.wait_while_busy(self._coordinator.is_running):
            raise CheckpointError("it has not yet answered the last request for an image")
        until = time.monotonic() + 2 * _SETTLE_SECONDS
        while gap := self._gap(gaps.members()):
            if time.monotonic() > until:
                raise CheckpointError(gap)
            self._session.wait(lambda: False, _LOOK_SECONDS)

    def _gap(self, members: list[gaps.Member]) -> str | None:
        now, known = time.monotonic(), set(self._coordinator.pids.values())
        ended = [each for each in members if each.status is not None]
        if not self._coordinator.is_held():  # when no parent can wait for its child
            self._ended_since = {each: self._ended_since.get(each, now) for each in ended}
            self._settled = {e for e, t in self._ended_since.items() if now - t > _SETTLE_SECONDS}
        for each in members:
            if each.status is None and not (each.pid in known and gaps.has_dmtcp(each.pid)):
                return f"DMTCP is not loaded into {each.name}, which may be static or setuid"
        for each in ended:
            if each.status or each not in self._settled:
                return f"{each.name} has ended, and DMTCP would lose its exit status"
            self._warn_once(
                f"{each.name} has exited 0 and has not been waited for; after a restart from an "
                "image that is taken now, its parent finds no such child"
            )
        if len(known) > 1 and not self._session.plugin.exists():
            return f"DMTCP alone can lose what is in a pipe between processes; {_GET_PLUGIN}"
        return None

    def _gap_in_descriptors(self) -> str | None:
        streams = {os.readlink(f"/proc/self/fd/{fd}") for fd in self._session.host.stdio}
        for each in gaps.members():
            for target in gaps.overlooked(each.pid, streams):
                return f"{each.name} has {target} open, which DMTCP cannot restore"
            if not self._session.plugin.exists() and (twice := gaps.open_twice(each.pid, streams)):
                self._warn_once(
                    f"{each.name} has {twice} open twice, and DMTCP may restore only one; "
                    + _GET_PLUGIN
                )
        return None

    def _check_room(self) -> None:
        """DMTCP would end the program at the first write that fails."""
        for each in self._scratch.glob("ckpt_*"):
            (shutil.rmtree if each.is_dir() else os.unlink)(each)
        needed = sum(map(gaps.image_size, self._coordinator.pids.values()))
        if needed > (free := shutil.disk_usage(self._scratch).free):
            raise CheckpointError(
                f"it needs {format_size(needed)} in the work folder, which has {format_size(free)}"
            )

    def _wait_for_images(self) -> None:
        coordinator, session = self._coordinator, self._session
        while not session.wait_while_busy(coordinator.is_held):
            if outsiders := [pid for pid in coordinator.pids.values() if not gaps.has_dmtcp(pid)]:
                for pid in outsiders:  # the others wait for them, with their threads locked
                    coordinator.forget(pid)
            elif _STUCK in session.log.text:
                for each in gaps.members():
                    with suppress(ProcessLookupError):
                        os.kill(each.pid, signal.SIGKILL)
                warn(
                    "the program is killed, since DMTCP has stopped it and waits for ever on a "
                    "pipe or socket whose other end it does not know; try --image criu"
                )
                raise CheckpointError("DMTCP is stuck")
            else:
                raise CheckpointError(f"it has not answered DMTCP for {PATIENCE_SECONDS} s")
