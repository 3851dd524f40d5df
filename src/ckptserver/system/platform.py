"""This host's platform. The standard library's `platform` would cost `ckpt` several ms."""

import os
from contextlib import suppress
from functools import cache

from .._version import __version__
from ..model.names import printable


@cache
def this_platform() -> dict[str, str]:
    system = os.uname()
    facts = {
        "host": system.nodename,
        "os": _distribution() or system.sysname.lower(),
        "kernel": system.release,
        "arch": system.machine,
        "libc": _libc(),
        "client": __version__,
    }
    return {key: printable(value)[:128] for key, value in facts.items()}


def _distribution() -> str | None:
    for path in ("/etc/os-release", "/usr/lib/os-release"):
        with suppress(OSError), open(path, "rb") as file:
            pairs = (line.decode(errors="replace").strip().partition("=") for line in file)
            release = {key: value.strip("\"'") for key, _, value in pairs}
            return "-".join(filter(None, (release.get("ID"), release.get("VERSION_ID"))))
    return None


def _libc() -> str:
    with suppress(OSError, ValueError):
        return (os.confstr("CS_GNU_LIBC_VERSION") or "other").replace(" ", "-")
    return "other"
