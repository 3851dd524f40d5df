"""The names that only the server knows. Whoever pressed Tab gets them at once, or gets none."""

import glob
import threading
from collections.abc import Callable
from contextlib import closing, suppress

from ....client.config import load_config
from ....client.listing import list_jobs
from ....client.operations import Operations
from ....model.errors import CheckpointError
from ....protocol.requests import Jobs, Status

_SECONDS = 2.0
_MOST_JOBS = 500

Names = dict[str, str]
"""Each with a word on it."""


def _in_time(server: str | None, find: Callable[[Operations], Names]) -> Names:
    """On a thread, since no timeout covers the look-up of a host's name."""
    found: Names = {}

    def ask() -> None:
        with (
            suppress(CheckpointError, OSError),
            closing(Operations(load_config(server, timeout=0), lambda _: None)) as ops,
        ):
            found.update(find(ops))

    (thread := threading.Thread(target=ask, daemon=True)).start()
    thread.join(_SECONDS)
    return {name: about for name, about in found.copy().items() if name.isprintable()}


def _owners(ops: Operations, start: str) -> list[str]:
    jobs = list_jobs(ops, Jobs(match=f"{glob.escape(start)}*/*", most=1), look_up=0)
    return [job.job.partition("/")[0] for job in jobs]


def owner_names(start: str, server: str | None) -> Names:
    return _in_time(server, lambda ops: dict.fromkeys(_owners(ops, start), ""))


def job_names(start: str, server: str | None) -> Names:
    """The caller's own as NAME, and any as OWNER/NAME."""

    def find(ops: Operations) -> Names:
        status = ops.ask(Status())
        owner, slash, name = start.partition("/")
        if not slash:
            owner, name = status["owner"], start
        request = Jobs(owner=owner, match=f"*/{glob.escape(name)}*", most=_MOST_JOBS)
        jobs = {job.job: job.activity or "" for job in list_jobs(ops, request, look_up=0)}
        # With some left out, the shell must not take what the others share for certain.
        unsure = {start: "and more"} if len(jobs) == _MOST_JOBS else {}
        if slash:
            return unsure | jobs
        bare = {job.partition("/")[2]: about for job, about in jobs.items()}
        names = {name: about for name, about in bare.items() if "/" not in name and name[0] != "-"}
        owners = _owners(ops, start) if status["admin"] else []
        if len(names) < len(bare) or (start and not names):
            owners.append(owner)
        return unsure | names | {f"{each}/": "" for each in owners}

    return _in_time(server, find)
