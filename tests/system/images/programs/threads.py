"""Threads that work in step, and know nothing of checkpoints. Its arguments are ledger.c's."""

import hashlib
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

steps, gates = int(sys.argv[2]), Path(sys.argv[3])
chains = [b"%d" % index for index in range(4)]
barrier = threading.Barrier(len(chains) + 1)
signal.signal(signal.SIGTERM, lambda *_: os._exit(70))


def work(index):
    for _ in range(steps):
        barrier.wait()
        chains[index] = hashlib.sha256(chains[index] * 50_000).digest()
        barrier.wait()


for index in range(len(chains)):
    threading.Thread(target=work, args=[index]).start()
with tempfile.NamedTemporaryFile(buffering=0) as notes:
    for step in range(steps):
        time.sleep(0.02)
        while not (gates / str(step)).exists():
            time.sleep(0.02)
        barrier.wait()
        barrier.wait()
        notes.write(digest := hashlib.sha256(b"".join(chains)).digest())
        os.write(1, f"step {step} {digest.hex()}\n".encode())
    Path(sys.argv[1]).write_bytes(Path(notes.name).read_bytes())
Path("result").write_text(digest.hex())
