"""A job with no checkpoint code. It counts, and keeps the sum in a file, until it may finish."""

import os
import time
from pathlib import Path

home = Path(os.environ.get("SLURM_SUBMIT_DIR") or os.environ["SGE_O_WORKDIR"])
total = Path("total")
total.write_text("0")
step = 0
while not (home / "may-finish").exists():
    step += 1
    total.write_text(str(int(total.read_text()) + step))
    os.write(1, b"step %d of user %d\n" % (step, os.getuid()))
    time.sleep(0.1)
Path("result").write_text(str(step))
