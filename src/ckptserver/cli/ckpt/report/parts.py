"""What both kinds of page are made of."""

import time
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

from ....model.fields import Fields
from ..status import identity
from .markup import Content, Html, percent, tag
from .verdicts import Level

# Should a name ever slip through as markup, the browser would still run and fetch nothing.
# The empty icon keeps it from asking for one.
_HEAD = """\
<!doctype html><html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; \
style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
"""
_TICKS = (1, 2, 5, 15, 30, 60, 120, 300, 900, 1800, *(3600 * n for n in (1, 2, 3, 6, 12, 24, 48)))
_MOST_TICKS = 5


class Page(NamedTuple):
    headline: str
    html: str


def page(title: str, headline: str, status: Fields, servers: list[str], *content: Content) -> Page:
    made = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(status["time"]))
    server = servers[0] + f" and {len(servers) - 1:,} more" * (len(servers) > 1)
    header = tag(
        "header",
        tag("p.brand", "ckptserver report"),
        tag("h1", title),
        tag("p.quiet", f"As of {made}, as {identity(status)} sees it on {server}"),
    )
    style = Html(files(__package__).joinpath("style.css").read_text(encoding="utf-8"))
    head = f"{_HEAD}{tag('title', f'{title}: {headline}')}{tag('style', style)}</head>"
    return Page(headline, f"{head}{tag('body', header, tag('main', content))}</html>\n")


def sign(level: Level) -> Html:
    """Each level has a shape and a glyph of its own, beside its colour."""
    return tag(f"span.sign.{level.style}", role="img", aria_label=level.title)


def banner(level: Level, headline: str, *content: Content) -> Html:
    text = tag("div", tag("h2", headline), content)
    return tag(f"section.banner.{level.style}", sign(level), text)


def card(title: str, *content: Content, note: str | None = None) -> Html:
    return tag("section.card", tag("h2", title), note and tag("p.quiet", note), content)


def command(text: str) -> Content:
    return text and tag("p.quiet", "To see more: ", tag("code", text))


def table(columns: Sequence[Any], rows: Iterable[Sequence[Content]], style: str = "") -> Html:
    """A column whose title starts with `>` is set to the right, and an empty one is left out."""
    filled = [each for each in zip(columns, *rows, strict=True) if any(each[1:])]
    columns, *rows = zip(*filled, strict=True) if filled else [()]
    kinds = [".number" * title.startswith(">") for title in columns]
    titles = [title.lstrip(">") for title in columns]
    head = (
        tag(f"th{kind}", title, scope="col", data_title=title)
        for kind, title in zip(kinds, titles, strict=True)
    )
    body = (
        tag(
            "tr",
            tag("th", first, scope="row"),
            (
                tag(f"td{kind}", cell, data_title=title)
                for kind, title, cell in zip(kinds[1:], titles[1:], rest, strict=True)
            ),
        )
        for first, *rest in rows
    )
    return tag(f"table{style}", tag("thead", tag("tr", head)), tag("tbody", body))


def legend(*entries: tuple[str, str]) -> Html:
    return tag("ul.legend", (tag("li", tag(f"i.{style}"), text) for style, text in entries))


def moment(seconds: float) -> str:
    return time.strftime("%b %d %H:%M", time.localtime(seconds))


def axis(first: float, last: float) -> Html:
    ticks = (
        tag("span", text, style=f"left:{percent(at - first, last - first)}")
        for at, text in _ticks(first, last)
    )
    return tag("div.axis", ticks, aria_hidden="true")


def _ticks(first: float, last: float) -> Iterator[tuple[float, str]]:
    """At round local times, and clear of both ends."""
    span = last - first
    days = 86400 * (span // (86400 * _MOST_TICKS) + 1)
    step = next((each for each in _TICKS if span / each <= _MOST_TICKS), days)
    at = first - (first + time.localtime(first).tm_gmtoff) % step
    while (at := at + step) < last - span / 20:
        local = time.localtime(at)
        is_day = step >= 86400 or (step >= 60 and local.tm_hour == local.tm_min == 0)
        shape = "%b %d" if is_day else "%H:%M" if step >= 60 else "%H:%M:%S"
        if at > first + span / 20:
            yield at, time.strftime(shape, local)
