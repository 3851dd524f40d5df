"""The manual's tables agree with the code, its examples run, and its links lead somewhere."""

import argparse
import ast
import inspect
import json
import os
import re
import subprocess
import sys

import attrs
import pytest

import ckptserver
from ckptserver.cli.ckpt.main import COMMANDS
from ckptserver.cli.daemon.config import add_flags, load_settings
from ckptserver.config.settings import Settings
from ckptserver.model.job import Record
from ckptserver.model.summary import Summary
from ckptserver.service.reporting.metrics import Metrics
from ckptserver.service.transfer.record import ENDINGS
from tests.support.manual import ROOT, blocks, codes, first_column, table, tables
from tests.support.servers import BIN, run_ckpt

SOURCE = ROOT / "src" / "ckptserver"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.fixture
def run(server, tmp_path):
    """Runs a command as Alice in a folder of its own, and gives its output."""
    (folder := tmp_path / "alice").mkdir()
    env = os.environ | server.env() | {"PATH": f"{BIN}:{os.environ['PATH']}"}

    def run(*command):
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def prose(path):
    return re.sub(r"^```.*?^```$", "", path.read_text(), flags=re.M | re.S)


def anchors(path):
    titles = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(path):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(path)):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = re.findall(r"^\| \[.*?\]\((.*?)\) \|", index.read_text(), re.M)
    assert {(index.parent / name).resolve() for name in listed} == set(PAGES[1:]) - {index}


def test_the_tables_of_settings_have_every_setting_with_its_default():
    rows = [row for rows in tables("reference/server", "Flag") for row in rows]
    shown = {flag.strip("`"): default.strip("`") for flag, default, _ in rows}
    assert shown == {
        "--" + field.name.replace("_", "-"): field.metadata["default"] or ""
        for field in attrs.fields(Settings)
    }


def test_the_example_of_a_config_file_loads(tmp_path):
    (tmp_path / "server.toml").write_text(*blocks("reference/server", "toml"))
    add_flags(parser := argparse.ArgumentParser())
    settings = load_settings(parser.parse_args(["--config", str(tmp_path / "server.toml")]), {})
    assert (settings.keep, settings.quota) == (3, 500 << 30)


def test_the_table_of_metrics_has_every_metric_with_its_type_and_labels():
    real = {}
    for family in Metrics().registry.collect():
        if family.name.startswith("ckptserver_"):
            real[family.name + "_total" * (family.type == "counter")] = family
    rows = table("reference/logs-and-metrics", "Metric")
    assert {row[0].strip("`"): row[1] for row in rows} == {n: f.type for n, f in real.items()}
    for name, _, labels, _ in rows:
        for sample in real[name.strip("`")].samples:
            assert sample.labels.keys() - {"le"} == set(codes(labels)), name


def test_the_table_of_causes_has_every_ending():
    assert sorted(first_column("reference/logs-and-metrics", "Cause")) == sorted(ENDINGS)


def test_the_table_of_events_has_every_event_that_the_source_logs_by_name():
    call = re.compile(r'\blog\.(?:debug|info|warning|error|exception)\(\s*"([\w-]+)"')
    logged = {name for path in SOURCE.rglob("*.py") for name in call.findall(path.read_text())}
    assert "ready" in logged
    assert logged <= set(first_column("reference/logs-and-metrics", "Event"))


def test_the_table_of_exit_codes_has_every_exception():
    exported = (getattr(ckptserver, name) for name in ckptserver.__all__)
    real = {kind.__name__: kind.exit_status for kind in exported if hasattr(kind, "exit_status")}
    assert {
        name.strip("`"): int(code) for code, name, _ in table("reference/ckpt", "Exit") if name
    } == real


def test_the_table_of_commands_has_every_command_with_its_options():
    rows = table("reference/ckpt", "Command", "Does")
    shown = {codes(usage)[0].split()[0]: set(codes(options)) for usage, _, options in rows}
    assert shown.keys() == COMMANDS.keys()
    for command, options in shown.items():
        real = re.findall(r"^  (--[\w-]+)", run_ckpt(command, "--help").stdout, re.M)
        assert set(real) - {"--server", "--timeout", "--json"} == options, command


def test_the_table_of_json_has_the_fields_that_ckpt_prints(run):
    shown = {
        codes(row[0])[0]: set(codes(row[2])) for row in table("reference/ckpt", "Command", "Prints")
    }
    run("touch", "file")
    for name, arguments in {
        "start": ["start", "sim"],
        "store": ["store", "sim", "file"],
        "restore": ["restore", "sim"],
        "ls JOB": ["ls", "sim"],
        "ls": ["ls"],
        "rm JOB": ["rm", "sim"],
    }.items():
        printed = json.loads(run("ckpt", *arguments, "--json"))
        assert set(printed[0] if isinstance(printed, list) else printed) == shown[name], name


