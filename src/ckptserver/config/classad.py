"""As much of the ClassAd language as a plug-in needs. Strings are bytes, as file names are."""

import re
from collections.abc import Iterator, Mapping, Sequence

from ..model.errors import Invalid

Literal = bytes | int | bool
Ad = dict[str, Literal | None]
"""By name in lower case. Any other expression, nested ads and lists too, is None."""

_TOKEN = re.compile(
    rb"""(?P<skip> \s+ | //[^\n]* | /\*.*?\*/ )
       | "(?:[^"\\]++|\\.)*+" | '(?:[^'\\]++|\\.)*+' | \w+ | [^"']""",
    re.VERBOSE | re.DOTALL,
)
_NAME = re.compile(rb"[A-Za-z_]\w*|'.+'", re.DOTALL)
_INTEGER = re.compile(rb"-?[0-9]{1,19}")
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|[0-7]{1,2}|.)", re.DOTALL)
_UNSAFE = re.compile(rb'["\\]|[^ -~]')
_LINE = re.compile(rb"^[ \t]*(\w+)[ \t]*=(.*)", re.MULTILINE)
_CONTROLS = dict(zip(b"abfnrtv", b"\a\b\f\n\r\t\v", strict=True))
_CLOSERS = {b"[": b"]", b"{": b"}", b"(": b")"}


def parse_ads(text: bytes) -> list[Ad]:
    """Ads in brackets, one after another."""
    tokens, ads = _tokens(text), []
    for token in tokens:
        if token != b"[":
            raise _unexpected(token, "'['")
        ads.append(_ad(tokens))
    return ads


def split_lines(text: bytes) -> dict[str, bytes]:
    """The older form of a job's or a machine's ad, an attribute a line: each value as written."""
    return {name.decode().lower(): value.strip() for name, value in _LINE.findall(text)}


def parse_lines(text: bytes) -> Ad:
    """In the older form only \\" is escaped."""
    ad: Ad = {}
    for name, value in split_lines(text).items():
        quoted = re.fullmatch(rb'"((?:\\"|[^"])*)"', value)
        ad[name] = quoted[1].replace(b'\\"', b'"') if quoted else _word(value)
    return ad


def text_of(ad: Ad, name: str) -> bytes:
    """Empty, unless the attribute is a string."""
    value = ad.get(name.lower())
    return value if isinstance(value, bytes) else b""


def _unexpected(token: bytes | None, wanted: str) -> Invalid:
    found = "the end" if token is None else repr(token[:40].decode(errors="replace"))
    return Invalid(f"a ClassAd has {found} where {wanted} belongs")


def _tokens(text: bytes) -> Iterator[bytes]:
    position = 0
    while position < len(text):
        if not (match := _TOKEN.match(text, position)):
            raise _unexpected(None, "a closing quote")
        position = match.end()
        if not match["skip"]:
            yield match[0]


def _ad(tokens: Iterator[bytes]) -> Ad:
    ad: Ad = {}
    while (name := next(tokens, None)) != b"]":
        if name == b";":
            continue
        if name is None or not _NAME.fullmatch(name):
            raise _unexpected(name, "a name or ']'")
        if (sign := next(tokens, None)) != b"=":
            raise _unexpected(sign, "'='")
        *expression, end = _expression(tokens)
        if not expression:
            raise _unexpected(end, "a value")
        name = _unquote(name) if name.startswith(b"'") else name
        ad[name.decode(errors="replace").lower()] = _literal(expression)
        if end == b"]":
            break
    return ad


def _expression(tokens: Iterator[bytes]) -> Iterator[bytes]:
    """Up to and with the ';' or ']' that ends it."""
    closers = [b"]"]
    for token in tokens:
        yield token
        if token in _CLOSERS:
            closers.append(_CLOSERS[token])
        elif token in _CLOSERS.values() and token != (wanted := closers.pop()):
            raise _unexpected(token, repr(wanted.decode()))
        if not closers or (token == b";" and len(closers) == 1):
            return
    raise _unexpected(None, repr(closers[-1].decode()))


def _literal(expression: list[bytes]) -> Literal | None:
    if all(token.startswith(b'"') for token in expression):  # neighbouring strings are one
        return b"".join(map(_unquote, expression))
    return _word(b" ".join(expression).replace(b"- ", b"-"))


def _word(word: bytes) -> Literal | None:
    if _INTEGER.fullmatch(word):
        return int(word)
    return {b"true": True, b"false": False}.get(word.lower())


def _unquote(token: bytes) -> bytes:
    def unescape(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return bytes([int(code, 8) if code[0] in b"01234567" else _CONTROLS.get(code[0], code[0])])

    return _ESCAPE.sub(unescape, token[1:-1])


def unparse(value: object) -> bytes:
    """A mapping as an ad, a sequence as a list, and text as a string in UTF-8."""
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape")
    if isinstance(value, bytes):
        return b'"%s"' % _UNSAFE.sub(_escape, value)
    if isinstance(value, Mapping):
        pairs = (b"%s = %s" % (name.encode(), unparse(each)) for name, each in value.items())
        return b"[ %s ]" % b"; ".join(pairs)
    if isinstance(value, Sequence):
        return b"{ %s }" % b", ".join(map(unparse, value))
    return str(value).lower().encode()


def _escape(match: re.Match[bytes]) -> bytes:
    return b"\\" + match[0] if match[0] in b'"\\' else b"\\%03o" % ord(match[0])
