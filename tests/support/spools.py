"""Short ways to fill a job, and to look at it."""

import json
import subprocess
from contextlib import suppress

from ckptserver import NotFound
from ckptserver.cli.daemon.check import check
from tests.support.servers import BIN


def put(client, job="sim", content=b"state", **options):
    """Stores a checkpoint of one file, `data`, and gives its number."""
    upload = client.upload(job, **{"size": len(content)} | options)
    with upload, upload.open("data") as file:
        file.write(content)
    return upload.result.number


def fill(client, count, job="sim"):
    """Stores checkpoints that differ, each with its likely number as content. Gives the last."""
    newest = 0
    with suppress(NotFound):
        newest = max(states(client, job), default=0)
    return [put(client, job, b"%d" % (newest + 1 + index)) for index in range(count)][-1]


def get(client, job="sim", **options):
    with client.checkpoint(job, **options) as saved, saved.open("data") as file:
        return file.read()


def states(client, job="sim"):
    return {each.number: each.state for each in client.list(job)}


def pins(client, job="sim"):
    return {each.number: each.pins for each in client.list(job)}


def format_of(server):
    return json.loads((server.spool / "FORMAT").read_bytes())["format"]


def repair(server):
    check(["--repair", "--spool", str(server.spool)])


def stored_file(server, number, name="files/data", job="alice/sim"):
    return server.job_folder(job) / f"{number:06d}" / name


def admin(server, *arguments, **options):
    """Runs a subcommand of `ckptserver` on the server's spool."""
    command = [BIN / "ckptserver", *arguments, "--spool", server.spool]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
