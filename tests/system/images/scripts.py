"""Small Python programs that pause until a test lets them go on."""

import sys

PRELUDE = """
import mmap, os, pathlib, signal, socket, subprocess, sys, time
gates, noise = pathlib.Path(sys.argv[1]), os.urandom
def say(what, fd=1): os.write(fd, f"{what}\\n".encode())
def pause(gate):
    say(f"at {gate}")
    while not (gates / gate).exists(): time.sleep(0.05)
"""


def python(gates, code):
    """`pause(NAME)` waits for that file in `gates`."""
    return [sys.executable, "-IS", "-c", PRELUDE + code, gates]


def says(line):
    return lambda leg: line in leg.stdout.splitlines()


def evict(run, gate="go"):
    with run as leg:
        leg.wait_until(says(f"at {gate}"))
        leg.process.terminate()
        leg.ends_with(99)
    assert leg.stored, leg.stderr
    return leg


def refused(run, status, *words):
    with run as leg:
        leg.ends_with(status)
    assert leg.stdout == ""
    assert "Traceback" not in leg.stderr
    for word in words:
        assert word in leg.stderr.splitlines()[-1]
