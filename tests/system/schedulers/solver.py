"""A job that counts until the test lets it finish, and saves only when it gets TERM.

Like many real programs, it then exits 0. It reports to the folder that it was submitted from.
"""

import os
import signal
import time
from pathlib import Path

home = Path(os.environ.get("SLURM_SUBMIT_DIR") or os.environ["SGE_O_WORKDIR"])
task = os.environ.get("SLURM_ARRAY_TASK_ID") or os.environ.get("SGE_TASK_ID", "")
task = task if task.isdigit() else ""
state = Path("state")
terms = []


def report(*words):
    with (home / f"reports{task}").open("a") as file:
        print(*words, file=file)


signal.signal(signal.SIGTERM, lambda *_: terms.append(1))
owner, step = state.read_text().split(":") if state.exists() else (task, "0")
assert owner == task, "this is another task's state"
report("began", step)
step = int(step) + 1
while not terms and not (home / "may-finish").exists():
    step += 1
    time.sleep(0.1)
state.write_text(f"{task}:{step}")
if terms:
    time.sleep(1)  # for a second signal to show
    report("stopped", step, "signals", len(terms))
if not terms or (home / "finish-when-evicted").exists():
    Path("result").write_text(f"task {task}")
    report("finished")
