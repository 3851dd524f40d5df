"""A pool of processes, which ends its workers with TERM. Its arguments are ledger.c's."""

import multiprocessing
import os
import sys
import time
from pathlib import Path


def square(number):
    return number * number % 1_000_003


if __name__ == "__main__":
    numbers = list(range(2, 50))
    with multiprocessing.Pool(2) as pool:
        for step in range(int(sys.argv[2])):
            time.sleep(0.02)
            while not Path(sys.argv[3], str(step)).exists():
                time.sleep(0.02)
            numbers = pool.map(square, numbers)
            os.write(1, f"step {step} {sum(numbers)}\n".encode())
    Path("result").write_text(str(numbers))
