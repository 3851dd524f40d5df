"""How `ckpt` ends when something is wrong: its status, and one sentence."""

import os
import signal
import subprocess

import pytest

from tests.support.commands import assert_fails, ended, running, running_ckpt, succeeded
from tests.support.proxy import DOWN, Fault
from tests.support.servers import BIN, run_ckpt
from tests.support.trees import MIB, contents, flip_bit, make_tree, noise, snapshot


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "name a command"),
        ("--json ls", "options after it"),
        ("stor", "no command 'stor'"),
        ("ls --jso", "--jso"),
        ("store sim", "name a PATH"),
        ("store sim -", "--name FILE"),
        ("store sim --name x -", "give --size"),
        ("store sim --name x --size 1.5 -", "'1.5' is not a size"),
        ("store sim --name ../x --size 1 -", "../x"),
        ("store sim --name x --size 1 - .", "not both"),
        ("store sim --name x --from-command", "command after --"),
        ("store sim --name x --from-command true", "after --"),
        ("store sim . --size 1", "only for a stream"),
        ("store sim . --meta step", "KEY=VALUE"),
        ("store /sim .", "starts with a slash"),
        ("store a\x1bb .", "control character"),
        ("store \udcff .", "not valid UTF-8"),
        ("restore sim --number -1", "not a whole number"),
        ("restore sim --timeout soon", "'soon' is not a time"),
        ("restore sim --to=", "empty"),
        ("restore sim --server=", "server"),
        ("restore sim --server http://127.0.0.1", "not a server"),
        ("rm --idle 30", "needs a unit"),
        ("rm", "either a JOB"),
        ("rm sim --dry-run", "--dry-run goes with --idle"),
    ],
)
def test_wrong_usage_exits_2(nowhere, tmp_path, line, cause):
    env = {"CKPT_SERVER": nowhere, "CKPT_TIMEOUT": "0"}
    assert_fails(run_ckpt(*line.split(), env=env, cwd=tmp_path, input=""), 2, cause)


def test_trouble_with_local_files_exits_1(server, client, tree, target):
    assert_fails(server.ckpt("store", "sim", target), 1, target, "No such file")
    client.store("sim", tree({"a": "1"}))
    target.write_text("mine")
    assert_fails(server.ckpt("restore", "sim", "--to", target), 1, target)
    assert target.read_text() == "mine"


@pytest.mark.parametrize("command", ["restore", "cat", "ls"])
def test_no_checkpoint_exits_3(server, tmp_path, command):
    assert_fails(server.ckpt(command, "sim", cwd=tmp_path), 3, "alice/sim")


def test_no_server_exits_4(nowhere, target):
    result = run_ckpt("restore", "sim", "--to", target, "--timeout", "2s", "--server", nowhere)
    assert_fails(result, 4, nowhere, "Connection refused", "gave up after")
    assert not target.exists()


def test_a_missing_altered_or_foreign_token_exits_5(server, client, proxy, tree, target):
    client.store("sim", tree({"a": "secret"}))
    token, remote = server.token(), proxy(server)  # beside a proxy's port is no local socket
    altered = token[:-1] + ("1" if token.endswith("0") else "0")
    cases = [(None, "needs a token"), (altered, "not valid"), (server.token("bob"), "not yours")]
    for given, cause in cases:
        env = {"CKPT_TOKEN": given} if given else {}
        result = server.ckpt(
            "restore", "alice/sim", "--to", target, owner=None, via=remote, env=env
        )
        assert_fails(result, 5, cause)
    assert not target.exists()
    refusals = [(each["kind"], each["cause"]) for each in server.transfers(4)[1:]]
    assert refusals == [("S F", "denied")] * 3


def test_a_full_quota_exits_6(serve, tree):
    result = serve("--quota", "1M").ckpt("store", "sim", tree({"a": noise(2 * MIB)}))
    assert_fails(result, 6, "quota")


@pytest.mark.parametrize("command", ["restore", "cat"])
def test_only_damaged_checkpoints_exits_7(server, client, tree, target, command):
    client.store("sim", tree({"a": "1"}))
    flip_bit(server.job_folder("alice/sim") / "000001/files/a")
    target.mkdir()
    result = server.ckpt(command, "sim", cwd=target)
    assert_fails(result, 7, "alice/sim")
    assert (result.stdout, os.listdir(target)) == ("", [])


