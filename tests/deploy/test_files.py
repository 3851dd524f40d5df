"""The files under deploy/ agree with the daemon and the manual."""

import argparse
import re

from ckptserver.cli.daemon.config import add_flags, load_settings
from ckptserver.config.settings import Settings
from ckptserver.service.reporting.metrics import Metrics
from ckptserver.service.transfer.record import OUTCOMES
from tests.support.deploy import DEPLOY
from tests.support.manual import ROOT, first_column

ALERTS = (DEPLOY / "prometheus/alerts.yml").read_text()
DASHBOARD = (DEPLOY / "grafana/dashboard.json").read_text().replace('\\"', '"')


def load(path):
    add_flags(parser := argparse.ArgumentParser())
    return load_settings(parser.parse_args(["--config", str(path)]), {})


def test_the_config_sets_only_the_spool_and_its_examples_load(tmp_path):
    shipped, all_on = DEPLOY / "systemd/server.toml", tmp_path / "server.toml"
    assert load(shipped) == Settings(spool="/var/ckpt")
    all_on.write_text(re.sub(r"^#(?=[\w[])", "", shipped.read_text(), flags=re.M))
    assert load(all_on).keep == 3


def test_alerts_and_panels_name_only_metrics_and_outcomes_that_exist():
    real = {sample.name for family in Metrics().registry.collect() for sample in family.samples}
    real |= {family.name for family in Metrics().registry.collect()}
    for text in (ALERTS, DASHBOARD):
        assert set(re.findall(r"(?<!:)\bckptserver_\w+", text)) - real == set()
        outcomes = "|".join(re.findall(r'outcome[=!~]+"([^"]+)"', text)).split("|")
        assert set(outcomes) <= set(OUTCOMES)


def test_the_alerts_and_the_dashboard_agree_on_what_a_failure_is():
    assert re.search(r'outcome!~"[^"]+"', ALERTS)[0] in DASHBOARD


def test_every_alert_has_a_unit_test_and_a_row_in_the_manual():
    alerts = re.findall(r"alert: (\w+)", ALERTS)
    tests = (ROOT / "tests/system/deploy/alerts_test.yml").read_text()
    assert set(re.findall(r"alertname: (\w+)\n +exp_alerts", tests)) == set(alerts)
    assert first_column("admin/monitoring", "Alert") == alerts
