"""A bucket of format 1 opens in every later release. Never write its fixture anew."""

import tarfile
from pathlib import Path

import pytest

from ckptserver import Finished, NotFound, Superseded
from tests.support.trees import MIB, contents

FIXTURE = Path(__file__).parents[2] / "fixtures/bucket-1.tar.gz"
# More than one pack, with a hole and a short last block.
IMAGE = b"a" * MIB + bytes(MIB) + b"b" * 8 * MIB + b"end"


def test_a_bucket_of_format_1_opens_whole(join, bucket, tree, tmp_path):
    with tarfile.open(FIXTURE) as objects:
        for each in objects:
            bucket.store.put(each.name, objects.extractfile(each).read())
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
