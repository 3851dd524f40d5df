"""The requests. The client builds them and the server reads them, so both check the same rules.

A field's annotation says how it is read from a message, and its default is what leaving it out
means. They are namespaces, since importing attrs or dataclasses would slow every run of `ckpt`.
"""

import re
from collections.abc import Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any, ClassVar, Self, dataclass_transform

from ..model import fields, limits
from ..model.blocks import check_zeros
from ..model.errors import Invalid, failure
from ..model.fields import Fields
from ..model.names import check_label, check_owner, check_pairs, check_pin, check_text, parse_job
from ..model.parts import check_part, check_storable

_ENDINGS = ("evicted", "failed", "interrupted")
ACTIVITIES = ("running", "silent", "evicted", "failed", "interrupted", "finished", "no-run")
_FEATURES = {"pin": "pins", "keep": "keep"}
_FEATURE_OF_KIND = {"transfers": "transfers", "cancel": "transfers", "token": "tokens"}
ID_DIGITS = 12
"""The length of the id of a transfer."""


def check_keep(keep: int | None) -> int | None:
    if fields.check_number("count to keep", keep) == 0:
        raise Invalid("a job must keep at least 1 checkpoint, not 0")
    return keep


@dataclass_transform(kw_only_default=True)
class Request(SimpleNamespace):
    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind = kind

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        job = values.get("job", "none")
        if job is None and hasattr(type(self), "job"):  # it has a default, so it is optional
            job = "none"
        if not isinstance(job, str):
            raise Invalid(f"a job's name must be text, not {job!r}")
        parse_job(job, "caller")
        for name in ("number", "run", "size"):
            fields.check_number(name, values.get(name))
        if "key" in values:
            check_text("key", values["key"], limits.MAX_KEY_BYTES)
        if values.get("pin") is not None or self.kind in ("pin", "unpin"):
            check_pin(values["pin"])
        check_keep(values.get("keep"))
        self.check()

    def check(self) -> None:
        """Raises if the fields break a rule of this kind of request."""

    @property
    def features(self) -> list[str]:
        """What the server must offer, or it would ignore a field and do something else."""
        own = [_FEATURE_OF_KIND[self.kind]] if self.kind in _FEATURE_OF_KIND else []
        return own + [feature for name, feature in _FEATURES.items() if vars(self).get(name)]

    @classmethod
    def from_message(cls, message: Fields) -> Self:
        return cls(**fields.read_annotated(cls, message))

    def replace(self, **changes: object) -> Self:
        return type(self)(**vars(self) | changes)

    def to_message(self, **changes: object) -> Fields:
        return {"type": self.kind, **vars(self), **changes}


