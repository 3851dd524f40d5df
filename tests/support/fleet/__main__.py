"""Start three servers on loopback that share a folder, until Ctrl-C."""

import argparse
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

BIN = Path(sys.executable).parent
SERVERS = 3


def _serve(stack: ExitStack, folder: Path, index: int, env: dict[str, str]) -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    log = folder / f"server{index}.log"
    command = [BIN / "ckptserver", "--spool", folder / f"spool{index}", "--listen", address]
    command += ["--metrics", "off", "--key-file", folder / "key", "--cache-size", "1GiB"]
    command += ["--remote", folder / "shared"]
    with log.open("w") as output:
        server = stack.enter_context(subprocess.Popen(command, env=env, stderr=output))
    stack.callback(server.terminate)
    while '"ready"' not in log.read_text():
        if server.poll() is not None:
            raise RuntimeError(f"server {index} did not start: {log.read_text().strip()}")
        time.sleep(0.05)
    print(f"server {index}: {address}, process {server.pid}", flush=True)
    return address


def _run(folder: Path) -> None:
    with ExitStack() as stack:
        (folder / "shared").mkdir(parents=True, exist_ok=True)
        env = {"PATH": os.environ["PATH"]}
        addresses = [_serve(stack, folder, index + 1, env) for index in range(SERVERS)]
        command = [BIN / "ckptserver", "token", "demo", "--key-file", folder / "key"]
        token = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
        (token_file := folder / "token").write_bytes(token)
        print(
            f"\nIn another terminal, store something, kill server 1, and restore it:\n\n"
            f"  export CKPT_SERVER={','.join(addresses)}\n"
            f"  export CKPT_TOKEN_FILE={shlex.quote(str(token_file))}\n"
            f"  {shlex.quote(str(BIN / 'ckpt'))} store sim README.md\n\n"
            "Ctrl-C stops the fleet.",
            flush=True,
        )
        signal.pause()


def main() -> None:
    parser = argparse.ArgumentParser(prog="fleet", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the data and the logs")
    folder = parser.parse_args().folder.resolve()
    os.umask(0o077)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            _run(folder)
    except (RuntimeError, OSError) as error:
        sys.exit(f"fleet: {error}")


main()
