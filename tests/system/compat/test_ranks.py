"""Today's ranks with a release's servers, and beside a release's ranks."""

from contextlib import ExitStack

import pytest

from tests.support.trees import contents
from tests.system.compat.versions import CHECKOUT, Daemon

pytestmark = pytest.mark.slow


def test_parts_meet_on_one_spool_and_are_restored_as_one_tree(release, tmp_path, tree, target):
    with ExitStack() as stack:
        daemons = [stack.enter_context(Daemon(release, tmp_path / name)) for name in "abc"]
        addresses = [each.address for each in daemons]
        for rank, version in enumerate([release, CHECKOUT, CHECKOUT]):
            env = {"CKPT_SERVER": ",".join(addresses[rank:] + addresses[:rank])}
            files = tree({"same": "s", f"rank{rank}": str(rank)})
            version.run(
                "ckpt", "store", "train", files, "--part", f"{rank}/3", "--label=a", env=env
            )
        [met] = [each for each in daemons if each.events("store")]
        env = {"CKPT_SERVER": met.address}
        CHECKOUT.run("ckpt", "restore", "train", "--part", "all", "--to", target, env=env)
    assert contents(target) == {"same": b"s", "rank0": b"0", "rank1": b"1", "rank2": b"2"}
