"""Quotas by owner, and their reload."""

import argparse
import os
import signal

import pytest

from ckptserver import Invalid, NoSpace
from ckptserver.cli.daemon.config import add_flags, load_settings
from tests.support.servers import eventually

KIB = 1 << 10


def load(tmp_path, text, *flags):
    (tmp_path / "server.toml").write_text(text)
    add_flags(parser := argparse.ArgumentParser())
    return load_settings(parser.parse_args(["--config", str(tmp_path / "server.toml"), *flags]), {})


def store(client, job, kib):
    with client.upload(job, size=kib * KIB) as upload, upload.open("state") as file:
        file.write(os.urandom(kib * KIB))


def test_owners_are_read_as_they_are_typed(tmp_path):
    lines = 'jo-ann = "2 KiB"', "jo.ann = 7", '"jo@site" = "off"', "bo = false", "condor = 0"
    text = "\n".join(['quota = "1K"', "[quotas]", *lines, '"keep/" = "1k"'])
    settings = load(tmp_path, text)
    assert settings.quota == KIB
    assert settings.quotas == {
        "jo-ann": 2 * KIB,
        "jo.ann": 7,
        "jo@site": None,
        "bo": None,
        "condor": 0,
        "keep": KIB,
    }
    assert load(tmp_path, text, "--quotas", "al=1K, bo = off,").quotas == {"al": KIB, "bo": None}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[quotas]\nalice = "lots"', "for alice, 'lots' is not a size"),
        ('[quotas]\nalice = ["1G"]', "for alice"),
        ('[quotas]\nalice = "1G"\nmax-stores = 3', "'max-stores' .* move it above"),
        ('[quotas]\n"alice/sim" = "1G"', "holds a slash"),
        ('[quotas]\n"*" = "1G"', "`quota` is for all"),
        ('[quotas]\n"a.b" = "1G"\na.b = "2G"', "a.b is listed twice"),
        ('[quota]\nalice = "1G"', r"\[quotas\]"),
        ('quotas = "500G"', "has no owner"),
    ],
)
def test_a_wrong_table_is_refused_with_its_cause(tmp_path, text, words):
    with pytest.raises(Invalid, match=words):
        load(tmp_path, text)


@pytest.mark.parametrize("where", ["spool", pytest.param("fleet", marks=pytest.mark.lengthy)])
def test_each_owner_is_held_to_their_own_figure_and_shown_it(serve, tmp_path, where):
    remote = ["--remote", f"file://{tmp_path}/bucket", "--key-file", tmp_path / "spool/key"]
    flags = ["--quota", "100KiB", "--quotas", "alice=200KiB,bob=off"]
    server = serve(*flags, *remote * (where == "fleet"))
    alice, bob, carol = map(server.client, ("alice", "bob", "carol"))
    store(alice, "a", 150)
    store(bob, "a", 300)
    store(carol, "a", 50)
    with pytest.raises(NoSpace, match=r"carol's quota of 100.0 KiB"):
        store(carol, "b", 100)
    with pytest.raises(NoSpace, match=r"alice's quota of 200.0 KiB"):
        store(server.client(None), "alice/b", 100)
    figures = [200 * KIB, None, 100 * KIB]
    assert [each.status()["quota"] for each in (alice, bob, carol)] == figures
    assert [each["quota"] for each in server.client(None).status(owners=True)["owners"]] == figures


@pytest.mark.lengthy
def test_sighup_changes_the_quotas_unless_the_file_is_bad(spawn, tmp_path):
    (config := tmp_path / "server.toml").write_text("")
    server = spawn("--config", config)
    client = server.client()

    def reload(text):
        before = len(server.events("reloaded"))
        config.write_text(text)
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: len(server.events("reloaded")) > before)

    store(client, "a", 150)
    reload('[quotas]\nalice = "200K"')
    with pytest.raises(NoSpace, match=r"150.0 KiB in use"):
        store(client, "b", 100)

    reload('[quotas]\nalice = "2 tons"')
    assert "'2 tons'" in server.events("quotas-not-reloaded")[0]["error"]
    assert client.status()["quota"] == 200 * KIB
    assert [each["part"] for each in client.status()["troubles"]] == ["quotas"]
    assert server.health()[0] == 200

    reload("")
    assert client.status()["troubles"] == []
    store(client, "b", 250)
    client.remove("a")
    reload('quota = "300K"')
    with pytest.raises(NoSpace, match=r"quota of 300.0 KiB .*250.0 KiB in use"):
        store(client, "c", 100)
