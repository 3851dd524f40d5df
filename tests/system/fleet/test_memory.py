"""A server's memory while packs go to and come from the bucket."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.servers import eventually
from tests.support.trees import MIB, noise

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def memory(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) >> 10


def test_memory_is_bounded_under_load_and_comes_back(join, tree, tmp_path):
    first, cold, source = join(), join(), tree({"f": noise(40 * MIB)})
    for job in range(14):
        first.client(timeout=200).store(f"old{job}", [source])
    idle = memory(cold, "VmRSS")

    def restore(job):
        cold.client(timeout=200).restore(f"old{job}", to=tmp_path / f"to{job}")
        (tmp_path / f"to{job}/f").unlink()

    def store(job):
        cold.client(timeout=200).store(f"new{job}", [source])

    def is_back():
        return memory(cold, "VmRSS") < idle + 40

    for job in range(6):
        restore(job)
    eventually(is_back)
    with ThreadPoolExecutor(16) as threads:
        for each in [
            threads.submit(work, job) for job in range(6, 14) for work in (restore, store)
        ]:
            each.result()
    eventually(is_back)
    print(f"MiB: {idle} idle, {memory(cold, 'VmHWM')} at most, {memory(cold, 'VmRSS')} afterwards")
    assert memory(cold, "VmHWM") < 250
