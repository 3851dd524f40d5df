"""What `ckpt report` says. tests/system/browser looks at it in a real browser."""

import re
from html.parser import HTMLParser

import pytest

from ckptserver.cli.ckpt.report import report
from ckptserver.service.reporting.health import Health
from ckptserver.storage import history
from tests.support.commands import assert_fails, succeeded
from tests.support.pasts import ago, broken_store, play_a_day, play_run
from tests.support.servers import ThreadServer, eventually
from tests.support.spools import fill, put, stored_file
from tests.support.trees import flip_bit

SCRIPT = "<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, data):
        self.text += data * (self.lasttag not in ("style", "title"))

    def has_in_order(self, *words):
        rest = self.text
        for each in words:
            assert each in rest, self.text
            rest = rest.partition(each)[2]


@pytest.fixture
def make(monkeypatch, tmp_path):
    def make(variables, *arguments):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        report([*arguments, "--output", str(tmp_path / "page.html")])
        return Page((tmp_path / "page.html").read_text())

    return make


@pytest.mark.lengthy
def test_a_days_work_is_told_worst_first_and_with_the_callers_rights(server, make):
    play_a_day(server)
    make(server.env() | {"CKPT_TOKEN": server.token("root", admin=True)}).has_in_order(
        "1 of 13 jobs is at risk",
        "bob/protein-foldStopped with nothing saved",
        "carol/llm-7bGone silent. No word for 6h 4",
        "No checkpoint1 (1 at risk)",
        "Under 15 min8",
        "Space by owner",
        "9 of 60 transfers failed",
        "subnet 127.0.4.0/24, os rocky-88 of 8 transfers failed",
        "Running9 jobs",
        "Ready to resume1 job",
        "Finished1 job",
    )
    own = make(server.env())
    own.has_in_order(
        "Jobs of alice", "Every job has finished or has a good", "1 transfer failed", "1 of 40"
    )
    assert not any(word in own.text for word in ("bob", "carol", "127.0.4"))
    make(server.env(), "--match", "sweep*").has_in_order(
        "Some jobs of alice", "Every chosen job", "--match sweep*", "8 unfinished jobs"
    )
    bobs = make({"CKPT_TOKEN": server.token("root", admin=True)}, "--owner", "bob")
    bobs.has_in_order("Jobs of bob", "1 of 3 chosen jobs is at risk", "Space by owner", "bob")
    assert not any(word in bobs.text for word in ("alice", "carol"))
    narrow = server.env() | {"CKPT_TOKEN": server.token("bob", job="lattice")}
    make(narrow).has_in_order("Some jobs of bob", "Every chosen job")
    make(server.env(), "climate").has_in_order(
        "Safe up to checkpoint 12, made 3",
        "Run 1 node03",
        "3 checkpoints · evicted after 2h 18m · lost 18m",
        "Run 2 node17",
        "1 failed transfer · ended without a word · lost 35m",
        "Run 3 node08",
        "failed after 3h 12m · lost 32m",
        "Run 4 gpu02",
        "running, heard 3",
        "failed: solver exited 3",
    )


def test_the_timeline_puts_each_thing_at_its_time(server, make):
    play_run(server, "alice/sim", "a", 100, [80], (50, "evicted"))
    play_run(server, "alice/sim", "b", 40, [10], (0, "finished"))
    drawn = [
        each for name, each in make(server.env(), "sim").tags if name == "i" and "style" in each
    ]
    places = [[round(float(n)) for n in re.findall(r"[\d.]+", each["style"])] for each in drawn]
    assert sorted(zip(places, (each["class"] for each in drawn), strict=True)) == [
        ([0, 20], "kept"),
        ([20], "mark save"),
        ([20, 30], "lost"),
        ([50], "mark evicted"),
        ([60, 40], "kept"),
        ([90], "mark save"),
    ]


def test_each_fate_gets_its_verdict(server, client, make):
    make(server.env()).has_in_order("There is no job to show")
    put(client), flip_bit(stored_file(server, 1)), client.verify("sim")
    client.start("breaks"), put(client, "breaks"), broken_store(server, "breaks")
    play_run(server, "alice/crashed", "a", 9, [8], (7, "failed", "solver exited 3"))
    play_run(server, "alice/behind", "a", 200, [190], (7, "evicted"))
    play_run(server, "alice/requeued", "a", 200, [190], (189, "evicted"))
    play_run(server, "alice/requeued", "b", 9, [], (7, "evicted"))
    client.start("new"), put(client, "gone"), client.remove("gone")
    eventually(lambda: client.jobs(match="breaks")[0].trouble)
    for job, words in {
        "sim": ("At risk: no usable checkpoint", "damaged"),
        "breaks": ("At risk: latest work not saved", "The latest store failed"),
        "crashed": ("Failed", "solver exited 3. It can resume from checkpoint 1"),
        "behind": ("Stopped long after its last checkpoint", "without its last 3h"),
        "requeued": ("Safe up to checkpoint 1",),
        "new": ("No checkpoint yet",),
        "gone": ("Removed", "alice removed the job"),
    }.items():
        make(server.env(), job).has_in_order(*words)
    make(server.env()).has_in_order(
        "2 of 6 jobs are at risk", "alice/sim", "alice/breaks", "2 more"
    )


