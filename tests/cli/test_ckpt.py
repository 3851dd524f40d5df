"""What each command of `ckpt` does when all goes well, and with streams that do not."""

import os
import re

import pytest

import ckptserver
from ckptserver.cli.ckpt.main import COMMANDS
from tests.support.commands import as_json, assert_fails, succeeded
from tests.support.servers import run_ckpt
from tests.support.trees import MIB, contents, make_tree, noise


def numbers(client, job="sim"):
    return [each.number for each in client.list(job)]


def test_paths_go_to_the_server_and_come_back_in_the_current_folder(server, tree, target):
    files = {"state/a": b"12345", "-log": b"678"}
    said = succeeded(server.ckpt("store", "sim", "state", "--", "-log", cwd=tree(files)))
    assert said.startswith("stored checkpoint 1 of alice/sim: 2 files, 8 B in ")
    target.mkdir()
    said = succeeded(server.ckpt("restore", "sim", cwd=target))
    assert said.startswith("restored checkpoint 1 of alice/sim into .: 2 files, 8 B in ")
    assert contents(target) == files


def test_json_has_the_promised_fields(server, tree, target):
    source = tree({"data": noise(MIB), "zeros": bytes(MIB)})
    promised = {"job": "alice/sim", "number": 1, "files": 2, "bytes": 2 * MIB}
    stored = as_json(
        server.ckpt("store", "sim", "--label", "one", source, "--meta", "step=a=b", "--json")
    )
    restored = as_json(server.ckpt("restore", "sim", "--to", target, "--json"))
    for result in (stored, restored):
        assert result.items() >= (promised | {"bytes_transferred": MIB}).items()
    assert restored["meta"] == {"step": "a=b"}
    assert succeeded(server.ckpt("store", "sim", tree({"data": "abc"}), "--quiet")) == ""
    listed = as_json(server.ckpt("ls", "sim", "--json"))
    rows = [(each["number"], each["label"], each["bytes"]) for each in listed]
    assert rows == [(1, "one", 2 * MIB), (2, None, 3)]


@pytest.mark.parametrize("choice", [("--number", "1"), ("--label", "old")])
def test_an_older_checkpoint_can_be_chosen(server, client, tree, target, choice):
    client.store("sim", tree({"a": "old"}), label="old")
    client.store("sim", tree({"a": "new"}))
    succeeded(server.ckpt("restore", "sim", "--to", target, *choice))
    assert contents(target) == {"a": b"old"}
    assert succeeded(server.ckpt("cat", "sim", *choice, "a")) == "old"


def test_other_files_stay_unless_the_restore_is_exact(server, client, tree, target):
    client.store("sim", tree({"a": "stored"}))
    make_tree(target, {"a": "stale", "other": "mine"})
    succeeded(server.ckpt("restore", "sim", "--to", target))
    assert contents(target) == {"a": b"stored", "other": b"mine"}
    succeeded(server.ckpt("restore", "sim", "--to", target, "--exact"))
    assert contents(target) == {"a": b"stored"}


@pytest.mark.parametrize(
    ("length", "size"), [(0, "0"), (0, "unknown"), (2 * MIB, "2MiB"), (MIB + 1, "unknown")]
)
def test_a_pipe_goes_in_and_cat_gives_it_back(server, length, size):
    data = noise(length)
    store = ("store", "sim", "--name", "sub/image", "--size", size, "-", "--json")
    assert as_json(server.ckpt(*store, input=data, text=False))["bytes"] == length
    assert succeeded(server.ckpt("cat", "sim", text=False)) == data


@pytest.mark.parametrize(("data", "came"), [("1234", "4 came"), ("123456", "more came")])
def test_a_pipe_of_the_wrong_size_is_refused(server, client, tree, data, came):
    client.store("sim", tree({"a": "1"}))
    result = server.ckpt("store", "sim", "--name", "image", "--size", "5", "-", input=data)
    assert_fails(result, 1, "image was announced as 5 bytes", came)
    assert numbers(client) == [1]
    assert server.transfers(2)[1]["kind"] == "R F"


def test_a_commands_output_is_stored_and_its_options_stay_its_own(server):
    command = ("sh", "-c", 'echo "$@"; echo noted >&2', "sh", "--json", "--", "-")
    result = server.ckpt("store", "sim", "--name", "out", "--from-command", "--", *command)
    assert succeeded(result).startswith("stored checkpoint 1")
    assert result.stderr == "noted\n"
    assert succeeded(server.ckpt("cat", "sim", "out")) == "--json -- -\n"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (("sh", "-c", "echo half; exit 3"), "sh exited with 3"),
        (("sh", "-c", "echo half; kill -9 $$"), "sh was killed by signal 9"),
        (("./no-such-program",), "cannot run ./no-such-program"),
    ],
)
def test_a_failing_commands_output_is_not_stored(server, client, tree, command, cause):
    client.store("sim", tree({"a": "1"}))
    result = server.ckpt("store", "sim", "--name", "out", "--from-command", "--", *command)
    assert_fails(result, 1, cause)
    assert numbers(client) == [1]
    assert server.transfers(2)[1]["kind"] == "R F"


