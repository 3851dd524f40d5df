"""Files that people type: any editor's encoding and line ends."""

from collections.abc import Collection, Iterator
from typing import Any

from ..model.errors import Invalid


def decode_text_file(raw: bytes, path: str) -> str:
    encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise Invalid(f"line {line} of {path} is not UTF-8; save the file as UTF-8") from None


def parse_toml(raw: bytes, path: str) -> dict[str, Any]:
    import tomllib

    text = decode_text_file(raw, path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Text pasted from a web page has spaces that only look like plain ones.
        hint = "retype its no-break spaces" if "\xa0" in text else 'write lines like key = "text"'
        raise Invalid(f"{path} is not valid TOML: {error}; {hint}") from None


def parse_settings(raw: bytes, path: str, path_keys: Collection[str]) -> dict[str, str]:
    return flat_settings(parse_toml(raw, path), path, path_keys)


def flat_settings(
    table: dict[str, Any], path: str, path_keys: Collection[str], but: str = ""
) -> dict[str, str]:
    """Keys come back with `_` for `-`, and values as a flag would give them."""
    settings = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name in path_keys and not isinstance(value, str):
            raise Invalid(f"'{key}' in {path} must be a path in quotes")
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = ",".join(value)
        if isinstance(value, dict | list):
            raise Invalid(f"'{key}' in {path} must be a plain value; the file has no sections{but}")
        if name in settings:
            raise Invalid(f"'{key}' is set twice in {path}; keep one")
        settings[name] = _as_text(value)
    return settings


def pairs_of(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Of a table whose keys are names. TOML takes a bare `john.doe` for a table in the table."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from pairs_of(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _as_text(value)


def _as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
