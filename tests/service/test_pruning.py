"""An empty or a repeated checkpoint never pushes out an older and different one."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptserver.model import job as rules
from ckptserver.model.job import JobState
from ckptserver.model.names import Job
from ckptserver.model.summary import Summary
from tests.support.spools import get, put, states


def held(client):
    return [get(client, number=number) for number in states(client)]


@pytest.mark.parametrize(
    ("keep", "stored", "left"),
    [
        (2, ["good", "bad", "bad", "bad"], ["good", "bad"]),
        (2, ["a", "b", "a"], ["b", "a"]),
        (2, ["a", "a", "a"], ["a", "a"]),
        (3, ["a", "b", "b", "b", "c"], ["a", "b", "c"]),
        (2, ["a", "b", "", "", ""], ["a", "b", "", ""]),
        (1, ["a", "", ""], ["a", ""]),
        (1, ["a", "", "b"], ["b"]),
        (2, ["a", "", "b", "c"], ["b", "c"]),
        (2, ["", "", ""], ["", ""]),
    ],
)
def test_what_is_left(serve, keep, stored, left):
    client = serve("--keep", keep).client()
    for content in stored:
        newest = put(client, content=content.encode())
    assert held(client) == [each.encode() for each in left]
    assert max(states(client)) == newest


def test_times_modes_notes_and_empty_folders_do_not_make_a_checkpoint_different(client, tree):
    client.store("sim", tree({"data": b"good"}))
    for step in range(3):
        source = tree({"data": b"bad", "sub/other": b"x"})
        os.mkdir(f"{source}/step-{step}")
        os.utime(f"{source}/data", (step, step))
        os.chmod(f"{source}/data", 0o600 + step)
        client.store("sim", source, meta={"step": str(step)})
    assert held(client) == [b"good", b"bad"]


@pytest.mark.parametrize(
    "files", [{"a": b"y", "b": b"x"}, {"a": b"x", "c": b"y"}, {"a": b"x", "b": b"y", "c": b""}]
)
def test_names_do_make_it_different(client, tree, files):
    for each in ({"a": b"oldest"}, {"a": b"x", "b": b"y"}, files):
        client.store("sim", tree(each))
    assert list(states(client)) == [2, 3]


@pytest.mark.parametrize(("quota", "left"), [("off", ["1", "3", "4"]), (200, ["1", "4"])])
def test_a_repeated_checkpoint_keeps_its_label_unless_a_quota_needs_the_room(serve, quota, left):
    client = serve("--quota", quota).client()
    for label, content in zip("1234", (b"a", b"b", b"b", b"b"), strict=True):
        put(client, content=content * 100, label=label)
    assert [each.label for each in client.list("sim")] == left


def test_the_same_holds_for_checkpoints_in_parts(serve):
    client = serve("--quota", "1M").client()
    steps = [(b"a", b"b"), (b"b", b"a"), (b"b", b"a"), (b"", b""), (b"", b"")]
    for step, contents in enumerate(steps):
        for rank, content in enumerate(contents):
            put(client, content=content, label=str(step), part=(rank, 2))
    assert list(states(client)) == [1, 3, 4, 5]


def test_an_empty_upload_is_warned_of_and_so_is_its_restore(server, target):
    client = server.client(on_warning=(warnings := []).append)
    put(client, content=b"real")
    for _ in range(2):
        with client.upload("sim"):
            pass
    client.restore("sim", target)
    assert len(warnings) == 3
    assert "checkpoint 3 of alice/sim is empty" in warnings[1]
    assert "checkpoint 3 holds no data, but checkpoint 1 does" in warnings[2]


def test_finishing_on_an_empty_checkpoint_keeps_the_last_with_data(client):
    for content in (b"a", b"b", b""):
        put(client, content=content)
    client.finish("sim")
    assert held(client) == [b"b", b""]


def test_repeats_do_not_push_out_a_rejected_checkpoint(client):
    for content in (b"a", b"b"):
        put(client, content=content)
    client.reject("sim", number=1)
    for _ in range(3):
        put(client, content=b"b")
    assert states(client) == {1: "rejected", 4: "good", 5: "good"}
    put(client, content=b"c")
    assert list(states(client)) == [5, 6]


def commit_all(contents, keep, state=None, noted=True):
    state = state or JobState(Job("alice", "sim"))
    for content in contents:
        facts = dict.fromkeys(Summary._fields, 0) | {"upload": str(state.highest), "parts": None}
        facts |= {"pins": (), "keep": None}
        facts |= {"bytes": len(content), "entries_digest": f"lines of {content}"}
        facts |= {"content": f"content {content}" if noted else None}
        state = rules.commit(state, Summary(**facts), keep)
    return state


def test_a_repeat_of_what_the_first_release_stored_is_recognised():
    state = commit_all(["good", "bad"], 2, noted=False)
    assert list(commit_all(["bad"], 2, state).checkpoints) == [1, 3]


@given(st.lists(st.sampled_from(["", "a", "b", "c", "d"]), min_size=1), st.integers(1, 3))
def test_the_newest_different_contents_stay_and_little_else(contents, keep):
    numbers = commit_all(contents, keep).checkpoints
    wanted = [*dict.fromkeys(filter(None, reversed(contents)))][:keep]
    assert set(wanted) <= {contents[number - 1] for number in numbers}
    assert len(contents) in numbers
    assert sum(bool(contents[number - 1]) for number in numbers) <= keep
    assert len(numbers) <= 2 * keep
