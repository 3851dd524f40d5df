"""What a RENAME is told after a power cut, by POSIX's rules of what is durable."""

from tests.support.crash.calls import SYNCING, intercepted
from tests.support.crash.posix import Disk, materialize, never_offered
from tests.support.servers import ThreadServer
from tests.support.shadow import TMP, UNKNOWN_SIZE


def test_an_acknowledgement_and_a_later_grant_both_outlive_a_power_cut(tmp_path, shadow, host):
    (root := tmp_path / "disk").mkdir()
    with ThreadServer(root / "spool"):
        pass
    expected = None

    def promise(outcome):
        nonlocal expected
        expected = outcome
        disk.look()
        expected = None

    disk = Disk(root, lambda path: not never_offered(path), lambda: expected)
    with disk.watching(), ThreadServer(root / "spool", "--condor", host):
        shadow.store(TMP, b"state")
        promise("commits")
        assert shadow.ask_store(TMP, UNKNOWN_SIZE).status == 0
        promise("is not answered")

    seen = set()
    with intercepted(SYNCING, lambda name, call: None):  # only to save time
        for index, (image, moments) in enumerate(disk.images.items()):
            for outcome in moments - {None}:
                after = materialize(image, tmp_path / f"{index} {outcome}")
                with ThreadServer(after / "spool", "--condor", host):
                    assert shadow.rename() == (0 if outcome == "commits" else None)
                    assert outcome != "commits" or shadow.restore() == b"state"
                seen.add(outcome)
    assert len(seen) == 2
