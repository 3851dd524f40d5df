"""A bucket of each format opens in every later release. Never write a fixture anew."""

import tarfile
from pathlib import Path

import pytest

from ckptserver import Finished, NotFound, Superseded
from tests.support.spools import get, put
from tests.support.trees import MIB, contents

FIXTURES = Path(__file__).parents[2] / "fixtures"
# More than one pack, with a hole and a short last block.
IMAGE = b"a" * MIB + bytes(MIB) + b"b" * 8 * MIB + b"end"


def unpack(bucket, version):
    with tarfile.open(FIXTURES / f"bucket-{version}.tar.gz") as objects:
        for each in objects:
            bucket.store.put(each.name, objects.extractfile(each).read())


def test_a_bucket_of_format_1_opens_whole(join, bucket, tree, tmp_path):
    unpack(bucket, 1)
    client = join("--expire-tombstones", "9999w").client()

    def restored(job, **choice):
        client.restore(job, tmp_path / "target", exact=True, **choice)
        return contents(tmp_path / "target")

    assert [(each.number, each.state, each.label) for each in client.list("sim")] == [
        (1, "good", "first"),
        (2, "rejected", "second"),
    ]
    assert restored("sim") == {"state/image": IMAGE, "step": b"1"}
    assert restored("sim", number=2) == {"state/image": IMAGE, "step": b"2"}
    assert [each.damage for each in client.verify("sim")] == [None, None]
    assert [run.run for run in client.history("sim")] == [1]
    assert [restored("ranks", part=rank) for rank in (0, 1)] == [{"rank": b"0"}, {"rank": b"1"}]
    assert restored("alice/odd name/ü") == {"result": b"done"}
    with pytest.raises(Finished):
        client.start("alice/odd name/ü")
    with pytest.raises(NotFound):
        client.list("gone")
    with pytest.raises(Superseded):
        client.store("gone", tree({"f": "late"}), run=0)
    assert [client.store(job, tree({"f": "new"})).number for job in ("sim", "gone")] == [3, 2]
    assert b'"format":1' in bucket.read("FORMAT")
    assert [put(client, "ranks", label="new", part=(rank, 2)) for rank in (0, 1)] == [None, 2]
    assert b'"format":2' in bucket.read("FORMAT")
    assert restored("ranks", part=1, number=1) == {"rank": b"1"}


def test_a_bucket_of_format_2_opens_whole_and_its_waiting_step_completes(join, bucket):
    unpack(bucket, 2)
    client = join("--expire-parts", "9999w").client()
    assert get(client, "whole") == b"whole"
    [waiting] = client.status(pending=True)["pending"]
    assert (waiting["job"], waiting["label"], waiting["missing"]) == ("alice/ranks", "two", [1])
    assert put(client, "ranks", b"two 1", label="two", part=(1, 3), run=1) == 2
    for label in ("one", "two"):
        parts = [get(client, "ranks", label=label, part=rank) for rank in range(3)]
        assert parts == [f"{label} {rank}".encode() for rank in range(3)]
