"""The wire's feature `retain`: checkpoints that their client removes, and `--keep` does not."""

import pytest

from ckptserver import Denied, NoSpace, NotFound, Superseded
from ckptserver.protocol.requests import RemoveEmpty
from tests.support import wire
from tests.support.trees import noise

KIB = 1 << 10


def store_retained(server, content=b"x"):
    with wire.logged_in(server) as peer:
        answer = peer.begin_store("sim", retain=True, size=len(content))
        if answer["type"] != "ready":
            return answer
        peer.send_file("a", content)
        return peer.call("commit", files=1, bytes=len(content))


def numbers(client):
    return [each.number for each in client.list("sim")]


def remove_empty(client):
    return client._ops.ask(RemoveEmpty(job="alice/sim"))["removed"]


def test_retained_checkpoints_outlast_keep_and_a_restart_and_do_not_count_toward_it(serve, tree):
    server = serve("--keep", 1)
    client = server.client()
    client.store("sim", tree({"a": "1"}))
    for _ in range(3):
        store_retained(server)
    assert numbers(client) == [1, 2, 3, 4]
    server.restart()
    client.store("sim", tree({"a": "5"}))
    assert numbers(client) == [2, 3, 4, 5]


def test_retained_checkpoints_count_toward_the_quota_until_they_are_removed(serve, tree):
    server = serve("--keep", 1, "--quota", "250KiB")
    client, content = server.client(), noise(100 * KIB)
    assert [store_retained(server, content)["number"] for _ in range(2)] == [1, 2]
    for _ in range(2):
        assert store_retained(server, content)["code"] == "no-space"
        for job in ("sim", "other"):
            with pytest.raises(NoSpace):
                client.store(job, tree({"a": content}))
        server.restart()
    client.remove("sim", number=1)
    assert store_retained(server, content)["number"] == 3


def test_a_retained_store_gets_no_credit_for_a_checkpoint_that_it_will_not_prune(serve, tree):
    server = serve("--keep", 1, "--quota", "150KiB")
    server.client().store("sim", tree({"a": noise(100 * KIB)}))
    assert store_retained(server, noise(100 * KIB))["code"] == "no-space"


def test_remove_empty_takes_only_a_job_with_no_checkpoint_and_no_transfer(server, client):
    assert not remove_empty(client)
    run = client.start("sim").number
    with wire.logged_in(server) as peer:
        peer.begin_store("sim")
        assert not remove_empty(client)
        assert peer.call("commit", files=0, bytes=0)["number"] == 1
    assert not remove_empty(client)
    client.remove("sim", number=1)
    with pytest.raises(Denied):
        remove_empty(server.client("bob"))
    assert remove_empty(client)
    with pytest.raises(NotFound):
        client.list("sim")
    with pytest.raises(Superseded):
        client.finish("sim", run=run)
