"""Which events of a job's history tell what its current run is doing."""

from collections.abc import Callable, Iterable

from ..fields import Fields

# These tell of the caller, and not of the job's current run.
_REFUSALS = ("superseded", "finished", "invalid", "denied")

Latest = dict[str, Fields]
"""An event of each kind."""


def latest_telling(newest_first: Callable[[str], Iterable[Fields]]) -> Latest:
    """`newest_first` gives the events of one kind."""
    found: Latest = {}
    for kind in ("start", "store", "overdue", "leave"):
        for event in filter(_is_telling, newest_first(kind)):
            # A replaced run may speak after its successor, and must not hide what that has said.
            if not _is_earlier(event, found.get("start", {})):
                found[kind] = event
                break
    return found


def _is_telling(event: Fields) -> bool:
    """The history has no checksum."""
    is_sound = type(event.get("time")) in (int, float) and 0 < event["time"] < 1 << 36
    return is_sound and event.get("outcome") not in _REFUSALS


def _is_earlier(event: Fields, start: Fields) -> bool:
    run, started = event.get("run"), start.get("run")
    return isinstance(run, int) and isinstance(started, int) and run < started
