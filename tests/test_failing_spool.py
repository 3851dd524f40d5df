"""A spool whose disk is partly failing still gives what it can."""

import errno
import os

import pytest

from ckptserver import CheckpointError
from tests.support.trees import contents, flip_bit


def fail_for(monkeypatch, call, suffix, code):
    real = getattr(os, call)

    def failing(path, *arguments, **options):
        if isinstance(path, str) and path.endswith(suffix):
            raise OSError(code, os.strerror(code))
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, call, failing)


@pytest.mark.parametrize("harmed", ["files/state", "manifest.jsonl"])
def test_a_restore_falls_back_on_a_read_only_disk(
    server, client, tree, target, monkeypatch, harmed
):
    for state in ("older", "newer"):
        client.store("sim", tree({"state": state}))
    flip_bit(server.job_folder("alice/sim") / "000002" / harmed)
    fail_for(monkeypatch, "open", "job.json.new", errno.EROFS)
    assert client.restore("sim", target).number == 1
    assert contents(target) == {"state": b"older"}
    assert server.metric("ckptserver_background_errors_total") == 1


def test_a_folder_that_cannot_be_listed_harms_no_other_job(server, client, tree, monkeypatch):
    for job in ("bad", "sound"):
        client.store(job, tree({"state": job}))
    with monkeypatch.context() as patch:
        fail_for(patch, "listdir", "alice/bad", errno.EIO)
        assert [job.state for job in client.jobs()] == ["damaged", "open"]
        for call in (client.list, client.remove):
            with pytest.raises(CheckpointError, match="Input/output error"):
                call("bad")
    assert [each.number for each in client.list("bad")] == [1]
