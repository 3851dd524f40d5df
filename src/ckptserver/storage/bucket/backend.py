"""The few operations that a bucket needs of whatever keeps its objects.

A key is a path with `/` between its names, and no key is a folder of another. Each call is one try:
it blocks, may come from any thread, and fails only with a Fault. A write or a delete that failed
may still have been done. One that returned is durable, and every server's next call sees it.
No reader ever sees a piece of an object.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from ...model.blocks import Buffer


class Object(NamedTuple):
    content: bytes
    etag: str
    """Not empty, and never the same for two contents of a key."""


class Listed(NamedTuple):
    name: str
    """The rest of the key, after the folder that was listed."""
    size: int
    etag: str | None
    """As `get` would give it, or None where that is not known."""


class Fault(Exception):
    """Another try would fail too. Clients are told the text, so it names no key and no account."""


class Full(Fault):
    """There is no room, or a quota is used up."""


class Declined(Full):
    """The engine has answered so, and has not done the write."""


class Transient(Fault):
    """Another try may succeed."""


class Throttled(Transient):
    """The engine is up, and asks for fewer requests."""


class Unreadable(Transient):
    """The engine answers, but cannot deliver this object. If that lasts, the object is lost."""


class Backend(Protocol):
    def get(self, key: str) -> Object | None:
        """None only if the key is known to have no object."""

    def put(self, key: str, content: Buffer) -> None:
        """Write, whatever is there. The caller uses its buffer again afterwards."""

    def swap(self, key: str, content: bytes, etag: str | None) -> bool:
        """Write only over this version, or with None only a new key. Returns whether it wrote.

        Of all the servers' swaps from one version, at most one writes.
        """

    def delete(self, keys: list[str]) -> None:
        """A key that has no object is no error."""

    def objects(self, folder: str, after: str | None) -> Iterator[Listed]:
        """All below `folder` at any depth, sorted by name, from the first name beyond `after`.

        The folder "" is the whole bucket.
        """

    def names(self, folder: str) -> list[str]:
        """Of the objects in a folder that has no folders. It may cost far less than `objects`."""

    def folders(self, folder: str) -> list[str]:
        """The names in `folder` that have something below them. Empty ones may be among them."""
