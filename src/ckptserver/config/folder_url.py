"""The `file:` URL of a shared folder."""

import os
import re
from pathlib import PurePosixPath
from urllib.parse import quote, unquote_to_bytes

from ..model.errors import Invalid

_SCHEME = "file://"


def folder_url(text: str) -> str:
    """One spelling for a URL or an absolute path as typed. Only a URL has escapes such as %20."""
    path = text
    if match := re.fullmatch(r"(?is)file:(?://([^/]*))?(.*)", text):
        host, path = match[1] or "", os.fsdecode(unquote_to_bytes(os.fsencode(match[2])))
        if host.lower() not in ("", "localhost"):
            raise Invalid(
                f"{text!r} names the host {host!r}; write file:///PATH, with three slashes "
                "and the path at which this host has mounted the folder"
            )
    if not path.startswith("/") or not path.strip("/") or "\0" in path:
        raise Invalid(f"{text!r} is not file:///PATH, with the absolute path of a folder")
    return _SCHEME + quote(os.fsencode(PurePosixPath("/", path.lstrip("/"))), safe="/ @+=,:")


def folder_of(url: str) -> str | None:
    """The path in what `folder_url` gave. None for another kind of URL."""
    if not url.startswith(_SCHEME):
        return None
    return os.fsdecode(unquote_to_bytes(url.removeprefix(_SCHEME)))
