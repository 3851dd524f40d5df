"""Pins in a bucket."""

import json

import pytest

from ckptserver.cli.daemon.move import move
from tests.support.servers import eventually
from tests.support.spools import fill, get, pins, put

pytestmark = pytest.mark.lengthy


def format_of(bucket):
    return json.loads(bucket.read("FORMAT"))["format"]


def begin_with_format_1(bucket):
    bucket.store.put("FORMAT", b'{"format":1,"store":"%s"}' % (b"0" * 32))


def test_pins_and_the_count_hold_across_servers_and_against_the_collector(join, bucket):
    a, b = (join("--collect-after", "0.2s").client() for _ in range(2))
    put(a, content=b"0", label="s", part=(0, 2))
    put(b, content=b"1", label="s", part=(1, 2), pin="best", keep=1)
    fill(a, 1)
    b.pin("sim", "paper")
    fill(a, 2), fill(b, 1)
    assert pins(a) == {1: ["best"], 2: ["paper"], 5: []}
    eventually(lambda: len(bucket.data_ids()) == 3 + 1 + 1)  # two parts and their index
    fresh = join().client()
    assert [get(fresh, pin="best", part=rank) for rank in (0, 1)] == [b"0", b"1"]
    assert get(fresh, pin="paper") == b"2"


@pytest.mark.parametrize("asked", [{"pin": "best"}, {"keep": 3}])
def test_the_format_rises_only_with_what_the_first_release_would_harm(join, bucket, asked):
    begin_with_format_1(bucket)
    client = join().client()
    put(client, keep=2)
    assert format_of(bucket) == 1
    put(client, **asked)
    assert format_of(bucket) == 2
    assert bucket.read("jobs/alice/sim").startswith(b'{"format":2,')


def test_a_move_takes_the_pins_along_and_raises_the_format(server, client, join, bucket):
    begin_with_format_1(bucket)
    put(client, content=b"best", pin="best", keep=3)
    server.stop()
    assert move(["--spool", str(server.spool), "--remote", bucket.url]) == 0
    assert format_of(bucket) == 2
    fill(other := join().client(), 4)
    assert pins(other) == {1: ["best"], 3: [], 4: [], 5: []}
    assert get(other, pin="best") == b"best"
