"""Kills orbits.py midway, resumes it in a fresh folder, and compares it with an undisturbed run.

usage: demo.py [STEPS]
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

BIN = Path(sys.executable).parent
ORBITS = Path(__file__).resolve().with_name("orbits.py")
# Your own server, token and settings play no part.
CLEAN = {name: value for name, value in os.environ.items() if not name.startswith("CKPT")}


@contextmanager
def private_server(spool):
    """Yields the environment of a client of it."""
    command = [BIN / "ckptserver", "--spool", spool, "--listen", "127.0.0.1:0", "--metrics", "off"]
    with subprocess.Popen(command, env=CLEAN, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = await_address(server)
            make_token = [BIN / "ckptserver", "token", "alice", "--spool", spool]
            token = subprocess.run(make_token, env=CLEAN, capture_output=True, check=True).stdout
            print(f"A server listens on {address}.")
            yield CLEAN | {"CKPT_SERVER": address, "CKPT_TOKEN": token, "CKPT_CONFIG": os.devnull}
        finally:
            server.terminate()


def await_address(server):
    line = "it said nothing"
    for line in server.stderr:
        if line.startswith("{") and (event := json.loads(line))["event"] == "ready":
            return event["listen"][0]
    sys.exit(f"The server did not start: {line}")


def run_job(job, steps, folder, env, kill_at=None):
    """Runs it in a new folder, as on a new node. Returns its last line."""
    folder.mkdir()
    command, line = [sys.executable, ORBITS, job, steps], ""
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout:
            print("   ", line, end="")
            if kill_at and line.startswith(kill_at):
                child.kill()
                print("    kill -9")
                return line
    if child.returncode:
        sys.exit("The job failed.")
    return line


def main(steps="24000"):
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch, private_server(Path(scratch, "spool")) as env:
        print("\n1. The job runs undisturbed.")
        expected = run_job("undisturbed", steps, Path(scratch, "node1"), env)
        print("\n2. The same job is evicted.")
        run_job("evicted", steps, Path(scratch, "node2"), env, kill_at="checkpoint 3 ")
        print("\n$ ckpt ls evicted")
        subprocess.run([BIN / "ckpt", "ls", "evicted"], env=env, check=True)
        print("\n3. It starts again in an empty folder.")
        resumed = run_job("evicted", steps, Path(scratch, "node3"), env)
    if resumed != expected:
        sys.exit("\nThe results differ.")
    print("\nThe resumed job ended with the undisturbed result, to the last digit.")


if __name__ == "__main__":
    main(*sys.argv[1:])
