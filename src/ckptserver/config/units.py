"""Sizes and times as people write and read them."""

import re

from ..model.errors import Invalid
from ..model.limits import MAX_SIZE

_SECONDS = {"y": 365 * 86400, "w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_TIME_WORDS = {
    "y": "yr year",
    "w": "wk week",
    "d": "day",
    "h": "hr hour",
    "m": "min minute",
    "s": "sec second",
    "ms": "msec millisecond",
}
_UNITS = {unit: unit for unit in _SECONDS} | {
    word + plural: unit
    for unit, words in _TIME_WORDS.items()
    for word in words.split()
    for plural in ("", "s")
}
_PREFIXES = "kmgtp"
_SIZE_WORDS = (("kilo", "mega", "giga", "tera", "peta"), ("kibi", "mebi", "gibi", "tebi", "pebi"))
_NUMBER = r"(?:[0-9]{1,19}(?:\.[0-9]+)?|\.[0-9]+)"
# Slurm writes D-HH[:MM[:SS]], HTCondor D+HH:MM:SS and PBS D:HH:MM:SS.
_CLOCKS = (
    r"(?:([0-9]{1,9})(?:[-+:]| days?, ))?([0-9]{1,9}):([0-9]{1,2}):([0-9]{1,2}(?:\.[0-9]+)?)",
    r"([0-9]{1,9})[-+]([0-9]{1,2})(?::([0-9]{1,2}))?()",
)


def parse_time(value: str | float) -> float:
    """Seconds, from a number or from text such as `30s`, `1h 30m`, `90 days` or `1-12:00:00`."""
    text = (f"{value:f}" if isinstance(value, float) else str(value)).strip()
    # The usual forms first, since `ckpt` would compile all the patterns below at every start.
    digits, unit = (text[:-1], text[-1]) if text[-1:] in _SECONDS else (text, "s")
    if digits.isascii() and digits.isdigit() and len(digits) < 20:
        return float(digits) * _SECONDS[unit]
    if re.fullmatch(_NUMBER, text):
        return float(text)
    for clock in _CLOCKS:
        if match := re.fullmatch(clock, text):
            fields = zip(match.groups(), "dhms", strict=True)
            return sum(float(number or 0) * _SECONDS[unit] for number, unit in fields)
    # Slurm reads two fields as minutes and seconds, and LSF as hours and minutes.
    if match := re.fullmatch(r"([0-9]{1,9}):([0-9]{1,2})", text):
        big, small = map(int, match.groups())
        if not big + small:
            return 0.0
        raise Invalid(f"{value!r} is ambiguous; write {big}m{small}s or {big}h{small}m")
    term = rf"({_NUMBER})\s*([a-zA-Z]+)(?:,?\s*(?:and )?)"
    if re.fullmatch(f"(?:{term}){{1,7}}", text):
        numbers, words = zip(*re.findall(term, text), strict=True)
        # A capital M might mean months, and an expiry of minutes in their place would be costly.
        if re.search(r"(?i)\bmo(n|nth)?s?\b", " ".join(words)) or (
            "M" in words and not {"H", "S", "h", "s"} & {*words}
        ):
            raise Invalid(f"{value!r} is not a time of one length; write 5m, or for months 90d")
        factors = [_SECONDS.get(_UNITS.get(word.lower(), ""), 0) for word in words]
        if all(factors) and factors == sorted({*factors}, reverse=True):
            return sum(float(each) * factor for each, factor in zip(numbers, factors, strict=True))
    raise Invalid(f"{value!r} is not a time; write it like 30s, 1h30m, 2d or 01:30:00")


def parse_age(text: str) -> float:
    """A time after which jobs are deleted. Whoever writes a bare 30 here hardly means seconds."""
    seconds = parse_time(text)
    if not seconds:
        raise Invalid(f"{text!r} is too short; it must be more than zero")
    if re.fullmatch(_NUMBER, text.strip()):
        raise Invalid(f"{text!r} needs a unit; write it like 12h or 30d")
    return seconds


def _size_factors() -> dict[str, int]:
    factors = dict.fromkeys(("", "b", "byte"), 1)
    for power, (letter, decimal, binary) in enumerate(zip(_PREFIXES, *_SIZE_WORDS, strict=True), 1):
        factors |= dict.fromkeys((f"{letter}b", f"{letter}byte", f"{decimal}byte"), 1000**power)
        factors |= dict.fromkeys(
            (letter, f"{letter}i", f"{letter}ib", f"{binary}byte"), 1024**power
        )
    return factors


def parse_size(value: str | int) -> int:
    """Bytes. `K`, `M`, `G` and `KiB`, `MiB`, `GiB` count in 1024s; `kB`, `MB`, `GB` in 1000s."""
    text = str(value).strip()
    if re.match(r"[0-9]{1,3}(,[0-9]{3}){2,}(?![0-9,])", text):  # one comma may be a decimal one
        text = text.replace(",", "")
    if re.match(r"[0-9]+,[0-9]", text):
        raise Invalid(f"{value!r} is ambiguous; write it without the comma, like 1500M or 1.5G")
    if match := re.fullmatch(rf"({_NUMBER})\s*([a-zA-Z]*)", text):
        whole, _, fraction = match[1].partition(".")
        factor = _size_factors().get(match[2].lower().replace("bytes", "byte"), 0)
        size, rest = divmod(int(whole + fraction[:19]) * factor, 10 ** len(fraction[:19]))
        if factor and size <= MAX_SIZE and (factor > 1 or not rest):
            return int(size)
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
