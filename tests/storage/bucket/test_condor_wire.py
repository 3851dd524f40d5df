"""Condor's old wire, with a bucket behind it."""

from ckptserver.cli.daemon.import_condor import import_condor
from tests.support.shadow import NAME, OWNER, SUBMIT, TMP, Shadow, own_host


def test_an_imported_job_goes_on_through_any_server(join, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("ckptserver.cli.daemon.import_condor.configure_logging", lambda _: None)
    (home := tmp_path / "former" / SUBMIT / OWNER).mkdir(parents=True)
    (home / NAME).write_bytes(b"imported")
    where = ["--spool", str(tmp_path / "importer"), "--remote", bucket.url]
    assert import_condor([str(tmp_path / "former"), *where]) == 0
    first, second = Shadow(own_host()), Shadow(own_host())
    server, _ = join("--condor", first.host), join("--condor", second.host)
    assert first.restore() == b"imported"
    first.store(TMP, b"next")
    server.restart()
    assert (first.rename(), second.restore()) == (0, b"next")
    assert [second.delete(), second.delete(TMP), first.exists()] == [0, 91, 91]
