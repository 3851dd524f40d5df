"""HTML in which all is text but what `tag` has made, so no name can become markup."""

from collections.abc import Iterable
from html import escape
from typing import TypeAlias

from ....model.names import printable


class Html(str):
    __slots__ = ()


Content: TypeAlias = "str | Iterable[Content] | None"


def _render(content: Content) -> str:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return escape(printable(content))
    return "".join(map(_render, content or ()))


def tag(selector: str, *content: Content, **attributes: str | None) -> Html:
    """The selector is as in CSS: `p.note.small`. `aria_label` stands for `aria-label`."""
    name, *classes = selector.split(".")
    pairs = {"class": " ".join(classes) or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{escape(printable(value))}"'
        for key, value in pairs.items()
        if value is not None
    )
    return Html(f"<{name}{written}>{_render(content)}</{name}>")


def percent(part: float, whole: float) -> str:
    return f"{min(max(100 * part / whole, 0), 100) if whole else 0:.2f}%"
