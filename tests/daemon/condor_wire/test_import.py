"""`ckptserver import-condor`."""

import json
import os
import shutil

import pytest

from ckptserver.cli.daemon.import_condor import import_condor
from ckptserver.daemon.condor_wire import importing
from tests.support.commands import assert_fails, run_daemon_command, succeeded
from tests.support.shadow import NAME, OWNER, SUBMIT, TMP, Shadow

HOME = f"{SUBMIT}/{OWNER}"
LAST_YEAR = 1_700_000_000


@pytest.fixture
def former(tmp_path):
    return tmp_path / "former"


@pytest.fixture
def add(former):
    def add(path, content=b"state", when=LAST_YEAR):
        (former / path).parent.mkdir(parents=True, exist_ok=True)
        (former / path).write_bytes(content)
        os.utime(former / path, (when, when))
        return former / path

    return add


@pytest.fixture
def bring(former, tmp_path, capsys, monkeypatch):
    """Imports into the spool that the test's first daemon has, and gives each path's outcome."""
    monkeypatch.setattr("ckptserver.cli.daemon.import_condor.configure_logging", lambda _: None)

    def bring(status=0):
        assert import_condor([str(former), "--spool", str(tmp_path / "spool"), "--json"]) == status
        report = json.loads(capsys.readouterr().out.splitlines()[-1])
        return {each["path"]: each["reason"] or each["result"] for each in report}

    return bring


def test_it_brings_checkpoints_over_says_what_it_skipped_and_changes_nothing(
    former, add, tmp_path, old, shadow, host
):
    big = os.urandom(2_500_000)
    files = [add(f"{HOME}/{NAME}", big), add(f"{SUBMIT}/bob/odd\n\udcff", b"odd")]
    skipped = {
        f"{HOME}/{TMP}": "never committed",
        f"{HOME}/empty": "empty",
        f"{HOME}/huge": "too large",
        f"{SUBMIT}/{'o' * 50}/{NAME}": "50 bytes",
        f"{SUBMIT}/stray": "not an owner's folder",
        "TransferLog": "not a submit address's folder",
    }
    files += [add(path, b"" if path.endswith("empty") else b"x") for path in skipped]
    os.truncate(former / HOME / "huge", 4 << 30)
    (former / HOME / "link").symlink_to(NAME)
    os.mkfifo(former / HOME / "pipe")
    (former / "lost+found").mkdir()
    skipped |= {f"{HOME}/link": "a link", f"{HOME}/pipe": "regular", "lost+found": "address"}

    def looks():
        stats = map(os.stat, [*files, former, former / HOME])
        return [(each.st_size, each.st_atime_ns, each.st_ctime_ns) for each in stats]

    before = looks()
    result = run_daemon_command("import-condor", former, "--spool", tmp_path / "spool")
    *lines, total = succeeded(result).splitlines()
    assert total == "imported 2 checkpoints, 2.4 MiB; 0 there already, 9 skipped, 0 failed"
    reasons = dict(line.removeprefix("skipped ").split(": ") for line in lines)
    assert reasons.keys() == skipped.keys()
    assert all(word in reasons[path] for path, word in skipped.items())
    assert looks() == before

    assert old().transfers() == []
    assert (shadow.restore(), shadow.exists(TMP)) == (big, 91)
    assert Shadow(host, owner="bob").restore("odd\n\udcff") == b"odd"


def test_a_repeat_takes_only_what_is_new_and_undoes_nothing(add, bring, old, shadow):
    for name in ("same", "changed", "deleted"):
        add(f"{HOME}/{name}")
    add(f"{HOME}/{NAME}", when=4_000_000_000)
    assert set(bring().values()) == {"imported"}
    server = old()
    shadow.checkpoint(b"newer")
    assert shadow.delete("deleted") == 0
    server.stop()
    add(f"{HOME}/changed", b"STATE", LAST_YEAR + 1)
    assert bring() == {
        f"{HOME}/same": "present",
        f"{HOME}/changed": "imported",
        f"{HOME}/deleted": "it has been deleted from the spool since",
        f"{HOME}/{NAME}": "the spool has a newer checkpoint",
    }
    server.start()
    assert (shadow.restore(), shadow.restore("changed")) == (b"newer", b"STATE")
    assert shadow.exists("deleted") == 91


def test_a_repeat_trusts_no_clock_and_needs_no_tombstone(add, bring, old, shadow):
    add(f"{HOME}/ahead", when=4_000_000_000)
    add(f"{HOME}/forgotten")
    add(f"{HOME}/{NAME}")
    bring()
    server = old()
    assert shadow.delete("ahead") == shadow.delete("forgotten") == 0
    server.stop()
    [tombstone] = server.spool.glob("jobs/@condor/*forgotten*")
    shutil.rmtree(tombstone)
    add(f"{HOME}/{NAME}", b"changed", LAST_YEAR - 100)
    bring()
    server.start()
    assert (shadow.exists("ahead"), shadow.exists("forgotten")) == (91, 91)
    assert shadow.restore() == b"changed"


def test_a_folder_with_no_checkpoint_gets_a_warning(former, add, tmp_path):
    add(f"ckpt/{HOME}/{NAME}")
    result = run_daemon_command("import-condor", former, "--spool", tmp_path / "spool")
    assert result.returncode == 0
    assert "has no checkpoint" in result.stderr


def test_a_file_that_changes_meanwhile_fails_alone(add, bring, monkeypatch):
    growing, _ = add(f"{HOME}/a"), add(f"{HOME}/b")
    read_into = importing.read_into

    def read_and_append(*arguments):
        with growing.open("ab") as file:
            file.write(b"more")
        return read_into(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(importing, "read_into", read_and_append)
        first, second = bring(status=1).values()
    assert ("changed while it was read" in first, second) == (True, "imported")
    assert list(bring().values()) == ["imported", "present"]


@pytest.mark.lengthy
def test_a_wrong_folder_or_a_running_daemon_is_named(former, add, server):
    def run(old, spool):
        return run_daemon_command("import-condor", old, "--spool", spool)

    assert_fails(run(former, server.spool), 2, "cannot read the old spool", former)
    add(f"{HOME}/{NAME}")
    assert_fails(run(former, former / "new"), 2, "must stay as it is")
    assert_fails(run(former, server.spool), 1, server.spool)
    assert os.listdir(former) == [SUBMIT]
