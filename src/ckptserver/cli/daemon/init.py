"""`ckptserver init`."""

import os
from contextlib import ExitStack

from ...daemon.auth.keyring import KeyFile
from ...daemon.logs import configure_logging
from ...daemon.opening import open_service
from ...model.errors import Invalid, local_failure
from ...model.names import printable
from ...storage.local.layout import Layout
from .config import load_settings, spool_of, subcommand


def init(arguments: list[str]) -> None:
    parser = subcommand(
        "init",
        ("spool", "key_file", "remote"),
        "Make a spool and its key without serving, for a daemon with --no-create.\n"
        "Run it as the daemon's user. It keeps a spool or a key that is there already.",
        "runuser -u ckptserver -- ckptserver init --spool /var/ckpt",
    )
    settings = load_settings(parser.parse_args(arguments))
    layout = Layout(spool_of(settings))
    existed = os.path.exists(layout.format)
    try:
        if os.geteuid() == 0 and os.path.isdir(layout.root) and os.stat(layout.root).st_uid != 0:
            raise Invalid(
                f"run init as the owner of {layout.root}, or the daemon could not read the result"
            )
        lock, _ = layout.claim(create=True)
    except OSError as error:
        raise local_failure("make the spool", layout.root, error) from None
    try:
        KeyFile(settings.key_file or layout.key)
    finally:
        os.close(lock)
    shown = printable(layout.root)
    print(f"{shown} is a spool already" if existed else f"made the spool {shown}")
    if settings.remote is not None:
        configure_logging("warning")
        with ExitStack() as stack:
            open_service(stack, settings, create=True)
        print(f"{settings.remote} holds its store")
