import json
import os
import re
from pathlib import Path

import pytest

from tests.support.deploy import DEPLOY, run
from tests.support.manual import ROOT

pytestmark = pytest.mark.slow

COMPOSE = ("docker-compose", "--file", DEPLOY / "docker/compose.yaml", "--env-file", os.devnull)


def test_the_units_exposure_is_at_most_two():
    unit = DEPLOY / "systemd/ckptserver.service"
    report = run("systemd-analyze", "security", "--offline=true", unit).stdout
    assert float(re.search(r"Overall exposure level.*: ([\d.]+)", report)[1]) <= 2.0


def test_the_scripts_pass_shellcheck():
    run("shellcheck", DEPLOY / "systemd/install.sh", ROOT / "tests/system/deploy/prepare.sh")


def test_the_dockerfile_passes_hadolint():
    run("hadolint", DEPLOY / "docker/Dockerfile")


def test_the_compose_file_is_valid_and_shows_other_hosts_only_the_daemon(monkeypatch):
    monkeypatch.setenv("GRAFANA_PASSWORD", "secret")
    checked = run(*COMPOSE, "config", "--format", "json")
    assert checked.stderr == ""
    services = json.loads(checked.stdout)["services"].values()
    ports = [port for service in services for port in service["ports"]]
    assert [port["target"] for port in ports if port.get("host_ip") != "127.0.0.1"] == [5650]
    binds = [each for service in services for each in service["volumes"] if each["type"] == "bind"]
    assert binds
    assert [each for each in binds if not Path(each["source"]).exists()] == []


def test_grafana_gets_no_default_password(monkeypatch):
    monkeypatch.delenv("GRAFANA_PASSWORD", raising=False)
    refused = run(*COMPOSE, "config", check=False)
    assert refused.returncode != 0
    assert "put a password" in refused.stderr