class Store(Request, kind="store"):
    job: str
    upload: str
    run: int | None = None
    label: str | None = None
    part: int | None = None
    parts: int | None = None
    meta: Mapping[str, str] = MappingProxyType({})
    require: Mapping[str, str] = MappingProxyType({})
    size: int | None = None
    stored_size: int | None = None
    """An estimate of `size` without its holes."""
    entries: int | None = None
    deadline: float | None = None
    delta: bool = False
    retain: bool = False
    pin: str | None = None
    keep: int | None = None

    @property
    def pins(self) -> tuple[str, ...]:
        return () if self.pin is None else (self.pin,)

    def check(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{16,64}", self.upload):
            raise Invalid("an upload's id must be 16 to 64 letters, digits, '-' or '_'")
        check_label(self.label)
        if self.size is not None and self.stored_size is not None:
            check_zeros(self.size - self.stored_size)
        if part := check_part(self.part, self.parts):
            check_storable(part, self.label)
        self.meta = check_pairs("metadata", self.meta or {}, limits.MAX_META_BYTES)
        self.require = check_pairs("requirement", self.require, limits.MAX_PLATFORM_BYTES)


class Restore(Request, kind="restore"):
    job: str
    number: int | None = None
    label: str | None = None
    pin: str | None = None
    """A `number` overrides it, so a restore that reconnects stays with its checkpoint."""
    part: int | None = None
    parts: int | None = None
    run: int | None = None
    """Only for the record: a restore is never fenced."""
    download: str | None = None
    """The same in every try, as a store's `upload` is."""
    browse: bool = False
    """Only for the record too: the client looks at files, and resumes no run."""
    paths: tuple[str, ...] = ()
    """The manifest may leave out what is neither below these nor on the way to them."""
    deadline: float | None = None

    def check(self) -> None:
        check_label(self.label)
        check_part(self.part, self.parts)


class Copy(Request, kind="copy"):
    job: str
    """The one that gets the copy."""
    source: str
    key: str
    number: int | None = None
    pin: str | None = None
    force: bool = False
    run: int | None = None
    """The run that asks for it. Otherwise the copy begins one."""
    meta: Mapping[str, str] = MappingProxyType({})
    """To add to the source's."""

    def check(self) -> None:
        Restore(job=self.source)
        if not re.fullmatch(r"[A-Za-z0-9_]{16,48}", self.key):
            raise Invalid("a copy's key must be 16 to 48 letters, digits or '_'")
        if self.pin is not None and self.number is not None:
            raise Invalid("a pin names one checkpoint, so give no number with it")
        self.meta = check_pairs("metadata", self.meta, limits.MAX_META_BYTES)


class Start(Request, kind="start"):
    job: str
    key: str
    reopen: bool = False
    after: int | None = None
    keep: int | None = None


class Finish(Request, kind="finish"):
    job: str
    run: int | None = None


class Leave(Request, kind="leave"):
    job: str
    run: int
    ending: str
    detail: str | None = None

    def check(self) -> None:
        if self.ending not in _ENDINGS:
            raise Invalid(f"a run's ending must be one of {', '.join(_ENDINGS)}")


class Overdue(Request, kind="overdue"):
    job: str
    run: int
    seconds: float
    cause: str
    detail: str


class Reject(Request, kind="reject"):
    job: str
    number: int
    undo: bool = False


class Pin(Request, kind="pin"):
    job: str
    key: str
    pin: str
    number: int | None = None
    run: int | None = None


class Unpin(Request, kind="unpin"):
    job: str
    key: str
    pin: str
    run: int | None = None


class Remove(Request, kind="remove"):
    job: str
    key: str
    number: int | None = None


class RemoveEmpty(Request, kind="remove_empty"):
    job: str


class RemoveIdle(Request, kind="remove_idle"):
    idle: float
    dry_run: bool = False

    def check(self) -> None:
        if not self.idle:
            raise Invalid("the idle time must be more than zero")


class List(Request, kind="list"):
    job: str


class History(Request, kind="history"):
    job: str


class Verify(Request, kind="verify"):
    job: str
    number: int | None = None


class Diagnose(Request, kind="diagnose"):
    since: float
    log_only: bool = False
    """Look at no job. The servers of a fleet share their jobs, but each has its own log."""

    def check(self) -> None:
        if not self.since:
            raise Invalid("the time to look back must be more than zero")


class Probe(Request, kind="probe"):
    up: int | None = None
    down: int | None = None

    def check(self) -> None:
        if (blocks := max(self.up or 0, self.down or 0)) > limits.MAX_PROBE_BLOCKS:
            raise failure("limit", f"a probe has {blocks} blocks, limit {limits.MAX_PROBE_BLOCKS}")


class Transfers(Request, kind="transfers"):
    job: str | None = None


class Cancel(Request, kind="cancel"):
    id: str
    job: str | None = None
    """With it, a transfer that has yet to come is refused too."""

    def check(self) -> None:
        given, self.id = self.id, str(self.id).strip().lower()
        if not re.fullmatch(f"[0-9a-f]{{{ID_DIGITS}}}", self.id):
            raise Invalid(f"{given!r:.60} is not a transfer's id; `ckpt transfers` shows those")


class Token(Request, kind="token"): ...


class Jobs(Request, kind="jobs"):
    owner: str | None = None
    match: str | None = None
    activity: tuple[str, ...] = ()
    older_than: float | None = None
    newer_than: float | None = None
    most: int | None = None
    """Of each owner."""

    def check(self) -> None:
        if self.owner is not None:
            check_owner(check_text("owner", self.owner, limits.MAX_OWNER_BYTES))
        if self.match is not None:
            check_text("pattern", self.match, 2 * limits.MAX_NAME_BYTES)
        for word in self.activity:
            if word not in ACTIVITIES:
                raise Invalid(f"{word!r} is no activity; use one of {', '.join(ACTIVITIES)}")


class Owners(Request, kind="owners"): ...


class Status(Request, kind="status"):
    pending: bool = False
    job: str | None = None
