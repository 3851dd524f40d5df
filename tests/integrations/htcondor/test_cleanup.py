"""The clean-up plug-in."""

import os
import pwd
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from ckptserver.cli import htcondor
from ckptserver.client.config import load_config
from ckptserver.client.operations import Operations
from ckptserver.integrations.htcondor import checkpoints
from tests.integrations.htcondor.calls import JOB, JOB_ID, call, labels, stored_file
from tests.support.trees import make_tree


@pytest.fixture
def slot(starter):
    slot = starter()
    for label in ("0000", "0001"):
        slot.upload(label, {"-a": label, "b": label})
    return slot


def test_the_first_call_removes_the_checkpoint_and_the_last_one_takes_the_job(slot, client):
    for _ in range(2):
        assert slot.clean_up("0000") == 0
        assert labels(client) == ["0001"]
    assert slot.clean_up("0002", "-ignore-missing-files") == 0
    assert labels(client) == ["0001"]
    for _ in range(2):
        assert slot.clean_up("0001", "-jobad", slot.outside / "vanished") == 0
        assert client.jobs() == []


def test_a_pinned_checkpoint_stays_and_so_does_its_job(slot, client):
    client.pin(JOB, "best", number=1)
    assert [slot.clean_up(label) for label in ("0000", "0001")] == [0, 0]
    assert labels(client) == ["0000"]


def test_every_checkpoint_with_the_label_goes_be_it_unusable(slot, client, tree):
    client.store(JOB, tree({"a": ""}), label="0000")
    client.reject(JOB, number=1)
    slot.clean_up("0000")
    assert labels(client) == ["0001"]


@pytest.mark.parametrize(("number", "left"), [(1, [["0001"], []]), (2, [[], []])])
def test_a_checkpoint_whose_label_is_lost_goes_once_it_is_the_oldest(
    slot, server, client, number, left
):
    stored_file(server, number, "manifest.jsonl").write_text("{")
    for label, expected in zip(("0000", "0001"), left, strict=True):
        assert slot.clean_up(label) == 0
        assert (labels(client) if client.jobs() else []) == expected
    assert client.jobs() == []


def test_a_job_that_never_got_a_checkpoint_goes_too(starter, client):
    client.start(JOB)
    assert starter().clean_up("0000", "-ignore-missing-files") == 0
    assert client.jobs() == []


def test_a_job_stores_again_after_all_its_checkpoints_were_removed(slot, client):
    assert [slot.clean_up("0000"), slot.clean_up("0001")] == [0, 0]
    assert slot.upload("0000", {"a": "anew"}).successes == [True]
    assert labels(client) == ["0000"]


def test_overlapping_passes_all_succeed_and_leave_nothing(slot, server, client):
    shared = Operations(load_config(server.address, server.token()))
    with closing(shared), ThreadPoolExecutor() as pool:
        list(pool.map(lambda label: checkpoints.discard(shared, JOB, label), ["0000", "0001"] * 3))
    assert client.jobs() == []


def test_a_checkpoint_that_commits_during_a_call_stays(slot, client, tree, monkeypatch):
    def commit_first(self, request, ask=Operations.ask):
        if request.kind == "remove_empty":
            client.store(JOB, tree({"a": ""}), label="0002")
        return ask(self, request)

    slot.clean_up("0000")
    monkeypatch.setattr(Operations, "ask", commit_first)
    assert slot.clean_up("0001") == 0
    assert labels(client) == ["0002"]


def test_an_outage_is_a_failure_before_htcondor_loses_patience(slot, server, monkeypatch, capsys):
    server.stop()
    slot.env["CKPT_TIMEOUT"] = "1h"
    monkeypatch.setattr(htcondor, "_CLEANUP_SECONDS", 0.1)
    assert slot.clean_up("0000") == 4
    assert "cannot reach the server" in capsys.readouterr().err


def test_the_token_comes_from_the_map_line_then_the_jobs_folder_then_ckpts_places(slot, server):
    alice, bob = server.token(), server.token("bob")
    del slot.env["CKPT_TOKEN"]
    slot.env |= {"HOME": str(slot.outside)}
    make_tree(slot.outside, {"ad": f'Iwd = "{slot.sandbox}"\n'})
    for place, flags in (
        (".config/ckptserver/token", []),
        ("sandbox/ckpt.token", []),
        ("sandbox/ckpt.token", ["-token-file", "~/absent"]),
        ("named", ["-token-file", "~/named"]),
    ):
        for token, status in ((alice, 0), (bob, 5)):
            make_tree(slot.outside, {place: token})
            assert slot.clean_up("0000", "-jobad", slot.outside / "ad", *flags) == status, place


def test_when_the_jobs_ad_has_vanished_the_token_is_in_the_current_folder(
    slot, server, monkeypatch
):
    slot.env["CKPT_TOKEN"] = server.token("bob")
    monkeypatch.chdir(make_tree(slot.sandbox, {"ckpt.token": server.token()}))
    assert slot.clean_up("0000", "-jobad", slot.outside / "vanished") == 0


def test_the_daemons_home_gives_way_to_the_users(slot, server, client, monkeypatch):
    make_tree(slot.outside, {".config/ckptserver/token": server.token()})
    del slot.env["CKPT_TOKEN"]
    slot.env |= {"HOME": str(slot.sandbox)}
    uid = os.geteuid() + 1
    user = SimpleNamespace(pw_dir=str(slot.outside), pw_name="alice")
    with monkeypatch.context() as patch:
        patch.setattr(pwd, "getpwuid", lambda _: user)
        patch.setattr(os, "geteuid", lambda: uid)
        assert slot.clean_up("0000", "-token-file", "~/.config/ckptserver/token") == 0
    assert labels(client) == ["0001"]


@pytest.mark.parametrize("path", ["", JOB_ID, f"{JOB_ID}/12", f"{JOB_ID}/0000/b", "0000"])
def test_a_url_that_names_no_checkpoint_removes_nothing(slot, client, path, capsys):
    assert call(htcondor.cleanup, "-from", f"{slot.destination}/{path}", env=slot.env) == 2
    assert "JOBID/NNNN" in capsys.readouterr().err
    assert labels(client) == ["0000", "0001"]
