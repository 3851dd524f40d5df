"""Objects that are one file each. They can be written, and created only once, but not swapped."""

import os
from contextlib import suppress

from ....model.blocks import Buffer
from ..backend import Object
from .tree import Tree, parent_of


def read(tree: Tree, key: str) -> Object | None:
    if (found := tree.find(key, lambda: tree.read(key))) is None:
        return None
    content, status = found
    return Object(content, f"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_size:x}")


def stage(tree: Tree, key: str, content: Buffer) -> str:
    """Writes the content beside its place, and returns that path."""
    with tree.leaving_nothing(parent_of(key)):
        return tree.make_in(parent_of(key), lambda path: tree.write(path, content))


def install(tree: Tree, staged: str, key: str, replace: bool) -> bool:
    """Gives a staged file its name. False if that was taken, perhaps by this very call."""
    try:
        if replace:
            tree.rename(staged, key)
        else:
            os.link(staged, key, src_dir_fd=tree.fd, dst_dir_fd=tree.fd)
        done = True
    except FileExistsError:
        done = False
        tree.refresh(parent_of(key))
    finally:
        with suppress(OSError):
            tree.unlink(staged)
    tree.sync_upwards(parent_of(key))
    return done
