"""A real program under asyncio, and a real Ctrl-C."""

import signal
import subprocess
import sys

import pytest

from tests.support.proxy import DOWN, Fault
from tests.support.trees import MIB, noise

pytestmark = pytest.mark.slow

PROGRAM = """
import asyncio, signal, sys
import ckptserver

async def main():
    async with ckptserver.AsyncClient() as client:
        await client.restore("sim", sys.argv[1])

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    asyncio.run(main())
except KeyboardInterrupt:
    print("interrupted; trio is imported:", "trio" in sys.modules)
"""


def test_ctrl_c_stops_a_restore_and_leaves_nothing(server, client, proxy, tree, target):
    client.store("sim", tree({"a": noise(3 * MIB)}))
    env = server.env(via=proxy(server, stall := Fault(DOWN, "stall", after=MIB + 1)))
    command = [sys.executable, "-X", "dev", "-c", PROGRAM, target]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=env | {"CKPT_CONFIG": "/dev/null"}, **pipes) as program:
        assert stall.struck.wait(30)
        program.send_signal(signal.SIGINT)
        lines = program.communicate(timeout=30)[0].splitlines()
    # In this mode asyncio also reports each step that was slow.
    said = [line for line in lines if not line.startswith("Executing <")]
    assert said == ["interrupted; trio is imported: False"]
    assert not target.exists()
