"""Pins and metadata at the shell."""

import pytest

from tests.support.commands import as_json, assert_fails, succeeded
from tests.support.spools import put


@pytest.mark.lengthy
def test_a_pin_is_set_used_shown_and_taken_off(server, tree, target):
    def ckpt(line, *more):
        return server.ckpt(*line.split(), *more)

    stored = ckpt("store sim --pin best --keep 3 --meta loss=0.3", tree({"f": "best"}))
    assert "checkpoint 1 of alice/sim, pinned as best" in succeeded(stored)
    succeeded(ckpt("store sim", tree({"f": "last"})))
    assert as_json(ckpt("pin sim v1 --number 1 --json"))["pins"] == ["best", "v1"]
    assert succeeded(ckpt("cat sim --pin best")) == "best"
    assert as_json(ckpt("restore sim --pin v1 --json --to", target))["number"] == 1
    ends = [line.split()[-2:] for line in succeeded(ckpt("ls sim")).splitlines()]
    assert ends == [["PINS", "META"], ["best,v1", "loss=0.3"], ["-", "-"]]
    ends = [line.split()[-2:] for line in succeeded(ckpt("ls")).splitlines()]
    assert ends == [["KEEP", "PINS"], ["3", "best,v1"]]
    assert_fails(ckpt("cat sim --pin bset"), 3, "its pins are best, v1")
    assert_fails(ckpt("cat sim --pin best --number 2"), 2, "no number or label")
    assert_fails(ckpt("pin sim 2"), 2, "cannot name a pin")
    assert_fails(ckpt("store sim --keep 11", tree({"f": "x"})), 1, "at most 10", "--max-keep")
    assert as_json(ckpt("unpin sim v1 --json")) == {"pin": "v1", "number": 1}
    history = succeeded(ckpt("history sim"))
    assert "unknown host" not in history
    for line in ("pinned checkpoint 1 as best", "took the pin v1 off checkpoint 1", "keep to 3"):
        assert line in history


def test_ls_shows_metadata_as_text_and_without_the_runners_notes(server, client):
    put(client, meta={"ckpt-run.saved": "x", "a": "1 b=2", "c": "\x1b[2J\n", "d": "y" * 999})
    put(client, meta=dict.fromkeys("abcdefghij", "1"))
    _, first, second = succeeded(server.ckpt("ls", "sim")).splitlines()
    assert first.endswith(f"  a='1 b=2' c='\\x1b[2J\\n' d={'y' * 40}...")
    assert second.endswith("g=1 h=1 (+2)")
