"""The benchmark's own checks: it must notice wrong data, and report what it found."""

import os
import threading
import time
from xml.etree import ElementTree

import pytest

from bench import results
from bench.contenders import Ckpt, Nginx
from bench.lab import Lab
from bench.processes import Failed, timed
from bench.report import text
from bench.report.publish import publish, write_run
from bench.results import Outcome, Row
from bench.sizes import KIB, QUICK
from bench.threads import busiest_share


def outcome(scenario, seconds, quick=False):
    row = Row(f"{scenario} <work>", "s", {"ckpt": [seconds], "dd": [1, 2, 9]}, charted=True)
    row.expect("time against dd", row.ratio("ckpt", "dd"), "at most", 1.5)
    return Outcome(scenario, "a machine", "abc", quick, rows=[row])


@pytest.fixture
def checkout(tmp_path):
    for folder in ("docs", "bench"):
        (tmp_path / folder).mkdir()
    markers = "<!-- figures: written by `make bench` -->\n<!-- end of figures -->\n"
    (tmp_path / "docs/performance.md").write_text(f"before\n{markers}after\n")
    return tmp_path


@pytest.mark.parametrize(("seconds", "verdict"), [(3, "met"), (3.01, "MISSED")])
def test_a_target_is_judged_by_the_ratio_of_medians(seconds, verdict):
    assert outcome("store", seconds).rows[0].targets[0].verdict == verdict


@pytest.mark.parametrize(
    "spoil",
    [lambda path: path.write_bytes(bytes(KIB)), lambda path: path.unlink()],
    ids=["altered", "missing"],
)
def test_a_wrong_copy_on_the_server_fails_the_scenario(tmp_path, spoil):
    with Lab(tmp_path, QUICK, rounds=1) as lab:
        ckpt, source = Ckpt(lab), lab.source(KIB, count=3)
        timed(*ckpt.store(source, "job"))
        ckpt.check(source, "job")
        spoil(ckpt.stored("job") / "1")
        with pytest.raises(Failed, match="differs from its source"):
            ckpt.check(source, "job")
    assert not any(tmp_path.iterdir())


def test_a_missing_peer_is_reported_with_the_reason(tmp_path, monkeypatch):
    with Lab(tmp_path, QUICK, rounds=1) as lab, monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        assert lab.start(Nginx) == []
    row = Row("work", "s", {"ckpt": [1]}, lab.skipped)
    row.expect("speed", row.ratio(Nginx.name, "ckpt"), "over", 1)
    assert "skipped: nginx is not installed" in text.for_terminal(row)
    assert row.targets[0].verdict == "skipped"


def test_the_busiest_thread_counts_even_if_it_has_ended():
    def spin():
        while time.thread_time() < 0.3:
            pass
        time.sleep(0.05)

    def done():
        if thread.ident is None:
            thread.start()
        return not os.path.exists(f"/proc/self/task/{thread.native_id}")

    thread = threading.Thread(target=spin)
    assert busiest_share(os.getpid(), done) > 60


def test_publishing_replaces_the_scenarios_that_ran_and_keeps_the_rest(checkout):
    publish([outcome("store", 7), outcome("tls", 5)], checkout)
    publish([outcome("store", 3), Outcome("tls", "", "", False, skipped="no openssl")], checkout)
    assert results.load(checkout / "bench/published.json") == [
        outcome("store", 3),
        outcome("tls", 5),
    ]
    page = (checkout / "docs/performance.md").read_text()
    assert (page.splitlines()[0], page.splitlines()[-1]) == ("before", "after")
    assert [f"ckpt: {seconds}.00 s" in page for seconds in (3, 5, 7)] == [True, True, False]
    assert "tls <work>" in ElementTree.parse(checkout / "docs/performance.svg").getroot().itertext()


def test_a_runs_report_judges_the_targets_and_the_manual_gives_only_the_result(checkout):
    write_run([outcome("store", 7)], checkout / "run")
    publish([outcome("store", 7)], checkout)
    result = "time against dd: **3.50\N{MULTIPLICATION SIGN}** |"
    report = (checkout / "run/results.md").read_text()
    assert f"{result} at most 1.5\N{MULTIPLICATION SIGN}: MISSED |\n" in report
    assert f"{result}\n" in (checkout / "docs/performance.md").read_text()


def test_a_quick_run_is_not_published(checkout):
    with pytest.raises(Failed, match="--quick"):
        publish([outcome("store", 1, quick=True)], checkout)
    assert not (checkout / "bench/published.json").exists()