def test_the_table_of_calls_has_every_method_with_its_keywords():
    rows = table("reference/library", "Call")
    assert {codes(call)[0].partition("(")[0]: set(codes(words)) for call, words, _ in rows} == {
        name: set(inspect.getfullargspec(method).kwonlyargs)
        for name, method in vars(ckptserver.Client).items()
        if not name.startswith("_")
    }


def test_the_spools_tables_have_every_field_of_a_summary_and_of_a_record():
    assert set(first_column("reference/spool-format", "Summary field")) == set(Summary._fields)
    assert set(first_column("reference/spool-format", "Record field")) == {
        "job",
        *attrs.fields_dict(Record),
    }


def test_the_table_of_packages_has_every_package_with_its_imports():
    real = {}
    for marker in SOURCE.glob("*/__init__.py"):
        real[marker.parent.name] = {
            (node.module or node.names[0].name).partition(".")[0]
            for path in marker.parent.rglob("*.py")
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
            and node.level == len(path.relative_to(SOURCE).parts)
        } - {"_version"}
    rows = table("architecture", "Package")
    assert {name.strip("`"): set(codes(imports)) for name, _, imports in rows} == real


def test_the_walk_through_a_store_names_at_most_ten_real_files_once_each():
    walk = (ROOT / "docs/architecture.md").read_text().split("## A store")[1].split("\n## ")[0]
    files = re.findall(r"`([\w/]+\.py)`", walk)
    assert 0 < len(files) == len(set(files)) <= 10
    assert all((SOURCE / name).is_file() for name in files)


def test_the_table_of_targets_has_every_target_and_marks_those_that_ci_calls():
    phony = re.findall(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.M)
    rows = [row for rows in tables("../CONTRIBUTING", "Target") for row in rows]
    assert sorted(name for row in rows for name in codes(row[0])) == sorted(" ".join(phony).split())
    marked = {name for row in rows if row[-1] for name in codes(row[0])}
    assert marked == set(re.findall(r"^ *make ([\w-]+)", (ROOT / ".ci/run").read_text(), re.M))


def test_the_example_of_the_readme_runs(run):
    # Its folders move into the test's own, and its program does not wait.
    readme = PAGES[0].read_text().replace("/tmp/", "./").replace("sleep 2", "true")
    [example] = re.findall(r"^(ckpt run count .*?)^```$", readme, re.M | re.S)
    assert "finished" in run("sh", "-ec", example)
    assert len(run("cat", "results/log").splitlines()) == 5


def test_the_guide_has_the_job_script_that_is_tested_under_slurm():
    assert blocks("jobs/will-my-program-work", "bash")[0] == blocks("jobs/slurm", "sh")[0]


@pytest.mark.lengthy
def test_the_guide_shows_how_to_see_fetch_and_share(run):
    run("sh", "-c", "echo 100 > state && touch log && ckpt store sim state log")
    run("sh", "-ec", blocks("jobs/will-my-program-work", "bash")[1])
    assert run("ls", "results").split() == ["log", "state"]
    assert run("ls", "look").split() == ["state"]
    colleague = "env", "-u", "CKPT_TOKEN", "CKPT_TOKEN_FILE=sim.token"
    assert run(*colleague, "ckpt", "cat", "alice/sim", "state") == "100\n"


@pytest.mark.lengthy
def test_the_examples_of_ckpt_run(run, tmp_path):
    *examples, _job_script = blocks("jobs/store-and-restore", "sh")
    run("sh", "-ec", "".join(examples))
    assert (tmp_path / "alice/scratch/state/step").read_text() == "100\n"


@pytest.mark.lengthy
def test_the_job_script_finishes_its_job_and_does_not_run_it_again(run, client):
    script = blocks("jobs/store-and-restore", "sh")[-1]
    run("sh", "-c", script)
    assert run("sh", "-c", script) == ""
    assert [(each.number, each.label) for each in client.list("count")] == [(3, "step-3")]


def test_the_job_script_resumes_from_a_checkpoint(run, client):
    run("sh", "-c", "echo 2 > step && ckpt store count step && rm step")
    run("sh", "-c", blocks("jobs/store-and-restore", "sh")[-1])
    assert [(each.number, each.label) for each in client.list("count")] == [(2, "step-3")]


def test_the_examples_of_the_library_run(run, client):
    for example in blocks("jobs/python", "python"):
        run(sys.executable, "-c", example)
    states = {job.job: job.state for job in client.jobs()}
    assert states == {"alice/sim": "finished"} | {
        f"alice/{job}": "open" for job in ("train", "mesh", "notes")
    }


def test_the_rescue_example_gets_the_files_back(run, server, tmp_path):
    run("sh", "-c", "echo 100 > step && ln -s step latest && ckpt store sim step latest")
    server.stop()
    [example] = blocks("reference/spool-format", "sh")
    assert '"target":"step"' in run("sh", "-ec", example.replace("/var/ckpt", str(server.spool)))
    assert (tmp_path / "alice/rescued/step").read_text() == "100\n"
