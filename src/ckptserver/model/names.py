"""Job names, labels, pins and metadata, and how users' text is shown."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from . import limits
from .errors import Invalid, failure

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_PIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.=+@-]*")


class Job(NamedTuple):
    owner: str
    name: str

    def __str__(self) -> str:
        return f"{self.owner}/{self.name}"


def _utf8_length(what: str, text: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise Invalid(f"the {what} {text[:60]!r} is not valid UTF-8") from None


def check_text(what: str, text: str, max_bytes: int) -> str:
    if not isinstance(text, str):
        raise Invalid(f"the {what} must be text, not {text!r}")
    if not text:
        raise Invalid(f"the {what} is empty")
    if (size := _utf8_length(what, text)) > max_bytes:
        raise failure("limit", f"the {what} has {size} bytes, and the limit is {max_bytes}")
    if _CONTROL.search(text):
        raise Invalid(f"the {what} {text[:60]!r} holds a control character; use printable text")
    return text


def check_owner(owner: str) -> str:
    if "/" in owner:
        raise Invalid(f"the owner {owner[:60]!r} holds a slash")
    return check_text("owner", owner, limits.MAX_OWNER_BYTES)


def check_label(label: str | None, what: str = "label") -> str | None:
    return None if label is None else check_text(what, label, limits.MAX_LABEL_BYTES)


def check_pin(name: str) -> str:
    """A pin's name needs no quoting as a step of a URL, where it may stand for a number."""
    if not _PIN.fullmatch(check_text("pin's name", name, limits.MAX_PIN_BYTES)):
        raise Invalid(
            f"{name!r} cannot name a pin; begin with a letter or a digit, "
            "and use only ASCII letters, digits and _ . = + @ -"
        )
    if name.isdigit() or name.lower() == "latest":
        raise Invalid(
            f"{name!r} cannot name a pin, since numbers and `latest` already name checkpoints; "
            "choose a name such as best or step-100"
        )
    return name


def parse_job(text: str, caller: str) -> Job:
    """`OWNER/NAME`, or a bare `NAME`, which is the caller's own."""
    owner, slash, name = text.partition("/")
    if not slash:
        owner, name = caller, text
    elif not owner:
        raise Invalid(f"the job {text[:60]!r} starts with a slash; write OWNER/NAME or NAME")
    return Job(check_owner(owner), check_text("job's name", name, limits.MAX_NAME_BYTES))


def check_pairs(what: str, pairs: Mapping[str, str], max_bytes: int) -> dict[str, str]:
    size = 0
    for key, value in pairs.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise Invalid(f"the {what} must map text to text, not {key!r} to {value!r}")
        check_text(f"{what} key", key, max_bytes)
        size += _utf8_length(what, key + value)
    if size > max_bytes:
        raise failure("limit", f"the {what} has {size} bytes, and the limit is {max_bytes}")
    return dict(pairs)


def printable(text: str) -> str:
    """`text` with all escaped that a terminal might obey or hide."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def _escape(char: str) -> str:
    if "\udc80" <= char <= "\udcff":  # a byte of a name that is not UTF-8
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()


def some_names(names: list[str]) -> str:
    more = len(names) - 5
    return (", ".join(names[:5]) or "no files") + (f" and {more} more" if more > 0 else "")


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
