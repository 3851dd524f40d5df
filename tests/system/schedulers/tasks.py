"""One of two tasks that need 3 s to save. After USR1 it waits to be ended; after TERM it exits."""

import os
import signal
import sys
import time
from pathlib import Path

home, rank = Path(os.environ["SLURM_SUBMIT_DIR"]), os.environ["SLURM_PROCID"]
save_signal = signal.Signals[f"SIG{sys.argv[1]}"]
state, asked = Path(f"state{rank}"), []


def report(*words):
    with (home / f"reports{rank}").open("a") as file:
        print(*words, file=file)


signal.signal(save_signal, lambda *_: asked.append(1))
step = int(state.read_text()) if state.exists() else 0
report("began", step)
while not asked:
    if (home / "may-finish").exists():
        report("finished")
        sys.exit()
    step += 1
    time.sleep(0.1)
state.write_text("torn")
time.sleep(3)
state.write_text(str(step))
report("stopped", step, "signals", len(asked))
if save_signal == signal.SIGTERM:
    sys.exit(85)
Path(f"saved{rank}").touch()
if rank == "0":
    while not Path("saved1").exists():
        time.sleep(0.05)
    Path("saved1").unlink()
    Path("saved0").rename("saved")
time.sleep(600)