def test_a_replaced_run_exits_8_and_a_finished_job_9(server, client, tree):
    source, first = tree({"a": "1"}), client.start("sim")
    client.start("sim")
    assert_fails(server.ckpt("store", "sim", source, "--run", str(first.number)), 8, "run")
    client.finish("sim")
    assert_fails(server.ckpt("store", "sim", source), 9, "finished")


def test_an_unmet_requirement_exits_10(server, client, tree, target):
    client.store("sim", tree({"a": "1"}), require=["arch=vax"])
    assert_fails(server.ckpt("restore", "sim", "--to", target), 10, "arch vax", "--force")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_ends_a_restore_and_leaves_the_target(server, client, proxy, tree, target, number):
    client.store("sim", tree({"a": noise(3 * MIB)}))
    make_tree(target, {"a": "old"})
    before, stall = snapshot(target), Fault(DOWN, "stall", after=MIB + 1)

    def heed_signal():  # under nohup or `&` the suite itself ignores some
        signal.signal(number, signal.SIG_DFL)

    how = {"via": proxy(server, stall), "preexec_fn": heed_signal}
    with running_ckpt(server, "restore", "sim", "--to", target, **how) as process:
        assert stall.struck.wait(30)
        process.send_signal(number)
        assert_fails(ended(process), 128 + number, "interrupted")
    assert snapshot(target) == before


def test_a_terminated_stream_is_not_committed(server):
    store = ("store", "sim", "--name", "a", "--size", "unknown", "-")
    with running_ckpt(server, *store, stdin=subprocess.PIPE) as process:
        process.stdin.write("x" * 3 * MIB)  # more than a pipe holds, so `ckpt` is reading
        process.stdin.flush()
        process.terminate()
        assert_fails(ended(process), 143, "interrupted")
    assert server.transfers(1)[0]["kind"] == "R F"
    assert not list(server.spool.glob("jobs/alice/sim/0*"))


def redirected(server, redirection, *arguments):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", BIN / "ckpt", *arguments]
    env = os.environ | server.env()
    env.pop("PYTHONUNBUFFERED", None)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=30)


@pytest.mark.parametrize(("redirection", "status"), [(">&-", 1), (">/dev/full", 6)])
def test_data_that_cannot_be_written_is_a_failure(server, client, tree, redirection, status):
    client.store("sim", tree({"a": "1"}))
    for arguments in (["cat", "sim"], ["ls"], ["ls", "--json"], ["ls", "--help"]):
        assert_fails(redirected(server, redirection, *arguments), status, "standard output")


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full", "<&- >&- 2>&-"])
def test_a_lost_summary_does_not_fail_a_transfer(server, tree, target, redirection):
    succeeded(redirected(server, redirection, "store", "sim", tree({"a": "1"})))
    succeeded(redirected(server, redirection, "restore", "sim", "--to", target))
    assert contents(target) == {"a": b"1"}


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_lost_error_keeps_its_status_and_stays_out_of_the_data(server, redirection):
    result = redirected(server, redirection, "cat", "sim")
    assert (result.returncode, result.stdout) == (3, "")


def test_a_closed_stdin_is_not_an_empty_stream(server):
    result = redirected(server, "<&-", "store", "sim", "--name", "a", "--size", "unknown", "-")
    assert_fails(result, 1, "cannot read standard input")


def test_cat_ends_quietly_when_its_reader_has_had_enough(server, client, tree):
    client.store("sim", tree({"a": b"x" * 3 * MIB}))
    with running([BIN / "ckpt", "cat", "sim"], server.env(), stdout=subprocess.PIPE) as process:
        assert process.stdout.read(1) == "x"
        process.stdout.close()
        result = ended(process)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, "")


@pytest.mark.parametrize("command", ["exec sleep 60", "exec sleep 60 >&-"])
def test_the_deadline_holds_while_a_command_hangs(server, client, command):
    stream = ("--name", "dump", "--from-command", "--deadline", "1s")
    result = server.ckpt("store", "sim", *stream, "--", "sh", "-c", command, timeout=30)
    assert (result.returncode, "deadline" in result.stderr) == (4, True)
    assert client.jobs() == []


@pytest.mark.parametrize("name", ["CKPT_TOKEN", "CKPT_TOKEN_FILE"])
def test_an_empty_token_variable_is_not_taken_for_the_local_user(server, name):
    result = server.ckpt("restore", "sim", owner=None, env={name: ""})
    assert (result.returncode, f"{name} is set but empty" in result.stderr) == (5, True)
