"""What `ckpt` draws on a terminal."""

import re

import pytest

from tests.support.commands import Terminal, running
from tests.support.proxy import DOWN, Fault
from tests.support.servers import BIN
from tests.support.trees import MIB, noise

CLEAR = "\r\x1b[K"


def shown_by(server, *arguments, columns=80, via=None, term="xterm"):
    env = server.env(via=via) | {"TERM": term}
    with Terminal(columns) as terminal:
        streams = {"stdout": terminal.device, "stderr": terminal.device}
        with running([BIN / "ckpt", *arguments], env, **streams):
            return terminal.read()


def test_the_bar_has_rate_and_time_left_and_gives_way_to_the_summary(server, tree):
    shown = shown_by(server, "store", "sim", tree({"a": noise(4 * MIB)}))
    _, first, *_, summary = shown.split(CLEAR)
    assert re.fullmatch(r"storing \[#{5}-{15}\]  25% of 4\.0 MiB  [\d.]+ \w+/s  .+ left", first)
    assert re.fullmatch(r"stored checkpoint 1 of alice/sim: [^\r]*\r\n", summary)


def test_the_bar_never_wraps(server, tree):
    shown = shown_by(server, "store", "sim", tree({"a": noise(2 * MIB)}), columns=30)
    assert max(map(len, shown.split(CLEAR)[:-1])) == 29


def test_a_stream_of_unknown_size_shows_its_amount(server):
    command = ("--from-command", "--", "head", "-c", "2M", "/dev/urandom")
    assert f"{CLEAR}storing 1.0 MiB  " in shown_by(server, "store", "sim", "--name", "a", *command)


def test_a_retry_is_shown_and_then_the_bar_again(server, client, proxy, tree, target):
    client.store("sim", tree({"a": noise(3 * MIB)}))
    flaky = proxy(server, Fault(DOWN, after=MIB + 1))
    shown = shown_by(server, "restore", "sim", "--to", target, via=flaky)
    assert "100% of 3.0 MiB" in shown.partition("retrying: lost the connection")[2]


@pytest.mark.parametrize(("flags", "term"), [(["--quiet"], "xterm"), ([], "dumb")])
def test_there_is_no_bar_when_quiet_or_on_a_dumb_terminal(server, client, tree, flags, term):
    assert "\x1b" not in shown_by(server, "store", "sim", tree({"a": "1"}), *flags, term=term)
    assert len(client.list("sim")) == 1
