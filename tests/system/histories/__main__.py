"""Plays many histories at once, since each mostly waits. History N has the seed SEED + N."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

from tests.system.histories.history import PLANTED, History
from tests.system.histories.processes import preload


def play(planted, seed):
    with tempfile.TemporaryDirectory(prefix="history-") as root:
        history = History(seed, Path(root), planted)
        try:
            with history:
                history.play()
        except Exception as error:
            what = error if isinstance(error, AssertionError) else traceback.format_exc()
            replay = f"make history-test HISTORIES=1 SEED={seed}"
            return history.counts, f"FAILED: {what}\nReplay it with: {replay}\n{history.tell()}"
        return history.counts, None


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--histories", type=int, required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--at-once", type=int, default=5 * len(os.sched_getaffinity(0)))
    parser.add_argument("--plant", choices=PLANTED)
    flags = parser.parse_args()
    for name in list(os.environ):
        if name.startswith(("CKPT", "SLURM_", "SGE_", "_CONDOR_", "PBS_", "LSB_", "JOB_")):
            del os.environ[name]
    os.environ["CKPT_CONFIG"] = os.devnull
    preload()
    totals, failed, began = Counter(), 0, time.monotonic()
    seeds = range(flags.seed, flags.seed + flags.histories)
    with multiprocessing.get_context("fork").Pool(min(flags.at_once, len(seeds))) as pool:
        for counts, failure in pool.imap_unordered(partial(play, flags.plant), seeds):
            totals += counts
            if failure:
                failed += 1
                print(failure, flush=True)
    print(", ".join(f"{event}: {times}" for event, times in sorted(totals.items())))
    print(f"{failed} of {len(seeds)} histories failed, in {time.monotonic() - began:.0f} s")
    return bool(failed)


sys.exit(main())
