"""Making, comparing and damaging files."""

import hashlib
import os
import random
import stat
from pathlib import Path

MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def make_tree(root, files):
    """`files` maps relative paths to text or bytes. Returns `root/.`, which stores its contents."""
    Path(root).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return f"{root}/."


def contents(root):
    """The regular files below `root`, as `make_tree` takes them."""
    files = (path for path in Path(root).rglob("*") if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(root)): path.read_bytes() for path in files}


def snapshot(root):
    """All that a checkpoint keeps of everything below `root`."""
    found = {}
    for folder, subfolders, files in os.walk(os.fsencode(root)):
        for path in (os.path.join(folder, name) for name in subfolders + files):
            status, content = os.lstat(path), None
            if stat.S_ISLNK(status.st_mode):
                content = os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    content = hashlib.file_digest(file, "sha256").hexdigest()
            name = os.path.relpath(path, os.fsencode(root))
            found[name] = stat.filemode(status.st_mode), status.st_mtime_ns, content
    return found


def flip_bit(path, offset=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        (byte,) = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
