"""Sizes and times as people write and read them."""

import re

from ..model.errors import Invalid
from ..model.limits import MAX_SIZE

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_PREFIXES = "kmgtp"


def _split(text: str) -> tuple[float, str] | None:
    match = re.fullmatch(r"\s*([0-9]{1,19})(\.[0-9]+)?\s*([a-zA-Z]*)\s*", text)
    if match is None:
        return None
    whole, fraction, unit = match.groups()
    return float(whole + fraction) if fraction else int(whole), unit


def parse_time(value: str | float) -> float:
    """Seconds, from a number or from text such as `30s`, `5m` or `2d`."""
    parts = _split(f"{value:f}" if isinstance(value, float) else str(value))
    # A capital M might mean months, and an expiry of minutes in their place would be costly.
    if parts is None or parts[1] == "M" or parts[1].lower() not in _SECONDS:
        raise Invalid(f"{value!r} is not a time; write it like 30s, 5m, 12h or 2d")
    return float(parts[0] * _SECONDS[parts[1].lower()])


def parse_age(text: str) -> float:
    """A time after which jobs are deleted. Whoever writes a bare 30 here hardly means seconds."""
    seconds = parse_time(text)
    if not seconds:
        raise Invalid(f"{text!r} is too short; it must be more than zero")
    if text.strip()[-1].isdigit():
        raise Invalid(f"{text!r} needs a unit; write it like 12h or 30d")
    return seconds


def parse_size(value: str | int) -> int:
    """Bytes. `K`, `M`, `G` and `KiB`, `MiB`, `GiB` count in 1024s; `kB`, `MB`, `GB` in 1000s."""
    parts = _split(str(value))
    if parts is not None:
        number, unit = parts[0], parts[1].lower()
        if unit in ("", "b") and isinstance(number, int) and number <= MAX_SIZE:
            return number
        if unit and unit[0] in _PREFIXES and unit[1:] in ("", "i", "ib", "b"):
            base = 1000 if unit[1:] == "b" else 1024
            if (size := int(number * base ** (_PREFIXES.index(unit[0]) + 1))) <= MAX_SIZE:
                return size
    raise Invalid(f"{value!r} is not a size; write it like 4096, 64MiB or 2G")


def format_size(size: float) -> str:
    if size < 1024:
        return f"{size:.0f} B"
    for prefix in _PREFIXES.upper():  # noqa: B007 - the last one is used below
        size /= 1024
        if size < 1023.95:
            break
    return f"{size:.1f} {prefix}iB"


def format_time(seconds: float) -> str:
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    whole = round(seconds)
    for big, small in (("d", "h"), ("h", "m"), ("m", "s")):
        many, rest = divmod(whole, int(_SECONDS[big]))
        if many:
            few = rest // int(_SECONDS[small])
            return f"{many}{big} {few}{small}" if few else f"{many}{big}"
    return f"{whole}s"
