"""Each kind of failure gets the answer with which HTCondor does the right thing."""

import errno
import hashlib
import os

import pytest

from ckptserver.cli import htcondor
from ckptserver.client.operations import Operations
from ckptserver.daemon.auth import handshake
from ckptserver.integrations.htcondor import answers, transfer
from ckptserver.storage.local import reader
from tests.integrations.htcondor.calls import JOB, NEW, OLD, Starter, call, labels, stored_file
from tests.support.commands import running
from tests.support.proxy import DOWN, UP, Fault
from tests.support.servers import BIN
from tests.support.trees import MIB, contents, flip_bit, make_tree, noise

FILES = {"a": b"1", "sub/b": noise(MIB)}
NEWER = {"a": b"2", "sub/b": noise(MIB, 1)}


@pytest.fixture(autouse=True)
def _first_checkpoint(starter):
    assert starter().upload("0000", FILES).status == 0


def assert_failed(outcome, status, *words):
    assert (outcome.status, outcome.successes) == (status, [False, False])
    for word in words:
        assert word in outcome.error


def restored(slot, label):
    assert slot.download(label, FILES).successes == [True, True]
    return contents(slot.sandbox)


def test_an_outage_during_an_upload_lets_the_job_run_on(starter, server, client):
    server.stop()
    slot = starter().impatient()
    assert_failed(slot.upload("0001", NEWER), 0, "cannot reach", server.address)
    assert b'TransferErrorData = { [ ErrorType = "Contact"; ' in (slot.outside / "out").read_bytes()
    server.start()
    assert labels(client) == ["0000"]


