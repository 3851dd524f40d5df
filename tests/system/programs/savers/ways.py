"""Saves in one of several ways. At TERM it unwinds, which closes the file, and exits 1."""

import itertools
import os
import signal
import sys
import time

QUARTERS = range(4)
LINES = 1000


def pause():
    time.sleep(0.025)


def plain(line):
    with open("a.rst", "wb") as file:
        for _ in QUARTERS:
            file.write(line * LINES)
            pause()


def overwrite(line):
    """The size shows nothing."""
    with open(os.open("a.rst", os.O_WRONLY | os.O_CREAT), "wb", buffering=0) as file:
        for _ in QUARTERS:
            file.write(line * LINES)
            pause()


def reopen(line):
    """As with an HDF5 file that is made, and then opened again for each data set."""
    open("a.rst", "wb").close()
    for _ in QUARTERS:
        with open("a.rst", "ab") as file:
            file.write(line * LINES)
        pause()


def memmap(line):
    """inotify does not see these writes."""
    import numpy

    array = numpy.memmap("a.rst", "S8", "r+" if os.path.exists("a.rst") else "w+", shape=(4, LINES))
    for quarter in QUARTERS:
        array[quarter] = line
        pause()


def ranks(line):
    """Two processes share one file, and one is done sooner."""
    flags = os.O_WRONLY | os.O_CREAT
    with open(os.open("a.rst", flags), "wb", buffering=0) as file:
        if not (other := os.fork()):
            file.close()
            os.write(os.open("a.rst", flags), line * LINES)
            os._exit(0)
        file.seek(len(line) * LINES)
        for _ in QUARTERS[1:]:
            file.write(line * LINES)
            pause()
        os.waitpid(other, 0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    for step in itertools.count(int(sys.argv[2])):
        globals()[sys.argv[1]](b"%07d\n" % step)
        time.sleep(0.1)
