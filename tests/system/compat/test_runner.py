"""A job that began under the release's `ckpt run` goes on under the checkout's."""

import pytest

from tests.support.trees import contents
from tests.system.compat.users import User
from tests.system.compat.versions import CHECKOUT, Daemon

pytestmark = pytest.mark.slow

EVICTED = """
    echo 1 > step && echo one >> log && ckpt commit
    echo torn > step && echo two >> log && echo stray > stray
    kill -TERM $PPID && exec sleep 60
"""


@pytest.fixture
def old_and_new(release, tmp_path):
    with Daemon(CHECKOUT, tmp_path / "spool") as daemon:
        where = tmp_path / "alice", [daemon.address], daemon.admin("token", "alice")
        yield User([release], *where), User([CHECKOUT], *where)


def test_an_evicted_job_resumes_in_its_folder(old_and_new):
    old, new = old_and_new
    line = "run sim --dir work --append-only log -- sh -ec"
    old.ckpt(line, EVICTED, status=99)
    assert new.ckpt(line, "cat step log; echo $CKPT_RUN") == "1\none\n2\n"
    # Strays are moved aside only in a folder that is recognised as the job's own.
    assert not (old.folder / "work/stray").exists()
    assert contents(old.folder / "work/.ckpt-strays")["run-2/stray"] == b"stray\n"
    assert [run["ending"] for run in new.json("history sim")] == ["evicted", "finished"]


def test_restarts_without_progress_are_still_counted(old_and_new):
    old, new = old_and_new
    line, script = "run sim --dir work --max-restarts 2 --done-if never -- sh -c", "echo 1 > step"
    endings = [old.ckpt(line, script, status=None) for _ in range(5)]
    assert set(endings) == {99, 1}
    line = line.replace("sim --dir work", "other --dir other")
    users = [old] * endings.index(1) + [new]
    assert [user.ckpt(line, script, status=None) for user in users] == endings[: len(users)]


def test_the_releases_program_commits_through_the_checkouts_runner(release, old_and_new):
    _, new = old_and_new
    script = f"echo 1 > step && {release.bin}/ckpt commit --label old; exit 42"
    new.ckpt("run sim --dir work -- sh -ec", script, status=42)
    assert new.ckpt("cat sim step --label old") == "1\n"
