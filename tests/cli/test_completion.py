"""`ckpt completion`: what it offers, and what real shells make of that at a Tab."""

import os
import pty
import select
import shlex
import socket
import subprocess
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptserver.cli.ckpt.completion import names
from ckptserver.cli.ckpt.completion.offers import offer_for, parser_of
from ckptserver.cli.ckpt.completion.quoting import split
from ckptserver.cli.ckpt.main import COMMANDS
from tests.support.commands import program
from tests.support.servers import BIN, run_ckpt

ODD = [
    "a b  c",
    "b$(touch ran)`touch ran`;touch ran",
    "c'it\"s\\ !x *",
    "d:e=f@g #~",
    "e größe {1,2}&|<>'",
]


def offered(line):
    offer = offer_for(split(line).words[1:])
    return sorted(offer.words) if offer.kind == "words" else offer.kind


@pytest.fixture
def use(monkeypatch):
    def use(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return use


def test_every_command_and_every_option_in_a_help_is_offered():
    assert offered("ckpt ") == offered("ckpt help ") == sorted(COMMANDS)
    for command in COMMANDS:
        text = parser_of(command).format_help().replace(",", " ")
        lines = [each.split() for each in text.split("\n  -")[1:]]
        flags = {next(w for w in ["-" + line[0], *line[1:]] if w[:2] == "--") for line in lines}
        assert offered(f"ckpt {command} --") == sorted(flags), command


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ckpt run --image ", ["criu", "dmtcp"]),
        ("ckpt run --image=c", ["criu"]),
        ("ckpt run --dir ", "folders"),
        ("ckpt run --dir w -- ", "command"),
        ("ckpt store --label x -q sim a ", "files"),
        ("ckpt store sim -- -", "files"),
        ("ckpt store sim --label ", []),
        ("ckpt restore sim ", []),
        ("ckpt report --output ", "files"),
        ("ckpt ls --activity failed,s", ["silent"]),
        ("ckpt completion ", ["bash", "zsh"]),
        ("ckpt nonsense ", []),
    ],
)
def test_a_value_is_completed_as_what_it_is(line, expected):
    assert offered(line) == expected


def test_job_names_are_those_that_the_caller_may_see(server, client, use, monkeypatch, nowhere):
    for job in ("sim", "sim[2]", "gone", "-dash", "alice/s/lash"):
        client.start(job)
    client.remove("gone"), server.client("bob").start("secret")
    use(server.env())
    assert offered("ckpt history ") == ["alice/", "sim", "sim[2]"]
    assert offered("ckpt restore --to x sim[") == ["sim[2]"]
    assert offered("ckpt cp sim alice/-") == offered("ckpt token --job alice/-") == ["alice/-dash"]
    assert offered("ckpt ls bob/") == offered("ckpt ls b") == []
    use({"CKPT_TOKEN": server.token("root", admin=True), "CKPT_SERVER": nowhere})
    there = f"ckpt ls --server {server.address}"
    assert offered(f"{there} ") == ["alice/", "bob/"]
    assert offered(f"{there} bob/") == ["bob/secret"]
    assert offered(f"{there} --owner b") == ["bob"]
    # Of a list that is cut short, the shell must not insert what the listed names share.
    monkeypatch.setattr(names, "_MOST_JOBS", 1)
    assert offered(f"{there} alice/si") == ["alice/si", "alice/sim"]


def test_a_server_that_is_away_or_mute_gives_no_names_and_no_noise(use, nowhere, monkeypatch):
    asked = run_ckpt("completion", "bash", "--line=ckpt ls ", env={"CKPT_SERVER": nowhere})
    assert (asked.returncode, asked.stdout, asked.stderr) == (0, "words\n", "")
    monkeypatch.setattr(names, "_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        use({"CKPT_SERVER": f"127.0.0.1:{mute.getsockname()[1]}"})
        assert offered("ckpt ls ") == []


@settings(max_examples=30)
@given(st.lists(st.text("a '\"\\$ü", min_size=1), min_size=1))
def test_a_line_is_split_as_a_shell_would(words):
    assert split(shlex.join(words)) == (words, "")


@contextmanager
def interactive(shell, env, folder):
    """Gives a function that types a line, and returns the words that the shell then has."""
    screen, device = pty.openpty()
    flags = {"bash": ["--norc", "--noprofile"], "zsh": ["-f"]}[shell]
    env = os.environ | env | {"PATH": f"{BIN}:{os.defpath}", "TERM": "dumb", "LC_ALL": "C.UTF-8"}
    process = subprocess.Popen(
        ["setsid", "--ctty", program(shell), *flags, "-i"],
        **dict.fromkeys(("stdin", "stdout", "stderr"), device),
        env=env | {"PS1": "READY> ", "INPUTRC": os.devnull},
        cwd=folder,
    )

    def until_prompt(after=b""):
        shown = b""
        while after not in shown or b"READY> " not in shown.rpartition(after or b"\0")[2]:
            assert select.select([screen], [], [], 60)[0], shown
            shown += os.read(screen, 1 << 16)
        return shown

    def typed(keys):
        os.write(screen, f"{keys}\x01show \n".encode())
        return (
            until_prompt(b"\3").rpartition(b"\2")[2].partition(b"\3")[0].decode().split("\0")[1:-1]
        )

    try:
        until_prompt()
        prepare = "bindkey -e; autoload -U compinit; compinit -u -D; " * (shell == "zsh")
        show = r"show() { printf '\2'; printf '%s\0' " + '"$@"' + r"; printf '\3'; }"
        os.write(screen, f'{prepare}eval "$(ckpt completion {shell})"; {show}; show\n'.encode())
        until_prompt(b"\3")
        yield typed
    finally:
        process.kill(), process.wait(), os.close(screen), os.close(device)


@pytest.mark.lengthy
@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_a_real_shell_completes_and_runs_nothing(shell, server, client, tmp_path):
    for job in (*ODD, "two words 1", "two words$2"):
        client.start(job)
    (folder := tmp_path / "work").mkdir()
    (folder / "some folder").mkdir(), (folder / "some.txt").touch()
    with interactive(shell, server.env(), folder) as typed:
        assert typed("ckpt hist\t--js\t") == ["history", "--json"]
        for quote in ("", "'", '"'):
            line = "ckpt cp " + "".join(f"{quote}{name[0]}\t" for name in ODD[1:3])
            assert typed(line) == ["cp", *ODD[1:3]], quote
            assert typed(f"ckpt ls {quote}e\t") == ["ls", ODD[4]], quote
        assert typed("ckpt cp a\\ \td:e=\t") == ["cp", ODD[0], ODD[3]]
        assert typed("ckpt token --job=d:e=f@\t") == ["token", f"--job={ODD[3]}"]
        assert typed("ckpt ls al\ttw\t$\t") == ["ls", "alice/two words$2"]
        assert typed("ckpt ls --activity failed,si\t") == ["ls", "--activity", "failed,silent"]
        assert typed("ckpt store x some.\t") == ["store", "x", "some.txt"]
        assert typed("ckpt run --dir so\t")[2].rstrip("/") == "some folder"
        assert typed("ckpt run -- ckptserv\tx") == ["run", "--", "ckptserver", "x"]
        server.stop()
        assert typed("ckpt ls tw\t") == ["ls", "tw"]
    assert not (folder / "ran").exists()
