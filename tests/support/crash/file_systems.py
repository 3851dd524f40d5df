"""What must work on any file system, be it real or imitated."""

from tests.support.trees import MIB, contents, noise

FILES = {"model": noise(3 * MIB + 5), "logs/out": b"step 1"}


def check_store_delta_and_restore(client, tree, target):
    client.store("sim", tree(FILES))
    changed = FILES | {"model": FILES["model"] + b"more"}
    assert client.store("sim", tree(changed)).bytes_transferred < MIB
    assert [each.state for each in client.verify("sim")] == ["good", "good"]
    client.restore("sim", target)
    assert contents(target) == changed
