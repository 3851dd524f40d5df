"""Finding a shared folder fit for use when a server starts, and making it ready the first time."""

import os
from contextlib import suppress

import structlog

from ....model.errors import CheckpointError, Unavailable, reason
from ....model.names import printable
from ....system.disk import durable, mounts
from ....system.stalls import within
from ....system.users import user_name
from ..backend import Fault
from ..layout import FORMAT
from . import safety
from .root import HUNG_SECONDS, OWN, RESERVE, Root
from .tidying import KINDS, TURNS
from .tree import TOP, Tree, temporary_in

log = structlog.get_logger()


def prepare(root: Root, create: bool) -> None:
    """Only with `create` is anything written to a folder that holds no store."""
    shown = printable(root.path)
    try:
        within(HUNG_SECONDS, lambda: _prepare(root, create))
    except Fault as fault:
        raise CheckpointError(
            f"the folder {shown} cannot be used: {printable(str(fault))}"
        ) from None
    except PermissionError as error:
        raise CheckpointError(
            f"the folder {shown} cannot be used: {reason(error)}; {_whose(root.path)}"
        ) from None
    except OSError as error:
        raise Unavailable(f"the folder {shown} cannot be used: {reason(error)}") from None


def _prepare(root: Root, create: bool) -> None:
    if point := mounts.unmounted_above(os.path.realpath(root.path)):
        raise Fault(f"/etc/fstab names the mount point {point}, and nothing is mounted there")
    if not os.path.lexists(root.path):
        _make(root.path, create)
    with durable.opened(root.path, durable.FOLDER_FLAGS) as fd:
        kind = safety.judge_mount(fd)
        tree, root.cached = Tree(fd, kind.cached), kind.cached
        if not tree.find(OWN, lambda: tree.stat(OWN)):
            _check_may_create(tree, create)
        for folder in (OWN, RESERVE, TURNS):
            tree.mkdir(folder)
        root.reserve.with_room(lambda: _check_new_files(tree, root.path), urgent=True)
        if kind.local:
            root.reserve.with_room(lambda: safety.claim_for_this_host(tree), urgent=True)
            detail = f"the shared folder is on {kind.type}, so only this host can use it"
            if when := safety.LOST_WITH.get(kind.type):
                detail += f", and its checkpoints are lost {when}"
            log.warning("folder-local", detail=detail)
        durable.sync_path(root.path)
        root.reserve.refill()
        if os.fstat(fd).st_mode & 0o002:
            log.warning("folder-open", detail="every user may write to the shared folder")


def _make(path: str, create: bool) -> None:
    parent = os.path.dirname(path)
    with durable.opened(parent if os.path.lexists(parent) else "/", os.O_PATH) as fd:
        # An empty folder is what a mount point looks like while nothing is mounted.
        in_use = os.path.lexists(parent) and (os.path.ismount(parent) or os.listdir(parent))
        if not (create and in_use):
            raise Fault("it does not exist; mount its file system, or if that is mounted, make it")
        safety.judge_mount(fd)
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)


def _check_may_create(tree: Tree, create: bool) -> None:
    with durable.opened(TOP, durable.FOLDER_FLAGS, dir_fd=tree.fd) as fd:
        names = os.listdir(fd)
    # A copy of a store may lack the hidden folder. A spool has a FORMAT too.
    if OWN in names or (FORMAT in names and "lock" not in names):
        return
    if not create:
        raise Fault(
            "it holds no store; mount its file system, and check --remote. "
            "`ckptserver init` makes a new store, for a spool that has had none"
        )
    if taken := next((name for name in KINDS if name in names), None):
        raise Fault(f"it holds a {taken}/ that is not a bucket's; choose an empty folder")


def _check_new_files(tree: Tree, path: str) -> None:
    tree.touch(probe := temporary_in(OWN))
    try:
        made = tree.stat(probe)
    finally:
        tree.unlink(probe)
    if os.geteuid() == 0 and made.st_uid != 0:
        raise Fault(
            f"its file server gives root's files to the uid {made.st_uid} (root squash); "
            "run the server as an account of its own"
        )
    if made.st_uid != tree.stat(OWN).st_uid:
        raise Fault(_whose(path))
    if made.st_mode & 0o077:
        raise Fault("its file system ignores a file's mode, so every user could read checkpoints")
    with suppress(FileNotFoundError):
        tree.stat(OWN.upper())
        raise Fault("its file system ignores the case of names, so two jobs could become one")


def _whose(path: str) -> str:
    ours = f"this server runs as {user_name(os.geteuid())} (uid {os.geteuid()})"
    for each in (f"{path}/{OWN}", path, os.path.dirname(path)):
        with suppress(OSError):
            ours = f"{printable(each)} belongs to the uid {os.stat(each).st_uid}, and {ours}"
            break
    squash = ", which should not be root, since file servers squash it" * (os.geteuid() == 0)
    return f"{ours}; the folder and all its servers must have one uid{squash}"
