"""A job's state, and every transition of it.

Each transition is a pure function from one state to the next, or raises. A storage applies it
under the job's lock and makes the difference durable, so the rules of a job live only here.
"""

from .choosing import check_no_fall_back, check_part, choose, choose_pinned, describe_unusable
from .retention import (
    check_room_for_pins,
    check_unpinned,
    pin,
    pinning,
    set_keep,
    surplus,
    surplus_of_next,
    unpin,
)
from .state import JobState, Record, Retention, check_exists, check_readable, writing_run
from .transitions import (
    admit,
    commit,
    finish,
    forget,
    nothing_pending,
    reject,
    remove,
    reused_id,
    revive,
    set_damage,
    start,
)

__all__ = [
    "JobState",
    "Record",
    "Retention",
    "admit",
    "check_exists",
    "check_no_fall_back",
    "check_part",
    "check_readable",
    "check_room_for_pins",
    "check_unpinned",
    "choose",
    "choose_pinned",
    "commit",
    "describe_unusable",
    "finish",
    "forget",
    "nothing_pending",
    "pin",
    "pinning",
    "reject",
    "remove",
    "reused_id",
    "revive",
    "set_damage",
    "set_keep",
    "start",
    "surplus",
    "surplus_of_next",
    "unpin",
    "writing_run",
]
