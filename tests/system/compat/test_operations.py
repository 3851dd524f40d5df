"""What an admin meets beyond everyday transfers: TLS, queues, damage, signals and expiry."""

import ast
import json
import re
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
import trustme

from tests.support.servers import eventually
from tests.support.shadow import NAME, OWNER, SUBMIT, Shadow, own_host
from tests.support.trees import MIB, contents, flip_bit, make_tree, noise
from tests.support.wire import Peer
from tests.system.compat.facts import assert_kept, shape
from tests.system.compat.tap import Tap
from tests.system.compat.users import User
from tests.system.compat.versions import CHECKOUT, Daemon

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def logged_in(daemon, token, source="127.0.0.1"):
    peer = Peer(daemon, source)
    assert peer.log_in(token)["type"] == "welcome"
    return peer


def make_a_queue(daemon, token):
    """Each silent store holds the only slot for a moment, so the last waits for seconds."""
    with ExitStack() as stack:
        peers = [stack.enter_context(logged_in(daemon, token)) for _ in range(12)]
        for number, peer in enumerate(peers):
            peer.send("store", job="queue", upload=f"{number:016}", retry=True)
        notices = []
        for peer in peers:
            while (notice := peer.receive(skip=("progress",)))["type"] != "ready":
                notices.append(notice)
        assert {notice["type"] for notice in notices} == {"queued"}
        yield from shape("wire: queued", notices)
        peers[0].send_file("data", noise(8 * MIB), size=9 * MIB)
        while not (progress := peers[0].receive(skip=())).get("written"):
            pass
        yield from shape("wire: progress", progress)
        for peer in peers:
            peer.send("ping")
            peer.send("abort", reason="enough")
            with pytest.raises(EOFError):
                peer.receive()


def make_a_suspect(daemon, user):
    """One subnet fails among many transfers that succeed, and one job is stuck."""
    for source, files, times in (("127.0.9.1", 1, 6), ("127.0.0.1", 0, 30)):
        for _ in range(times):
            with logged_in(daemon, user.env["CKPT_TOKEN"], source) as peer:
                peer.begin_store("empty")
                peer.call("commit", files=files, bytes=0)
    for _ in range(4):
        user.ckpt("start stuck")
    report = json.loads(user.ckpt("doctor --json"))
    for key in ("suspects", "stuck"):
        assert report[key]
        yield from shape(f"ckpt doctor: JSON.{key}", report[key])


def make_damage(daemon, user):
    for text in ("older", "newer"):
        make_tree(user.folder, {"step": text})
        user.ckpt("store sim step")
    flip_bit(daemon.spool / "jobs/alice/sim/000002/files/step")
    assert user.json("restore sim --to back")["number"] == 1
    assert contents(user.folder / "back") == {"step": b"older"}
    assert [each["state"] for each in user.json("verify sim", status=7)] == ["good", "damaged"]
    user.ckpt("cat sim --number 2", status=7)
    user.json("history sim")


def make_trouble_for_the_doors(daemon, user, shadow):
    with Peer(daemon) as peer:
        assert peer.log_in(user.env["CKPT_TOKEN"][:-64] + "0" * 64)["code"] == "denied"
    with logged_in(daemon, user.env["CKPT_TOKEN"]) as peer:
        assert peer.call("list")["code"] == "protocol"
    shadow.checkpoint(b"image")
    assert (shadow.restore(), shadow.exists("absent"), shadow.exists("..")) == (b"image", 91, 18)
    (daemon.spool / "key").write_text("no key")
    user.ckpt("status")
    eventually(lambda: daemon.events("keys-not-reloaded"))


def facts_of_a_bad_day(client, server, folder):
    make_tree(folder, {f"former/{SUBMIT}/{OWNER}/{NAME}": "old", "former/TransferLog": ""})
    shadow = Shadow(own_host())
    flags = ["--log-level", "debug", "--max-stores", 1, "--condor", shadow.host]
    with Daemon(server, folder / "spool", *flags) as daemon, Tap(daemon) as tap:
        token = daemon.admin("token", "alice")
        user = User([client], folder / "alice", [tap.address], token)
        facts = {*make_a_suspect(daemon, user), *make_a_queue(daemon, token)}
        make_damage(daemon, user)
        make_trouble_for_the_doors(daemon, user, shadow)
        facts |= daemon.last_facts() | tap.facts | user.facts
    report = daemon.admin("check", "--json", status=7)
    facts.update(shape("ckptserver check: JSON", json.loads(report)))
    report = daemon.admin("import-condor", folder / "former", "--json")
    return facts | set(shape("ckptserver import-condor: JSON", json.loads(report)))


def facts_of_tls_and_expiry(client, server, folder):
    folder.mkdir()
    authority, certificate = trustme.CA(), folder / "certificate"
    authority.cert_pem.write_to_path(folder / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    flags = ["--tls-cert", certificate, "--expire-finished", "0.2s", "--scrub-interval", "0.2s"]
    with Daemon(server, folder / "spool", *flags) as daemon:
        (folder / "token").write_text(daemon.admin("token", "alice"))
        files = {"CKPT_CA_FILE": "ca", "CKPT_TOKEN_FILE": "token"}
        user = User([client], folder, [f"ckpts://{daemon.address}"], None, files)
        assert user.json("store sim ca")["job"] == "alice/sim"
        assert user.ckpt("cat sim") == (folder / "ca").read_text()
        user.ckpt("status", env={"CKPT_CA_FILE": None}, status=1)
        local = {"CKPT_TOKEN_FILE": None, "CKPT_SERVER": daemon.address}
        assert user.json("status", env=local)["admin"]
        user.ckpt("finish sim")
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: all(map(daemon.events, ("reloaded", "expire", "scrub-completed"))))
        certificate.write_text("no certificate")
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: daemon.events("certificate-not-reloaded"))
        facts = daemon.last_facts()
    with Daemon(server, folder / "open", "--no-auth") as daemon:
        User([client], folder, [daemon.address], None).ckpt("ls")
        return facts | daemon.last_facts()


@pytest.mark.parametrize("scenario", [facts_of_a_bad_day, facts_of_tls_and_expiry])
def test_either_side_can_be_upgraded_first(release, tmp_path, scenario):
    released = scenario(release, release, tmp_path / "released")
    assert_kept(released, scenario(release, CHECKOUT, tmp_path / "new-server"))
    assert_kept(released, scenario(CHECKOUT, release, tmp_path / "new-client"))


def strings_in(version):
    package = version.run("python", "-P", "-c", "import ckptserver; print(ckptserver.__path__[0])")
    trees = (ast.parse(path.read_text()) for path in Path(package.strip()).rglob("*.py"))
    return {n.value for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant)}


def test_the_source_still_has_each_documented_event_cause_and_code(release):
    """A weaker check, for those that no scenario provokes, such as `internal-error`."""
    pages = (release.bin.parents[1] / "source/docs").rglob("*.md")
    manual = "\n".join(page.read_text() for page in pages)
    rows = "".join(re.findall(r"^\| (?:Event|Cause|Code) \|.*\n((?:\|.*\n)+)", manual, re.M))
    words = re.findall(r"`([\w-]+)`", " ".join(re.findall(r"^\|(.*?)\|", rows, re.M)))
    assert {"internal-error", "displaced", "stale-block"} <= set(words)
    assert_kept(strings_in(release).intersection(words), strings_in(CHECKOUT))
