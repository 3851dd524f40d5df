"""The unit's filter against a trace of the daemon at work."""

import os
import re
import signal

import pytest
import trustme

from tests.support.commands import program, succeeded
from tests.support.deploy import DEPLOY, run
from tests.support.fleet.engine import BUCKET
from tests.support.fleet.fixtures import own_cloud  # noqa: F401
from tests.support.fleet.seaweedfs import SeaweedFS
from tests.support.servers import eventually
from tests.support.trees import MIB, noise

pytestmark = pytest.mark.slow

UNIT = (DEPLOY / "systemd/ckptserver.service").read_text()


def expand(names):
    calls = {name for name in names if not name.startswith("@")}
    for group in set(names) - calls:
        listed = run("systemd-analyze", "syscall-filter", group).stdout
        calls |= expand(re.findall(r"^ +([@\w-]+)$", listed, re.M))
    return calls


def allowed_calls():
    allowed = set()
    for negated, names in re.findall(r"^SystemCallFilter=(~?)(.*)", UNIT, re.M):
        calls = expand(names.split())
        allowed = allowed - calls if negated else allowed | calls
    return allowed


@pytest.mark.parametrize("way", ["plain", "tls", "remote"])
def test_the_filter_allows_every_call_of_real_traffic(way, stack, spawn, tree, tmp_path):
    authority, pem, trace = trustme.CA(), tmp_path / "cert.pem", tmp_path / "trace"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    scheme, flags = "ckpt", ()
    settings = {"NOTIFY_SOCKET": str(tmp_path / "notify"), "WATCHDOG_USEC": "1000000"}
    if way == "tls":
        scheme, flags = "ckpts", ("--tls-cert", pem)
    elif way == "remote":
        (folder := tmp_path / "engine").mkdir()
        settings |= stack.enter_context(SeaweedFS(folder, program("weed"))).env()
        flags = ("--remote", f"s3://{BUCKET}/traced")
    server = spawn(
        *flags,
        prefix=(program("strace"), "--daemonize", "--follow-forks", "--output", trace),
        env=settings,
    )
    env = {"CKPT_SERVER": f"{scheme}://{server.address}", "CKPT_CA_FILE": str(tmp_path / "ca.pem")}
    files = {"big": noise(9 * MIB), "sparse": bytes(3 * MIB), "text/a": b"text" * MIB, "b": b"1"}
    source = tree(files | {f"many/{index}": b"1" for index in range(20)})
    for arguments in (
        ["start", "sim"],
        ["store", "sim", source, "--compress"],
        ["store", "sim", source],
        ["store", "sim", source],
        ["restore", "sim", "--to", tmp_path / "cold"],
        ["verify", "sim"],
        ["restore", "sim", "--to", tmp_path / "warm"],
        ["finish", "sim"],
        ["ls"],
        ["rm", "sim"],
    ):
        succeeded(server.ckpt(*arguments, env=env))
    succeeded(server.ckpt("status", owner=None, env={"CKPT_CA_FILE": env["CKPT_CA_FILE"]}))
    server.get("/metrics")
    eventually(lambda: not os.listdir(server.spool / "trash"))
    server.process.send_signal(signal.SIGHUP)
    assert server.stop(signal.SIGTERM) == 0
    eventually(lambda: re.search(rf"^{server.process.pid} +\+\+\+ exited", trace.read_text(), re.M))

    made = set(re.findall(r"^\d+ +(\w+)\(", trace.read_text(), re.M))
    assert {"fsync", "getsockopt", "utimensat"} <= made
    assert way != "plain" or "mincore" in made
    assert made - allowed_calls() == set()
    families = set(re.findall(r" socket(?:pair)?\((AF_\w+)", trace.read_text()))
    assert families <= set(re.search(r"^RestrictAddressFamilies=(.*)", UNIT, re.M)[1].split())