def test_a_command_that_ignores_signals_does_not_hold_up_a_failed_store(server):
    stubborn = ("sh", "-c", "trap '' TERM PIPE; echo too much; exec sleep 200")
    store = ("store", "sim", "--name", "out", "--size", "1", "--from-command", "--")
    assert_fails(server.ckpt(*store, *stubborn, timeout=30), 1, "more came")


def test_cat_never_calls_a_missing_file_a_missing_checkpoint(server, client, tree):
    client.store("sim", tree({"a": "1", "b": "2"}))
    assert_fails(server.ckpt("cat", "sim", "c"), 1, "has no file c", "a, b")
    assert_fails(server.ckpt("cat", "sim"), 2, "name a FILE", "a, b")


def test_ls_shows_jobs_and_checkpoints_as_tables(server, client, tree):
    client.store("sim", tree({"a": noise(2048)}), label="step 1")
    client.store("other", tree({"a": "1"}))
    jobs = [line.split() for line in succeeded(server.ckpt("ls")).splitlines()]
    assert [row[:2] for row in jobs] == [
        ["JOB", "STATE"],
        ["alice/other", "open"],
        ["alice/sim", "open"],
    ]
    _, row = succeeded(server.ckpt("ls", "sim")).splitlines()
    assert re.fullmatch(r" +1  good +\d{4}-\d\d-\d\d [\d:]{8} .* 1  2\.0 KiB  step 1", row)


def test_rm_removes_one_checkpoint_or_the_job(server, client, tree):
    for text in "12":
        client.store("sim", tree({"a": text}))
    removed = as_json(server.ckpt("rm", "sim", "--number", "2", "--json"))
    assert removed == {"job": "alice/sim", "number": 2}
    assert numbers(client) == [1]
    succeeded(server.ckpt("rm", "sim"))
    assert client.jobs() == []
    assert_fails(server.ckpt("rm", "sim"), 3, "alice/sim")


def test_status_says_who_you_are_and_what_you_use(serve, tree):
    server = serve("--keep", 3, "--quota", "1G")
    server.client().store("sim", tree({"a": "1"}))
    shown = succeeded(server.ckpt("status", "--owners"))
    assert re.search(r"^you +alice$", shown, re.M)
    assert "3 checkpoints a job (up to 10 with --keep), your quota is 1.0 GiB" in shown
    assert shown.splitlines()[-1].split()[:3] == ["alice", "1", "1"]
    facts = as_json(server.ckpt("status", "--json"))
    assert (facts["version"], facts["quota"]) == (ckptserver.__version__, 1 << 30)
    assert 0 < facts["free_bytes"] <= facts["total_bytes"]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_with_an_example(command):
    shown = succeeded(run_ckpt(command, "--help"))
    assert shown.startswith(f"usage: ckpt {command}")
    assert f"ckpt {command}" in shown.partition("examples:")[2]


def test_the_main_help_names_every_command():
    shown = succeeded(run_ckpt("--help"))
    assert all(f"\n  {command} " in shown for command in COMMANDS)
    assert succeeded(run_ckpt("help", "ls")).startswith("usage: ckpt ls")
    assert succeeded(run_ckpt("--version")) == f"ckpt {ckptserver.__version__}\n"


def test_odd_text_stays_text(server, client, tree):
    job, label = "alice/../$(x) 100%s {0} ü\u202e", "%d \u200b'\""
    name = os.fsdecode(b"\x1b[2J\n\xff")
    source = tree({name: "1", "b": "2"})
    os.mkfifo(f"{source}/\x1b]0;title\x07")
    stored = server.ckpt("store", job, source, "--label", label)
    assert r"alice/../$(x) 100%s {0} ü\u202e" in succeeded(stored)
    assert r"\x1b]0;title\x07: it is a FIFO" in stored.stderr
    assert succeeded(server.ckpt("ls", job)).endswith("%d \\u200b'\"\n")
    (listed,) = as_json(server.ckpt("ls", job, "--json"))
    assert (listed["job"], listed["label"]) == (job, label)
    assert succeeded(server.ckpt("cat", job, name)) == "1"
    assert_fails(server.ckpt("cat", job, "c"), 1, r"\x1b[2J\n\xff")
    assert r"\xfc" in succeeded(server.ckpt("ls", env={"PYTHONIOENCODING": "ascii"}))


@pytest.mark.parametrize("command", ["store", "restore", "cat", "ls", "status", "start"])
def test_ckpt_imports_nothing_slow(server, client, tree, target, command):
    client.store("sim", source := tree({"a": "1"}))
    more = {"store": ["sim", source], "restore": ["sim", "--to", target], "status": []}
    result = server.ckpt(command, *more.get(command, ["sim"]), env={"PYTHONPROFILEIMPORTTIME": "1"})
    succeeded(result)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in result.stderr.splitlines()}
    assert "xxhash" in imported
    assert not imported & {"trio", "structlog", "prometheus_client", "attr", "attrs", "h11"}
    assert not imported & {"ssl", "logging", "asyncio", "zstandard"}


@pytest.mark.parametrize(
    ("command", "refused"),
    [("run", ["--json"]), ("cat", ["--json"]), ("commit", ["--server", "--timeout"])],
)
def test_the_help_offers_no_option_that_the_command_refuses(command, refused):
    shown = run_ckpt(command, "--help").stdout
    assert [each for each in ("--server", "--timeout", "--json") if each not in shown] == refused
