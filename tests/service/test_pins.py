"""Pins, and a job's own count of checkpoints to keep."""

import pytest

from ckptserver import CheckpointError, Damaged, Denied, Invalid, NoSpace, NotFound, Superseded
from ckptserver.model.limits import MAX_PINS
from ckptserver.model.names import check_pin
from ckptserver.storage import history
from tests.support.proxy import DOWN, Fault
from tests.support.spools import fill, format_of, get, pins, put, repair, stored_file
from tests.support.trees import MIB, contents, flip_bit, noise
from tests.support.wire import logged_in


def test_a_pinned_checkpoint_stays_beside_the_kept_ones_until_its_pin_moves(client):
    put(client, content=b"best", pin="best")
    fill(client, 3)
    assert pins(client) == {1: ["best"], 3: [], 4: []}
    assert (get(client, pin="best"), get(client)) == (b"best", b"4")
    put(client, content=b"better", pin="best")
    assert pins(client) == {3: [], 4: [], 5: ["best"]}
    assert client.pin("sim", "paper", number=3).pins == ["paper"]
    assert client.finish("sim").pins == ["best", "paper"]
    assert pins(client) == {3: ["paper"], 5: ["best"]}


def test_neither_moving_nor_taking_off_a_pin_deletes_anything(client):
    put(client, pin="best")
    fill(client, 2)
    assert client.pin("sim", "best").number == 3
    assert client.pin("sim", "best", number=1).number == client.unpin("sim", "best") == 1
    assert pins(client) == {1: [], 2: [], 3: []}
    for call in (client.unpin, lambda job, name: get(client, job, pin=name)):
        with pytest.raises(NotFound, match="no checkpoint pinned as best"):
            call("sim", "best")


def test_a_pinned_checkpoint_is_removed_only_with_its_job(client):
    put(client, pin="best", keep=3)
    with pytest.raises(Invalid, match=r"pinned as best.*ckpt unpin"):
        client.remove("sim", number=1)
    client.remove("sim")
    fill(client, 3)
    assert pins(client) == {3: [], 4: []}


@pytest.mark.parametrize("harm", ["damaged", "rejected", "gone"])
def test_a_pin_never_gives_another_checkpoint_nor_none(server, client, target, harm):
    fill(client, 2)
    client.pin("sim", "best")
    if harm == "rejected":
        client.reject("sim", number=2)
    elif harm == "damaged":
        flip_bit(stored_file(server, 2))
    else:
        stored_file(server, 2, "").rename(server.spool / "elsewhere")
    for _ in range(2):
        with pytest.raises(Damaged, match=harm):
            client.restore("sim", target, pin="best")
        assert fill(client, 1) > 2
    assert pins(client).get(2) == (None if harm == "gone" else ["best"])
    assert client.pin("sim", "best").number == 4


def test_only_the_owner_and_the_current_run_change_pins(server, client):
    old = client.start("sim").number
    put(client, pin="best")
    client.start("sim")
    for call in ("pin", "unpin"):
        with pytest.raises(Superseded):
            getattr(client, call)("sim", "best", run=old)
        with pytest.raises(Denied):
            getattr(server.client("bob"), call)("alice/sim", "best")
    assert pins(client) == {1: ["best"]}


def test_a_late_retry_gets_its_first_answer_and_moves_no_pin_back(server, client):
    def again(kind, key):
        with logged_in(server) as peer:
            return peer.call(kind, job="sim", pin="best", key=key)["number"]

    def store(**fields):
        with logged_in(server) as peer:
            answer = peer.begin_store("sim", upload="u" * 16, **fields)
            return peer.call("commit", files=0, bytes=0) if answer["type"] == "ready" else answer

    assert (store(pin="best")["number"], again("pin", "a"), again("unpin", "b")) == (1, 1, 1)
    put(client, pin="best")
    server.restart()
    assert (store(pin="best")["number"], again("pin", "a"), again("unpin", "b")) == (1, 1, 1)
    assert store(pin="other")["code"] == store(pin="best", keep=3)["code"] == "invalid"
    assert pins(client) == {1: [], 2: ["best"]}


@pytest.mark.lengthy
def test_a_restore_that_reconnects_stays_with_its_checkpoint(server, client, proxy, target):
    put(client, content=(model := noise(3 * MIB)), pin="best")
    put(client)
    flaky = server.client(via=proxy(server, Fault(DOWN, after=MIB)))
    with flaky.checkpoint("sim", pin="best") as saved, saved.open("data") as file:
        client.pin("sim", "best")
        assert file.read() == model
    flaky.restore("sim", target, pin="best")
    assert contents(target) == {"data": b"state"}


def test_every_ranks_pin_counts_once_the_step_is_whole(server, client):
    put(client, pin="best")
    for rank, asked in ((1, {"pin": "best"}), (2, {"pin": "also", "keep": 4})):
        put(client, content=b"%d" % rank, label="s", part=(rank, 3), **asked)
    assert pins(client) == {1: ["best"]}
    server.restart()
    put(client, label="s", part=(0, 3), keep=3)
    assert pins(client) == {1: [], 2: ["also", "best"]}
    assert (get(client, pin="best", part=2), client.jobs()[0].keep) == (b"2", 4)
    events = [each for each in client.history("sim")[0].events if each["event"] == "pin"]
    assert [(each["pin"], each["number"], each.get("previous")) for each in events] == [
        ("best", 1, None),
        ("also", 2, None),
        ("best", 2, 1),
    ]


