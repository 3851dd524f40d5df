"""The alerts and the dashboard, in a real Prometheus that scrapes a real daemon."""

import json
import math
import re
import shutil
import urllib.parse
import urllib.request

import pytest

import ckptserver
from tests.support.commands import program, running
from tests.support.deploy import DEPLOY, run
from tests.support.manual import ROOT
from tests.support.servers import eventually
from tests.support.trees import MIB, noise

pytestmark = pytest.mark.slow

DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
GRAFANAS_VARIABLES = {"$instance": ".+", "$__rate_interval": "5m", "$__range": "6h"}


class Prometheus:
    def __init__(self, address):
        self._address = address

    def ask(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url, timeout=20) as reply:
            return json.load(reply)["data"]

    def values(self, query):
        for name, value in GRAFANAS_VARIABLES.items():
            query = query.replace(name, value)
        found = (float(each["value"][1]) for each in self.ask("query", query=query)["result"])
        return [value for value in found if not math.isnan(value)]

    def alerts(self, state):
        alerts = self.ask("alerts")["alerts"]
        return {each["labels"]["alertname"] for each in alerts if each["state"] == state}


@pytest.fixture
def server(spawn):
    return spawn("--quota", "8MiB", "--max-stores", "1")


@pytest.fixture
def prometheus(server, tmp_path, stack):
    """With the shipped settings, but quicker, and aimed at the test's daemon."""
    config = shutil.copytree(DEPLOY / "prometheus", tmp_path / "etc") / "prometheus.yml"
    settings = config.read_text().replace("15s", "250ms")
    config.write_text(settings.replace("ckptserver:5655", f"127.0.0.1:{server.metrics_port}"))
    command = [program("prometheus"), f"--config.file={config}", "--web.listen-address=127.0.0.1:0"]
    log = tmp_path / "prometheus.log"
    how = {"stderr": stack.enter_context(log.open("w"))}
    stack.enter_context(running([*command, f"--storage.tsdb.path={tmp_path}/data"], **how))
    eventually(lambda: "ready to receive web requests" in log.read_text(), 60)
    address = eventually(lambda: re.search(r'"Listening on".* address=(\S+)', log.read_text()))
    prometheus = Prometheus(address[1])
    eventually(lambda: prometheus.values('up{job="ckptserver"}') == [1], 60)
    return prometheus


def test_the_rules_pass_their_unit_tests():
    run("promtool", "check", "config", "--lint-fatal", DEPLOY / "prometheus/prometheus.yml")
    run("promtool", "test", "rules", ROOT / "tests/system/deploy/alerts_test.yml")


def test_every_query_of_the_dashboard_has_data_after_traffic(prometheus, client, tree, target):
    with pytest.raises(ckptserver.NotFound):
        client.restore("sim", to=target)
    client.store("sim", [tree({"state": noise(2 * MIB)})])
    client.restore("sim", to=target)

    queries = {
        panel["title"]: [each["expr"] for each in panel["targets"]] for panel in DASHBOARD["panels"]
    }
    eventually(lambda: sum(value > 0 for value in prometheus.values(*queries["Throughput"])) == 2)
    eventually(lambda: prometheus.values(*queries["Restores"]) > [0])
    assert [
        each for panel in queries.values() for each in panel if not prometheus.values(each)
    ] == []
    assert prometheus.values(*queries["Failed"]) == [0]
    assert prometheus.alerts("firing") == set()

    _datasource, servers = DASHBOARD["templating"]["list"]
    series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", servers["query"]).groups()
    assert len(prometheus.ask(f"label/{label}/values", **{"match[]": series})) == 1


def test_real_faults_raise_their_alerts(prometheus, server, client, tree, target):
    with pytest.raises(ckptserver.NoSpace):
        client.store("big", [tree({"state": noise(9 * MIB)})])
    client.store("sim", [tree({"state": b"right"})])
    (server.job_folder("alice/sim") / "000001/files/state").write_bytes(b"wrong")
    with pytest.raises(ckptserver.Damaged):
        client.restore("sim", to=target)
    expected = {"CkptserverDamage", "CkptserverStoresLackSpace"}
    eventually(lambda: prometheus.alerts("firing") == expected, 60)

    server.stop()
    eventually(lambda: "CkptserverDown" in prometheus.alerts("pending"), 60)
    [group] = prometheus.ask("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
