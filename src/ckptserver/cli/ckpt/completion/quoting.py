"""A shell's line into words, and words back into what the shell may insert. Nothing is run."""

import re
from typing import NamedTuple

from .offers import Offer

# `shlex` refuses the open quote or the lone backslash in which a line may end at a Tab.
_PIECE = re.compile(
    r"""(?P<gap>\s+)|'(?P<single>[^']*)(?P<a>'?)|"(?P<double>(?:\\.?|[^"\\])*)(?P<b>"?)"""
    r"""|\\(?P<escaped>.?)|(?P<plain>.)""",
    re.DOTALL | re.ASCII,
)


class Line(NamedTuple):
    words: list[str]
    open_quote: str


def split(line: str) -> Line:
    words, quote = [""], ""
    for piece in _PIECE.finditer(line.lstrip()):
        if piece["gap"]:
            words.append("")
        elif piece["double"] is not None:
            words[-1] += re.sub(r'\\([$`"\\]|$)', r"\1", piece["double"])
        else:
            words[-1] += piece["single"] or piece["escaped"] or piece["plain"] or ""
        quote = "'" if piece["a"] == "" else '"' if piece["b"] == "" else ""
    return Line(words, quote)


def _quoted(text: str, open_quote: str) -> str:
    if not open_quote:
        return re.sub(r"[^\w/.,:=@%+\x80-\U0010ffff-]", r"\\\g<0>", text)
    if open_quote == "'":
        text = text.replace("'", r"'\''")
    else:
        text = re.sub(r'[$`"\\]', r"\\\g<0>", text).replace("!", r'"\!"')
    # Readline closes the quote, unless the text already ends in one.
    return text + open_quote * text.endswith(open_quote)


def answer_for_bash(offer: Offer, line: str, word: str) -> list[str]:
    """bash replaces only `word`: what follows an open quote, or a character such as `:` or `=`."""
    (*_, stays), open_quote = split(line.removesuffix(word))
    rests = ((offer.kept + each)[len(stays) :] for each in offer.words)
    return [offer.kind, *(_quoted(rest, open_quote) for rest in rests)]


def answer_for_zsh(offer: Offer) -> list[str]:
    """zsh does its own quoting. The words are as `_describe` takes them."""
    escaped = {re.sub(r"[\\:]", r"\\\g<0>", word): about for word, about in offer.words.items()}
    words = (f"{word}:{about}" if about else word for word, about in escaped.items())
    return [offer.kind, str(offer.command_at), str(len(offer.kept)), *words]