def test_every_job_at_risk_is_drawn_before_one_to_check(server, make):
    for job in "abc":
        play_run(server, f"alice/{job}", "node", 9, [], (7, "evicted"))
    play_run(server, "alice/crashed", "node", 9, [8], (7, "failed"))
    drawn = make(server.env()).text.partition("1 more to look at")[0]
    assert drawn.count("Stopped with nothing saved. ") == 3


def test_checkpoints_with_no_data_are_not_called_safe(server, client, make):
    client.start("sim"), put(client, "sim", b"")
    make(server.env()).has_in_order("1 of 1 job needs a look", "Checkpoints with no data")


def test_a_first_store_that_fails_is_told_of_although_it_leaves_no_job(server, client, make):
    put(client), broken_store(server, "new")
    make(server.env()).has_in_order("Every job has", "1 transfer failed", "At risk")


def test_a_job_is_not_called_safe_on_a_server_with_no_room(serve, make):
    put((server := serve()).client()), server.stop()
    with ThreadServer(server.spool, "--min-free", "1000T") as full:
        make(full.env(), "sim").has_in_order("but new checkpoints may fail", "has no room")


def test_no_page_is_green_while_the_next_checkpoint_may_fail(serve, make, monkeypatch):
    def banners():
        pages = make(server.env()), make(server.env(), "sim")
        assert all("checkpoints may fail" in page.text for page in pages)
        return {a["class"] for p in pages for _, a in p.tags if "banner" in a.get("class", "")}

    server = serve("--quota", "1M")
    put(server.client(), "sim", b"x" * (950 << 10))
    assert banners() == {"banner check"}
    monkeypatch.setattr(Health, "troubles", lambda _: {"disk": "the disk does not answer"})
    assert banners() == {"banner risk"}


def test_a_run_whose_steps_never_join_is_not_called_safe(server, client, make):
    client.start("sim"), put(client), put(client, label="step-1", part=(0, 2))
    make(server.env(), "sim").has_in_order(
        "Safe up to checkpoint 1", "Not yet a checkpoint: step-1"
    )
    put(client, label="step-2", part=(0, 2)), put(client, label="step-3", part=(0, 2))
    make(server.env()).has_in_order("1 of 1 job needs a look", "Parts that do not join", "lacks")


def test_a_run_that_the_history_has_forgotten_is_not_said_to_have_stored_nothing(
    server, client, make, monkeypatch
):
    monkeypatch.setattr(history, "MAX_BYTES", 4096)
    client.start("sim"), put(client), client.start("sim"), fill(client, 16)
    make(server.env(), "sim").has_in_order("Run 1", "no longer has its events", "Run 2")


def test_a_name_stays_text(server, client, make):
    put(client, job := f"alice/{SCRIPT}", label=f'"{SCRIPT}\u202e', meta={SCRIPT: SCRIPT})
    for page in make(server.env()), make(server.env(), job):
        assert job in page.text
        assert "\u202e" not in page.text
        assert "script" not in {name for name, _ in page.tags}


def test_a_fleets_failures_are_added_up_and_a_missing_server_is_named(
    serve, make, tmp_path, nowhere
):
    (tmp_path / "bucket").mkdir()
    one = serve("--remote", f"file://{tmp_path}/bucket")
    two = serve(*one.flags, "--key-file", one.spool / "key")
    two.token = one.token
    with ago(7200):
        broken_store(one, "sim"), broken_store(two, "sim")
    play_run(two, "alice/sim", "node7", 9, [8], (7, "evicted"))
    variables = one.env() | {"CKPT_SERVER": f"{one.address},{two.address},{nowhere}"}
    make(variables, "--timeout", "0").has_in_order(
        "The server needs a look",
        f"failures of {nowhere} are missing",
        "2 of 3 transfers failed in the last 1d",
        "peer-closed: 2",
        "Ready to resume",
    )
    make(one.env(), "sim").has_in_order("Safe up to checkpoint 1", "Run 1 node7", "evicted")


@pytest.mark.lengthy
def test_the_command_says_what_it_found_and_a_slip_spoils_no_file(server, client, tmp_path):
    put(client), (page := tmp_path / "page.html").write_text("earlier")
    assert_fails(server.ckpt("report", "typo", "--output", page), 3, "alice/typo")
    assert_fails(server.ckpt("report", "bob/sim", "--output", page), 5, "not yours")
    assert_fails(server.ckpt("report", "--since", "0", "--output", page), 2, "more than zero")
    assert_fails(server.ckpt("report", "--output", tmp_path), 1, "cannot write", tmp_path)
    assert_fails(server.ckpt("report"), 2, "--output")
    assert page.read_text() == "earlier"
    assert "Safe up to checkpoint 1" in succeeded(server.ckpt("report", "sim", "--output", page))
    assert succeeded(server.ckpt("report", "-o", "-")).endswith("</html>\n")
