"""What is known of a checkpoint as a whole: the last two lines of its manifest."""

from collections.abc import Mapping
from typing import NamedTuple

from .blocks import digest_of
from .errors import CheckpointError, Damaged
from .fields import Fields, dump, load, read_annotated


class Summary(NamedTuple):
    job: str
    upload: str
    run: int
    time: float
    label: str | None
    meta: Mapping[str, str]
    platform: Mapping[str, str]
    require: Mapping[str, str]
    files: int
    bytes: int
    stored_bytes: int
    """`bytes` without the blocks of zeros, which take no room."""
    entries_bytes: int
    entries_digest: str
    """The length and the digest of the manifest up to the summary."""
    retain: bool = False
    """Exempt from pruning: whoever stored it also removes it."""
    parts: int | None = None
    content: str | None = None
    """A digest of its files and links, whatever their order, modes and times."""
    overhead: int | None = None
    """The disk that it takes beyond `stored_bytes`."""
    pins: tuple[str, ...] = ()
    keep: int | None = None
    """What its store asked of the job. The record says what holds now."""


def parse_summary(fields: Fields) -> Summary:
    return Summary(**read_annotated(Summary, fields))


def _checksum_line(line: bytes) -> bytes:
    return b'{"type":"checksum","xxh3":"%s"}\n' % digest_of(line).hex().encode()


def checksummed(fields: Fields) -> bytes:
    """A line of JSON, and a second line with its digest."""
    line = dump(fields) + b"\n"
    return line + _checksum_line(line)


def load_checksummed(tail: bytes) -> Fields:
    """The inverse of `checksummed`, from any bytes that end in the two lines."""
    end = tail.rfind(b"\n", 0, -1) + 1
    line = tail[tail.rfind(b"\n", 0, max(end - 1, 0)) + 1 : end]
    if tail[end:] != _checksum_line(line):
        raise Damaged("its checksum is wrong")
    return load(line)


def encode_summary(summary: Summary) -> bytes:
    return checksummed({"type": "summary", **summary._asdict()})


def decode_summary(tail: bytes) -> Summary:
    try:
        return parse_summary(load_checksummed(tail))
    except CheckpointError as error:
        raise Damaged(f"the manifest is broken: {error}") from None
