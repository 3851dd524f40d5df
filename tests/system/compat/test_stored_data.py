"""What the release's daemon wrote, in a spool or in a bucket, opens whole under the checkout's."""

import json

import pytest
from xxhash import xxh3_128_digest

from tests.support.servers import eventually
from tests.support.shadow import TMP, Shadow, own_host
from tests.support.trees import MIB, contents, make_tree, noise, snapshot
from tests.support.wire import DATA, HELD, Peer, frame
from tests.system.compat.facts import assert_kept
from tests.system.compat.users import User, make_state
from tests.system.compat.versions import CHECKOUT, Daemon

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

BLOCKS = [noise(MIB, seed) for seed in range(10)]
CONDOR_JOB = "alice@ap_1.0_1798174396"


def leaves(value, where=""):
    if isinstance(value, list):
        yield f"{where} has {len(value)} items"
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, each in value.items():
            yield from leaves(each, f"{where}.{key}")
    else:
        yield f"{where} = {value!r}"


def listings(user):
    """Every value that the server tells of the jobs."""
    told = {"ls": user.json("ls"), "owners": user.json("status --owners")["owners"]}
    for owner in told["owners"]:
        # The first release's `bytes` left out what else the quota counts, which was wrong.
        assert owner["bytes"] >= owner.get("stored_bytes", 0)
        owner["bytes"] = owner.pop("stored_bytes", owner["bytes"])
    told["store"] = user.json("status")["store"]
    for job in ("sim", "done", "mpi", CONDOR_JOB):
        told[job] = {command: user.json(f"{command} {job}") for command in ("ls", "history")}
    return set(leaves(told))


def begin_upload(peer, token):
    assert peer.log_in(token)["type"] == "welcome"
    ready = peer.begin_store("broken", upload="an-upload-that-broke-off")
    assert ready["type"] == "ready"
    return ready


def break_off_an_upload(daemon, token):
    with Peer(daemon) as peer:
        begin_upload(peer, token)
        peer.send_file("data", b"".join(BLOCKS[:-1]), size=len(BLOCKS) * MIB)
        while not peer.receive(skip=()).get("written"):
            pass
    eventually(lambda: daemon.events("store")[-1]["job"] == "alice/broken")


def resume_the_upload(daemon, token):
    with Peer(daemon) as peer:
        assert begin_upload(peer, token)["held"] == 1
        listed = b""
        while (received := peer.frame())[0] == DATA:
            listed += received[1]
        digests = "".join(json.loads(line)["digests"] for line in listed.splitlines())
        assert digests.startswith(xxh3_128_digest(BLOCKS[0]).hex())
        peer.send_file("data", b"", size=len(BLOCKS) * MIB)
        for block in BLOCKS:
            held = (digest := xxh3_128_digest(block)).hex() in digests
            peer.socket.sendall(frame(HELD, b"", MIB, digest) if held else frame(DATA, block))
        assert peer.call("commit", files=1, bytes=len(BLOCKS) * MIB).get("number") == 1


def fill(user, shadow):
    make_state(user.folder / "state")
    make_tree(user.folder, {"rank0": "zero", "rank1": "one", "slot1/a": "retained"})
    user.ckpt("start sim --key first")
    user.ckpt("store sim state/. --label one --meta k=v --require arch")
    user.ckpt("start sim --key second")
    user.ckpt("store sim rank0")
    user.ckpt("reject sim --number 2")
    user.ckpt("run done --dir done -- sh -c", "echo 42 > result")
    user.ckpt("store removed rank0")
    user.ckpt("rm removed")
    for rank, label in ((0, "whole"), (1, "whole"), (0, "waiting")):
        user.ckpt(f"store mpi rank{rank} --part {rank}/2 --label {label}")
    user.transfer("slot1", f"ckpt://{user.addresses[0]}/alice/{CONDOR_JOB}/0000", ["a"], "-upload")
    shadow.checkpoint(b"renamed")
    shadow.store(TMP, b"awaits its rename")


def read_back(user, shadow):
    assert user.json("restore sim --to back")["number"] == 1
    assert snapshot(user.folder / "back") == snapshot(user.folder / "state")
    assert user.ckpt("cat sim --number 2") == "zero"
    assert user.ckpt("start sim --key second") == "2\n"
    user.ckpt("store sim rank0 --run 1", status=8)
    stored = user.json("store sim state/.")
    assert (stored["number"], stored["bytes_transferred"]) == (3, 0)
    user.ckpt("start done", status=9)
    assert user.ckpt("cat done result") == "42\n"
    assert [user.ckpt(f"cat mpi --part {rank}") for rank in (0, 1)] == ["zero", "one"]
    user.ckpt("store removed rank0 --run 0", status=8)
    url = f"ckpt://{user.addresses[0]}/alice/{CONDOR_JOB}"
    for label in ("0001", "0002"):  # which would prune the first, were it not retained
        user.transfer("slot1", f"{url}/{label}", ["a"], "-upload")
    user.transfer("slot2", f"{url}/0000", ["a"])
    assert contents(user.folder / "slot2") == {"a": b"retained"}
    assert shadow.restore() == b"renamed"


@pytest.mark.parametrize("storage", ["spool", "bucket", "bucket from another spool"])
def test_an_upgrade_loses_nothing(release, tmp_path, request, storage):
    env = {} if storage == "spool" else request.getfixturevalue("new_bucket")()
    shadow, spool = Shadow(own_host()), tmp_path / "spool"
    with Daemon(release, spool, "--condor", shadow.host, env=env) as old:
        token, revoked = old.admin("token", "alice"), old.admin("token", "alice")
        old.admin("revoke", revoked)
        old.admin("key", "rotate")
        scoped = old.admin("token", "alice", "--job", "done", "--expires", "1d")
        user = User([release], tmp_path / "alice", [old.address], token)
        fill(user, shadow)
        break_off_an_upload(old, token)
        before = listings(user)

    flags = ["--condor", shadow.host, "--key-file", spool / "key"]
    if elsewhere := storage == "bucket from another spool":
        spool = tmp_path / "another"
    with Daemon(CHECKOUT, spool, *flags, env=env) as new:
        user = User([CHECKOUT], user.folder, [new.address], token)
        # Only the spool that took a waiting part knows its size.
        counted = (".ls.", ".owners.") if elsewhere else ()
        before = {each for each in before if not (each.startswith(counted) and ".bytes" in each)}
        assert_kept(before, listings(user))
        read_back(user, shadow)
        user.ckpt("ls", env={"CKPT_TOKEN": revoked}, status=5)
        user.ckpt("ls done", env={"CKPT_TOKEN": scoped})
        user.ckpt("ls sim", env={"CKPT_TOKEN": scoped}, status=5)
        if not elsewhere:
            assert user.json("store mpi rank1 --part 1/2 --label waiting")["number"] == 2
            assert user.ckpt("cat mpi --part 0 --label waiting") == "zero"
            assert (shadow.rename(), shadow.restore()) == (0, b"awaits its rename")
            resume_the_upload(new, token)
            user.ckpt("restore broken --to resumed")
            assert contents(user.folder / "resumed") == {"data": b"".join(BLOCKS)}
        new.stop()
        assert json.loads(new.admin("check", "--json"))["findings"] == []
