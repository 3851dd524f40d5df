"""Small file systems of our own, on loop devices. They need root."""

import fcntl
import os
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path

# EXT4_IOC_SHUTDOWN and its flag NOLOGFLUSH. XFS gives the same numbers the same meaning.
_SHUTDOWN = 0x8004587D
_NO_LOG_FLUSH = 2
# FIFREEZE and FITHAW, which fsfreeze(8) sends.
_FREEZE, _THAW = 0xC0045877, 0xC0045878
_MKFS = {"ext4": ["mkfs.ext4", "-q", "-m0", "-b4096"], "xfs": ["mkfs.xfs", "-q"]}


def run(*command):
    subprocess.run([*map(str, command)], check=True)


class Volume:
    def __init__(self, folder, kind="ext4", size=320 << 20, options=()):
        self.image, self.path = folder / "image", folder / "mounted"
        self.path.mkdir()
        with self.image.open("xb") as image:
            image.truncate(size)
        self._mkfs = [*_MKFS[kind], *options]

    def __enter__(self):
        run(*self._mkfs, self.image)
        self.mount()
        return self

    def __exit__(self, *exception):
        if os.path.ismount(self.path):
            self.unmount()
        self.image.unlink()

    def mount(self):
        run("mount", "-o", "loop", self.image, self.path)

    def unmount(self):
        run("umount", self.path)

    def is_ours(self, fd):
        device = os.fstat(fd).st_dev
        backing = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/loop/backing_file")
        return backing.exists() and self.image.samefile(backing.read_text().rstrip("\n"))

    @contextmanager
    def frozen(self):
        fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            # On any other file system this call would stop the machine.
            if not self.is_ours(fd):
                raise RuntimeError(f"{self.path} is not a mount of {self.image}")
            fcntl.ioctl(fd, _FREEZE)
            try:
                yield
            finally:
                fcntl.ioctl(fd, _THAW)
        finally:
            os.close(fd)

    def cut_power(self, at_the_same_time):
        """Nothing more reaches the image, not even the journal."""
        fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            # On any other file system this call would take the machine's own disk away.
            if not self.is_ours(fd):
                raise RuntimeError(f"{self.path} is not a mount of {self.image}")
            at_the_same_time()
            fcntl.ioctl(fd, _SHUTDOWN, struct.pack("I", _NO_LOG_FLUSH))
        finally:
            os.close(fd)