def test_an_upload_that_breaks_off_leaves_no_part_of_a_checkpoint(starter, server, proxy, client):
    link = proxy(server, Fault(UP, after=MIB // 2), refuse_later=True)
    assert_failed(starter(link).impatient().upload("0001", NEWER), 0)
    assert labels(client) == ["0000"]


def test_a_passing_outage_is_retried_in_both_directions(starter, server, proxy):
    up, down = Fault(UP, after=MIB // 2), Fault(DOWN, after=MIB // 2)
    assert starter(proxy(server, up)).upload("0001", NEWER).successes == [True, True]
    assert restored(starter(proxy(server, down)), "0001") == NEWER
    assert (up.struck.is_set(), down.struck.is_set()) == (True, True)


def test_a_full_quota_lets_the_job_run_on_and_clean_up_makes_room(serve, tmp_path):
    server = serve("--quota", "2.5MiB", "--keep", 1)
    slot = Starter(tmp_path, server.address, server.token())
    for label in ("0000", "0001"):
        assert slot.upload(label, FILES).successes == [True, True]
    assert_failed(slot.upload("0002", FILES), 0, "quota")
    slot.clean_up("0000")
    assert slot.upload("0003", FILES).successes == [True, True]


def test_a_file_that_has_vanished_fails_the_whole_upload(starter, client):
    slot = starter()
    make_tree(slot.sandbox, {"a": "2"})
    assert_failed(slot.transfer(slot.checkpoint_files("0001", FILES), "-upload"), 0, "sub/b")
    assert labels(client) == ["0000"]


def test_an_upload_that_can_never_work_holds_the_job(starter, server, client, monkeypatch):
    slot = starter()
    slot.env["CKPT_TOKEN"] = server.token("bob")
    assert_failed(slot.upload("0001", NEWER), 5, "not yours")
    with monkeypatch.context() as patch:
        patch.setattr(handshake, "FEATURES", ("zstd",))
        assert_failed(starter().upload("0001", NEWER), 1, "lacks retain")
    client.finish(JOB)
    assert_failed(starter().upload("0001", NEWER), 9, "finished")
    assert labels(client) == ["0000"]


@pytest.mark.parametrize("upload", [True, False])
@pytest.mark.parametrize("url", ["ftp://{0}/a/b/c", "ckpt:///a/b/c", "{1}/b", "{2}/../b", "{2}"])
def test_a_wrong_url_holds_the_job(starter, server, client, url, upload):
    slot = starter()
    make_tree(slot.sandbox, NEWER)
    [good] = slot.checkpoint_files("0001" if upload else "0000", ["a"])
    url = url.format(server.address, slot.destination, good[0].removesuffix("/a"))
    outcome = slot.transfer([good, (url, "sub/b")], *["-upload"] * upload)
    assert (outcome.status, outcome.successes) == (2, [not upload, False])
    assert labels(client) == ["0000"]


@pytest.mark.parametrize("path", ["results", "run_1.0/2026", "ap_2.0_5/0001"])
def test_an_output_that_was_not_stored_holds_the_job(starter, server, path):
    server.stop()
    slot = starter().impatient()
    make_tree(slot.sandbox, FILES)
    files = [(f"{slot.destination}/{path}/{name}", name) for name in FILES]
    assert_failed(slot.transfer(files, "-upload"), 4)


def test_a_number_that_is_used_again_replaces_the_first_checkpoint(starter, client):
    starter().upload("0000", NEWER)
    assert labels(client) == ["0000"]
    assert restored(starter(), "0000") == NEWER


def test_a_stale_writer_cannot_commit_after_its_successor(starter, server, proxy, client):
    stale = starter(proxy(server, stall := Fault(UP, "stall", at="commit")))
    make_tree(stale.sandbox, FILES)
    arguments = stale.prepare(stale.checkpoint_files("0001", FILES), "-upload")
    with running([BIN / "ckpt-condor-plugin", *arguments], stale.env) as process:
        assert stall.struck.wait(60)
        assert starter().upload("0001", NEWER).successes == [True, True]
        stall.release.set()
        assert_failed(stale.outcome(process.wait(60)), 0, "replaced")
    assert labels(client) == ["0000", "0001"]
    assert restored(starter(), "0001") == NEWER


def test_a_stale_writer_that_reaches_the_server_last_is_refused_too(starter):
    starter(attempt=10).upload("0001", NEWER)
    assert_failed(starter(attempt=9).upload("0001", FILES), 0, "again elsewhere")
    assert restored(starter(), "0001") == NEWER
    assert starter(attempt=10).upload("0002", NEWER).successes == [True, True]


def test_a_stale_writer_does_not_stop_the_run_of_its_successor(starter, client):
    starter(attempt=2).upload("0001", NEWER)
    run = client.jobs()[0].run
    assert_failed(starter(attempt=1).upload("0001", FILES), 0, "again elsewhere")
    assert client.jobs()[0].run == run


def test_a_job_whose_only_checkpoint_is_unusable_can_store_again(starter, client):
    client.reject(JOB, number=1)
    assert starter().upload("0001", NEWER).successes == [True, True]
    assert restored(starter(), "0001") == NEWER
    assert client.jobs()[0].run > client.list(JOB)[-1].run


@pytest.mark.parametrize(("flags", "status"), [(["-upload"], 0), ([], 1)])
def test_a_fault_of_the_plug_in_still_answers_for_every_file(starter, monkeypatch, flags, status):
    monkeypatch.setattr(transfer, "Operations", None)
    slot = starter()
    assert_failed(slot.transfer(slot.checkpoint_files("0000", FILES), *flags), status, "TypeError")


def test_on_a_full_disk_the_answer_has_only_whole_ads(starter, monkeypatch):
    def pwrite_in_place(fd, data, offset, pwrite=os.pwrite):
        if not (data := data[: max(os.fstat(fd).st_size - offset, 0)]):
            raise OSError(errno.ENOSPC, "full")
        return pwrite(fd, data, offset)

    slot = starter()
    slot.env["CKPT_TOKEN"] = "none"
    monkeypatch.setattr(answers.os, "pwrite", pwrite_in_place)
    outcome = slot.upload("0001", {str(index): "" for index in range(100)})
    assert 10 < len(outcome.ads) < 100
    assert (outcome.status, any(outcome.successes)) == (5, False)


@pytest.mark.parametrize("flags", [["-upload"], []])
def test_an_unreadable_request_gets_no_ads_and_never_exit_0(starter, capsys, flags):
    slot = starter()
    arguments = slot.prepare(slot.checkpoint_files("0000", FILES), *flags)
    arguments[1].write_bytes(arguments[1].read_bytes()[:-5])
    assert slot.run(arguments) == (2, [])
    assert "a ClassAd has the end where" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [[], ["-infile"], ["-infile", "a"], ["-download"]])
def test_wrong_usage_is_one_line_and_exit_2(arguments, capsys):
    assert call(htcondor.plugin, *arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("ckpt-condor-plugin: ")


def test_an_outage_during_a_download_never_exits_0(starter, server, proxy):
    slot = starter(proxy(server, Fault(DOWN, after=MIB // 2), refuse_later=True)).impatient()
    assert_failed(slot.download("0000", FILES), 4)
    assert list(slot.sandbox.iterdir()) == []
    server.stop()
    assert_failed(starter().impatient().download("0000", FILES), 4, "cannot reach")
    server.start()
    assert restored(starter(), "0000") == FILES


def test_a_download_that_someone_can_mend_never_exits_0(starter, server):
    slot = starter()
    slot.env["CKPT_TOKEN"] = server.token("bob")
    assert_failed(slot.download("0000", FILES), 5)
    make_tree((slot := starter()).sandbox, {"sub": "in the way"})
    assert_failed(slot.download("0000", FILES), 1, "sub")
    (stored_file(server, 1, "files").parents[1] / "job.json").write_text("{")
    server.restart()
    assert_failed(starter().download("0000", FILES), 4, "--repair")


def test_a_download_from_an_unmounted_disk_is_an_outage(starter, server):
    (server.spool / "jobs").rename(server.spool / "away")
    assert_failed(starter().download("0000", FILES), 4, "disk failed")
    (server.spool / "away").rename(server.spool / "jobs")
    assert restored(starter(), "0000") == FILES


@pytest.mark.parametrize("name", ["manifest.jsonl", "sub/b"])
def test_a_passing_io_error_costs_no_checkpoint(starter, monkeypatch, name):
    def failing_open(path, *arguments, real=os.open, **how):
        if os.fsdecode(path).endswith(name) and ".ckpt-" not in os.fsdecode(path):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(path, *arguments, **how)

    with monkeypatch.context() as patch:
        patch.setattr(reader.os, "open", failing_open)
        for _ in range(2):  # the second time it is marked as damaged
            assert_failed(starter().download("0000", FILES), 4, "disk fails")
        starter().clean_up("0005")
    assert restored(starter(), "0000") == FILES


@pytest.mark.parametrize(
    ("has_flag", "number", "words", "status"),
    [
        (True, errno.EIO, "Eingabefehler", 4),
        (True, errno.EBADMSG, "Input/output error", 7),
        (False, errno.EIO, "Input/output error", 4),
        (False, errno.EIO, "I/O error", 4),
        (False, errno.EBADMSG, "Bad message", 7),
    ],
)
def test_the_servers_words_count_only_if_it_sends_no_flag_for_an_io_error(
    starter, monkeypatch, has_flag, number, words, status
):
    def failing_open(path, *arguments, real=os.open, **how):
        if os.fsdecode(path).endswith("sub/b") and ".ckpt-" not in os.fsdecode(path):
            raise OSError(number, words)
        return real(path, *arguments, **how)

    def without_flag(self, request, real=Operations.items):
        return [{k: v for k, v in each.items() if k != "io_error"} for each in real(self, request)]

    monkeypatch.setattr(os, "open", failing_open)
    if not has_flag:
        monkeypatch.setattr(Operations, "items", without_flag)
    assert_failed(starter(ap=OLD, ep=OLD).download("0000", FILES), status, words)


def test_the_timeout_is_spent_once_for_all_inputs(starter, server, monkeypatch):
    def counted(self, job, real=Operations.list):
        asked.append(job)
        return real(self, job)

    asked, slot = [], starter().impatient()
    server.stop()
    monkeypatch.setattr(Operations, "list", counted)
    assert_failed(slot.transfer([(f"{slot.destination}/data/{n}/f", n) for n in "ab"]), 4)
    assert len(asked) == 1


LOSSES = {
    "manifest garbled": (3, lambda server, _: stored_file(server, 2, "man*").write_text("{")),
    "removed": (3, lambda server, client: client.remove(JOB, number=2)),
    "job removed": (3, lambda server, client: client.remove(JOB)),
    "rejected": (7, lambda server, client: client.reject(JOB, number=2)),
    "flipped": (7, lambda server, client: flip_bit(stored_file(server, 2, "files/sub/b"))),
    "file deleted": (7, lambda server, client: stored_file(server, 2, "files/a").unlink()),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("version", [OLD, NEW])
def test_a_lost_checkpoint_is_given_up_or_holds_but_never_falls_back(
    starter, server, client, loss, version
):
    starter().upload("0001", NEWER)
    status, lose = LOSSES[loss]
    lose(server, client)
    for _ in range(2):  # the second time the server already knows
        slot = starter(ap=version, ep=version)
        assert_failed(slot.download("0001", FILES), 0 if version == NEW else status)
        assert list(slot.sandbox.iterdir()) == []


@pytest.mark.parametrize(
    ("ap", "ep", "status"), [(OLD, NEW, 3), (NEW, "25.9.0", 3), (None, None, 3), ("26.0.1", NEW, 0)]
)
def test_a_checkpoint_is_given_up_only_if_both_hosts_are_known_to_cope(starter, ap, ep, status):
    assert_failed(starter(ap=ap, ep=ep).download("0005", FILES), status, "labelled 0005")


def test_a_checkpoint_that_lacks_a_file_is_lost(starter):
    assert_failed(starter().download("0000", ["a", "c"]), 0, "no file c")
    assert_failed(starter(ep=OLD).download("0000", ["a", "c"]), 1, "no file c")


def test_an_old_htcondor_is_not_handed_files_that_it_would_refuse_without_end(starter):
    for files, status in ((FILES, 0), (NEWER, 7)):
        slot = starter(ep=OLD)
        lines = (f"{hashlib.sha256(data).hexdigest()} *{name}\n" for name, data in files.items())
        make_tree(slot.sandbox, {"_condor_checkpoint_MANIFEST.0000": "".join(lines)})
        assert slot.download("0000", FILES).status == status


@pytest.mark.parametrize("path", ["data/a", "ap_2.0_5/0003/a"])
def test_a_missing_input_holds_the_job_even_beside_a_lost_checkpoint(starter, path):
    slot = starter()
    files = [*slot.checkpoint_files("0005", ["b"]), (f"{slot.destination}/{path}", "a")]
    assert_failed(slot.transfer(files), 3)
