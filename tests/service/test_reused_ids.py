"""A repeated id gets the first answer only if the request is the same."""

import pytest

from tests.support.spools import put, states
from tests.support.wire import logged_in

FIRST = {"upload": "u" * 32, "size": 4, "label": "one", "run": 1, "meta": {"k": "v"}}
CHANGES = [
    {"size": 5},
    {"label": "two"},
    {"label": None},
    {"run": 2},
    {"meta": {"k": "w"}},
    {"require": {"os": "x"}},
    {"retain": True},
]


def store(server, **fields):
    with logged_in(server) as peer:
        if (answer := peer.begin_store("sim", **fields))["type"] != "ready":
            return answer
        peer.send_file("data", b"x" * fields["size"])
        return peer.call("commit", files=1, bytes=fields["size"])


@pytest.mark.parametrize("first_is", ["committed", "pruned", "restarted", "under way"])
def test_an_upload_id_with_another_request_is_refused(server, client, stack, first_is):
    client.start("sim")
    if first_is == "under way":
        peer = stack.enter_context(logged_in(server))
        assert peer.begin_store("sim", **FIRST)["type"] == "ready"
    else:
        assert store(server, **FIRST)["number"] == 1
    if first_is == "pruned":
        assert [put(client, content=content) for content in (b"a", b"b")] == [2, 3]
    if first_is == "restarted":
        server.restart()
    for change in [*CHANGES, {"part": 0, "parts": 2}][: -1 if first_is == "under way" else None]:
        answer = store(server, **FIRST | change)
        assert (answer["code"], "another request" in answer["message"]) == ("invalid", True), change
    assert store(server, **FIRST)["number"] == 1


def test_the_same_holds_for_parts_that_are_pending_or_committed(server, client):
    client.start("sim")
    first = FIRST | {"part": 0, "parts": 2}
    last = first | {"part": 1, "upload": "v" * 32}
    for request, number in ((first, None), (last, 1)):
        assert store(server, **request)["number"] == number
        for change in ({"size": 5}, {"meta": {}}):
            assert store(server, **request | change)["code"] == "invalid"
        assert store(server, **request)["number"] == number
    # The step would never become a checkpoint, since its last part's id has one already.
    assert store(server, **last | {"label": "two"})["code"] == "invalid"
    assert store(server, **FIRST | {"upload": "v" * 32})["code"] == "invalid"


@pytest.mark.parametrize(("first", "second"), [(1, 2), (1, None), (1, 7), (None, 1)])
def test_a_removals_key_with_another_number_is_refused(server, client, first, second):
    def remove(number):
        with logged_in(server) as peer:
            return peer.call("remove", job="sim", key="k", number=number)

    for content in (b"a", b"b"):
        put(client, content=content)
    assert remove(first)["type"] == "ok"
    server.restart()
    assert (remove(second)["code"], remove(first)["type"]) == ("invalid", "ok")
    if first:
        assert states(client) == {2: "good"}
