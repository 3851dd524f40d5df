"""JSON objects from a peer or a disk, and typed access to their fields."""

import json
import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, TypeVar

from .errors import Invalid, failure
from .limits import MAX_SIZE

Fields = dict[str, Any]
T = TypeVar("T")

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


_decode = json.JSONDecoder(parse_float=_finite, parse_constant=_finite).decode


def dump(fields: Mapping[str, Any]) -> bytes:
    """One line of ASCII, without the newline."""
    return _encode(fields).encode()


def load(raw: bytes) -> Fields:
    try:
        fields = _decode(raw.decode())
    except (ValueError, RecursionError) as error:
        raise failure("protocol", f"malformed JSON ({error})") from None
    if not isinstance(fields, dict):
        raise failure("protocol", "expected a JSON object")
    return fields


def optional(fields: Mapping[str, Any], name: str, kind: type[T]) -> T | None:
    value = fields.get(name)
    # Exact types, since True would pass for an integer.
    if value is None or type(value) is kind:
        return value
    raise failure("protocol", f"the field '{name}' must be of type {kind.__name__}")


def required(fields: Mapping[str, Any], name: str, kind: type[T]) -> T:
    if type(value := fields.get(name)) is kind:
        return value
    optional(fields, name, kind)
    raise failure("protocol", f"the field '{name}' is missing")


def flag(fields: Mapping[str, Any], name: str) -> bool:
    return bool(optional(fields, name, bool))


def optional_count(fields: Mapping[str, Any], name: str) -> int | None:
    return None if fields.get(name) is None else count(fields, name)


def count(fields: Mapping[str, Any], name: str) -> int:
    if type(value := fields.get(name)) is int and 0 <= value <= MAX_SIZE:
        return value
    required(fields, name, int)
    raise failure("protocol", f"the field '{name}' must be between 0 and 2^63-1")


def optional_seconds(fields: Mapping[str, Any], name: str) -> float | None:
    value = fields.get(name)
    if value is None:
        return None
    if type(value) not in (int, float) or not 0 <= value <= MAX_SIZE:
        raise failure("protocol", f"the field '{name}' must be a number of seconds")
    return float(value)


def text_map(fields: Mapping[str, Any], name: str) -> dict[str, str]:
    value = optional(fields, name, dict) or {}
    if not all(type(item) is str for item in value.values()):
        raise failure("protocol", f"the field '{name}' must map text to text")
    return value


def texts(fields: Mapping[str, Any], name: str) -> tuple[str, ...]:
    value = optional(fields, name, list) or []
    if not all(type(item) is str for item in value):
        raise failure("protocol", f"the field '{name}' must be a list of text")
    return tuple(value)


_READERS: dict[object, Callable[[Mapping[str, Any], str], object]] = {
    str: partial(required, kind=str),
    str | None: partial(optional, kind=str),
    int: count,
    int | None: optional_count,
    bool: flag,
    float: lambda fields, name: optional_seconds(fields, name) or 0.0,
    float | None: optional_seconds,
    Mapping[str, str]: text_map,
    tuple[str, ...]: texts,
}


def read_annotated(cls: type, fields: Mapping[str, Any]) -> Fields:
    """The arguments for a class, each read as its annotation says."""
    return {name: read(fields, name) for name, read in _readers(cls)}


@cache
def _readers(cls: type) -> list[tuple[str, Callable[[Mapping[str, Any], str], object]]]:
    return [(name, _READERS[kind]) for name, kind in cls.__annotations__.items()]


def check_number(what: str, number: int | None) -> int | None:
    if number is not None and (type(number) is not int or not 0 <= number < 1 << 63):
        raise Invalid(f"the {what} must be a whole number, not {number!r}")
    return number
