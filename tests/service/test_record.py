"""The TransferLog and the metrics."""

import gzip
import re
import socket
import subprocess
from collections import Counter

import pytest

from ckptserver import Denied, NotFound
from tests.support.commands import program
from tests.support.proxy import DOWN, UP, Fault
from tests.support.servers import eventually, parse_transfer
from tests.support.trees import MIB, noise

CONDOR_FIELDS = r"\d\d?/\d\d? \d\d:\d\d:\d\d {} bytes \d+ sec 127\.0\.0\.1 alice@127\.0\.0\.1 "


@pytest.fixture
def busy_day(server, client, proxy, tree, target):
    """Seven transfers, of which four fail."""
    client.store("secret-job", tree({"a": noise(1000)}))
    server.client(via=proxy(server, Fault(UP, after=MIB + 5))).store(
        "secret-job", tree({"a": noise(3 * MIB)})
    )
    server.client(via=proxy(server, Fault(DOWN, after=MIB))).restore("secret-job", target)
    with pytest.raises(NotFound):
        client.restore("absent", target)
    with pytest.raises(Denied):
        server.client("bob").store("alice/secret-job", target)
    return server.transfers(7)


def test_a_line_has_condors_ten_fields_and_then_pairs(server, client, tree, target):
    client.store("sim", tree({"a": noise(1000), "zeros": bytes(MIB)}))
    client.restore("sim", target)
    for kind, transfer in zip(("R S", "S S"), server.transfers(2), strict=True):
        pairs = rf"job=alice/sim number=1 expected={MIB + 1000} time=[\d-]{{10}}T[\d:]{{8}}Z "
        assert re.match(CONDOR_FIELDS.format(f"{kind} 1000") + pairs, transfer["line"])
        assert transfer["host"] == socket.gethostname()


def test_users_text_cannot_forge_a_field_or_a_line(server, tree):
    owner, name, label = "a b=c", "x cause=ok %41 ü\u202e\u00a0\\", "'\" number=9"
    server.client(owner).store(name, tree({"a": "1"}), label=label)
    (transfer,) = server.transfers(1)
    assert (transfer["job"], transfer["label"]) == (f"{owner}/{name}", label)
    assert (transfer["number"], "cause" in transfer) == ("1", False)
    assert transfer["line"].split()[9] == "a%20b%3Dc@127.0.0.1"
    assert re.fullmatch(r"[ !#-&(-~]+", transfer["line"])


def test_the_counters_agree_with_the_transfer_log(server, busy_day):
    for letter, direction in (("R", "store"), ("S", "restore")):
        lines = [each for each in busy_day if each["kind"][0] == letter]
        outcomes = Counter(each.get("cause", "ok") for each in lines)
        assert len(outcomes) == 3

        def metric(name, direction=direction, **labels):
            return server.metric(f"ckptserver_{name}", direction=direction, **labels)

        assert {key: metric("transfers_total", outcome=key) for key in outcomes} == outcomes
        assert metric("transfers_total") == metric("transfer_duration_seconds_count") == len(lines)
        assert metric("transfer_bytes_total") == sum(each["bytes"] for each in lines)
    assert server.metric("ckptserver_spool_free_bytes") > 0
    assert not re.search("alice|bob|secret-job|127.0.0.1|_created", server.get("/metrics"))


def test_a_transfer_counts_as_active_while_it_lasts(server, client):
    with client.upload("sim"):
        assert server.metric("ckptserver_transfers_active", direction="store") == 1
    eventually(lambda: server.metric("ckptserver_transfers_active") == 0)


@pytest.mark.usefixtures("busy_day")
def test_promtool_accepts_the_metrics(server):
    command = [program("promtool"), "check", "metrics"]
    result = subprocess.run(command, input=server.get("/metrics"), capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


@pytest.mark.parametrize("way", ["create", "nocreate", "copytruncate"])
def test_the_transfer_log_survives_logrotate(server, client, tree, tmp_path, way):
    rules = tmp_path / "rules"
    rules.write_text(f'"{server.spool}/TransferLog" {{\n rotate 2\n compress\n {way}\n}}\n')
    rules.chmod(0o644)
    client.store("before", tree({"a": "1"}))
    server.transfers(1)
    subprocess.run([program("logrotate"), "-f", "-s", tmp_path / "state", rules], check=True)
    client.store("after", tree({"a": "1"}))
    rotated = gzip.decompress((server.spool / "TransferLog.1.gz").read_bytes()).decode()
    assert [parse_transfer(line)["job"] for line in rotated.splitlines()] == ["alice/before"]
    (fresh,) = server.transfers(1)
    assert re.match(CONDOR_FIELDS.format("R S 1") + "job=alice/after ", fresh["line"])


def test_a_broken_transfer_log_is_counted_and_fails_no_store(server, client, tree):
    (server.spool / "TransferLog").unlink(missing_ok=True)
    (server.spool / "TransferLog").mkdir()
    assert client.store("sim", tree({"a": "1"})).number == 1
    eventually(lambda: server.metric("ckptserver_background_errors_total") == 1)