@pytest.mark.parametrize("name", ["best", "step-100", "v1.0", "val_loss=0.3", "1st", "x" * 64])
def test_these_can_name_a_pin(name):
    assert check_pin(name) == name


@pytest.mark.parametrize(
    "name", ["", "7", "007", "latest", "Latest", "a/b", "..", "-", "a b", "a\n", "a%41", "٣", 7]
)
def test_these_cannot(name):
    with pytest.raises(Invalid):
        check_pin(name)


@pytest.mark.lengthy
def test_past_the_limit_of_pins_a_store_is_refused_at_once_and_a_pin_still_moves(server, client):
    put(client)
    for index in range(MAX_PINS):
        client.pin("sim", f"p{index}")
    with pytest.raises(CheckpointError, match=f"the limit is {MAX_PINS}"):
        client.pin("sim", "more")
    with logged_in(server) as peer:
        assert peer.begin_store("sim", pin="more")["code"] == "limit"
    put(client, pin="p0")
    assert pins(client)[2] == ["p0"]


def test_a_job_remembers_its_own_count_and_no_other_job_has_it(server, client):
    client.start("sim", keep=3)
    server.restart()
    fill(client, 4), fill(client, 3, "other")
    assert ([*pins(client)], [*pins(client, "other")]) == ([2, 3, 4], [2, 3])
    put(client, keep=1)
    assert [*pins(client)] == [5]


@pytest.mark.parametrize(("flags", "most"), [((), 10), (("--keep", 5, "--max-keep", 3), 5)])
def test_a_count_past_the_limit_is_refused_before_anything_happens(serve, flags, most):
    client = (server := serve(*flags)).client()
    with logged_in(server) as peer:
        assert "--max-keep" in peer.begin_store("sim", keep=most + 1)["message"]
    with pytest.raises(CheckpointError, match=f"at most {most} "):
        client.start("sim", keep=most + 1)
    with pytest.raises(Invalid, match="at least 1"):
        put(client, keep=0)
    assert client.jobs() == []
    assert put(client, keep=client.status()["max_keep"]) == 1


def sized(client, seed, **options):
    return put(client, content=noise(1000, seed), **options)


def test_a_quota_counts_pins_and_credits_only_what_a_store_will_prune(serve):
    client = serve("--quota", 2000).client()
    sized(client, 1), sized(client, 2)
    for asked in ({"pin": "best"}, {"keep": 3}):
        with pytest.raises(NoSpace):
            sized(client, 3, **asked)
    sized(client, 3, pin="best", keep=1)
    sized(client, 4, pin="best"), sized(client, 5)
    assert pins(client) == {4: ["best"], 5: []}
    with pytest.raises(NoSpace, match=r"pins hold 1000 B.*ckpt unpin"):
        sized(client, 6, keep=2)
    assert pins(client) == {4: ["best"], 5: []}


def test_one_ranks_pin_takes_the_credit_of_its_whole_step(serve):
    client = serve("--quota", 3000, "--keep", 1).client()
    put(client, content=noise(2000))
    sized(client, 1, label="s", part=(0, 2), pin="best")
    with pytest.raises(NoSpace):
        sized(client, 2, label="s", part=(1, 2))
    assert [sized(client, rank, label="t", part=(rank, 2)) for rank in (0, 1)] == [None, 2]


@pytest.mark.parametrize(
    "asked", [{"pin": "best"}, {"keep": 3}, {"pin": "best", "label": "s", "part": (0, 2)}]
)
def test_the_format_rises_only_with_what_the_first_release_would_harm(server, client, asked):
    store = client.status()["store"]
    put(client, keep=1), put(client, keep=2)
    with pytest.raises(NotFound):
        client.pin("sim", "best", number=9)
    assert format_of(server) == 1
    put(client, **asked)
    assert format_of(server) == 2
    server.restart()
    assert client.status()["store"] == store


@pytest.mark.parametrize("has_history", [True, False])
def test_a_repair_finds_the_pins_and_the_count_again(server, client, has_history):
    put(client, content=b"a", pin="best", keep=4)
    put(client, content=b"b", pin="best"), put(client, content=b"c", pin="gone")
    client.pin("sim", "paper", number=1), client.unpin("sim", "gone")
    server.stop()
    flip_bit(server.job_folder("alice/sim") / "job.json")
    if not has_history:
        (server.job_folder("alice/sim") / "history").unlink()
    repair(server)
    server.start()
    known = {1: ["paper"], 2: ["best"], 3: []} if has_history else {1: [], 2: ["best"], 3: ["gone"]}
    assert (pins(client), client.jobs()[0].keep) == (known, 4)


def test_a_shortened_history_keeps_the_last_word_on_each_pin():
    old = [{"event": "pin", "pin": "paper", "number": 1}, {"event": "keep", "keep": 5}]
    moves = [{"event": "pin", "pin": "best", "number": number} for number in range(3000)]
    kept = history.parse(history.shortened(old + moves))
    assert (kept[:2], kept[-1]) == (old, moves[-1])
    assert len(kept) < len(moves)


def test_steps_in_parts_with_one_label_cannot_pin_their_way_past_the_quota(serve):
    client = serve("--quota", "4MiB").client()

    def pin(index):
        put(client, content=noise(MIB, index), part=(0, 1), label="same", pin=f"p{index}")

    for index in range(4):
        pin(index)
    with pytest.raises(NoSpace):
        pin(4)
