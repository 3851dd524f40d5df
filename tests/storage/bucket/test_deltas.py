"""A server copies moved blocks from a checkpoint that only the bucket has."""

from tests.support.trees import MIB, contents, noise

BIG, OTHER = noise(9 * MIB), noise(100_000, 1)


def test_a_cold_server_fetches_only_the_packs_that_have_moved_blocks(join, tree, target):
    a, b = join(), join()
    a.client().store("sim", tree({"100/big": BIG, "100/other": OTHER}))
    second = {"200/a": OTHER, "200/b": noise(MIB, 2) + BIG[8 * MIB :]}
    assert b.client().store("sim", tree(second)).bytes_transferred == MIB
    assert b.metric("ckptserver_bucket_bytes_total", direction="restore") == MIB + len(OTHER)
    a.client().remove("sim", number=1)
    a.client().restore("sim", target)
    assert contents(target) == second
