"""The file system for ckpt:// URLs. pandas and PyTorch read through it in tests/system/training."""

import errno
import gc
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import trustme

from ckptserver import CheckpointError, Damaged, Denied, Invalid, Unavailable
from ckptserver.integrations.fsspec import hold
from tests.support.servers import eventually
from tests.support.trees import MIB, contents, flip_bit, noise

FILES = {"a.txt": b"one\ntwo\n", "sub/b.bin": noise(70_000), "sub/deep/é [1].bin": b""}
LATEST = "alice/sim/-/latest"


@pytest.fixture(autouse=True)
def _collected():
    """A file system that is left over would say goodbye during another test."""
    yield
    gc.collect(1)


def mount(server, **options):
    options = {"server": server.address, "token": server.token(), "timeout": 20} | options
    return fsspec.filesystem("ckpt", **options)


@pytest.fixture
def fs(server):
    return mount(server)


def names(listed):
    return [each.rpartition("/")[2] for each in listed]


@pytest.mark.parametrize("where", ["spool", pytest.param("fleet", marks=pytest.mark.lengthy)])
def test_files_are_listed_read_and_fetched(serve, tmp_path, tree, target, where):
    remote = ["--remote", f"file://{tmp_path}/bucket", "--key-file", tmp_path / "spool/key"]
    server = reader = serve(*remote * (where == "fleet"))
    server.client().store("sim", tree(FILES), pin="best")
    if where == "fleet":
        reader = serve(*remote)
    fs = fsspec.filesystem("ckpt", server=reader.address, token=server.token())
    url = f"ckpt://{reader.address}/alice/sim/-/best/a.txt"
    with fsspec.open(url, "rt", token=server.token()) as file:
        assert list(file) == ["one\n", "two\n"]
    assert fs.unstrip_protocol("alice/sim/-/best/a.txt") == url
    assert fs.ls(f"{LATEST}/", detail=False) == [f"{LATEST}/a.txt", f"{LATEST}/sub"]
    assert fs.glob("sim/-/1/**/*.bin") == [f"sim/-/1/{name}" for name in FILES if "bin" in name]
    assert [(names([top]), *rest) for top, *rest in fs.walk(f"{LATEST}/sub")] == [
        (["sub"], ["deep"], ["b.bin"]),
        (["deep"], [], ["é [1].bin"]),
    ]
    info = fs.info(f"{LATEST}/sub/b.bin")
    assert (info["type"], info["size"], info["number"]) == ("file", 70_000, 1)
    assert info["mtime"] == pytest.approx(
        (tmp_path / "source0/sub/b.bin").stat().st_mtime, abs=1e-3
    )
    for start, end in [(None, None), (5, 9), (-8, None), (9, 5), (69_999, 80_000), (0, -1)]:
        assert fs.cat_file(f"{LATEST}/sub/b.bin", start, end) == FILES["sub/b.bin"][start:end]
    fs.get(f"{LATEST}/", str(target), recursive=True)
    assert contents(target) == FILES


def test_above_the_checkpoints_are_owners_and_jobs(server, client, fs, tree):
    for job in ("sim", "sim", "alice/sweep/lr1", "alice/sweep"):
        client.store(job, tree({"f": os.urandom(4)}), pin="best")
    server.client("bob").store("secret", tree({"f": "x"}))
    client.reject("sim", number=1)
    assert fs.ls("", detail=False) == ["alice"]
    assert names(fs.ls("alice", detail=False)) == ["sim", "sweep"]
    assert names(fs.ls("alice/sweep", detail=False)) == ["-", "lr1"]
    assert names(fs.ls("alice/sim/-", detail=False)) == ["2", "best", "latest"]
    assert fs.glob("alice/*/-/best/f") == ["alice/sim/-/best/f", "alice/sweep/-/best/f"]
    assert fs.isfile("alice/sim/-/1/f")
    with pytest.raises(Denied):
        fs.exists("bob/secret/-/latest/f")


def test_a_colleague_reads_with_a_token_for_one_job(server, client, tree):
    for job in ("sim", "other"):
        client.store(job, tree(FILES))
    fs = mount(server, token=client.token(job="sim", read_only=True))
    assert fs.glob("*/*/-/latest/a.txt") == [f"{LATEST}/a.txt"]
    assert fs.cat(f"{LATEST}/a.txt") == FILES["a.txt"]
    with pytest.raises(Denied):
        fs.isdir("alice/other/-")


def test_what_is_not_there_does_not_exist(client, fs, tree):
    assert not fs.exists(f"{LATEST}/a.txt")
    client.start("sim")
    assert not fs.exists(LATEST)
    client.store("sim", tree(FILES))
    assert fs.exists(f"{LATEST}/a.txt")
    for path in ("latest/b", "latest/a.txt/b", "latest/../x", "2", "best", "no pin", "1:0", "1:x"):
        assert not fs.exists(f"alice/sim/-/{path}")
        with pytest.raises(FileNotFoundError):
            fs.open(f"alice/sim/-/{path}")
    with pytest.raises(FileNotFoundError, match="JOB/-/latest/FILE"):
        fs.open("alice/sim/a.txt")
    with pytest.raises(IsADirectoryError):
        fs.open(f"{LATEST}/sub")


@pytest.mark.parametrize("path", [f"{LATEST}/a", "alice/sim/-", "alice"])
def test_an_outage_never_reads_as_absence(server, nowhere, target, path):
    fs = fsspec.filesystem("ckpt", server=nowhere, timeout=0)
    for call in (
        fs.exists,
        fs.lexists,
        fs.isdir,
        fs.isfile,
        fs.ls,
        fs.glob,
        fs.find,
        fs.du,
        fs.open,
    ):
        with pytest.raises(Unavailable):
            call(path)
    for action in (
        lambda: list(fs.walk(path)),
        lambda: fs.glob(f"{path}/*"),
        lambda: fs.get(path, str(target), recursive=True),
        lambda: "b" in fs.get_mapper(path),
        lambda: fs.get_mapper(path).get("b"),
    ):
        with pytest.raises(Unavailable):
            action()


def test_damage_never_reads_as_absence_or_as_data(server, client, tree):
    client.store("sim", tree({"f": "old"}))
    client.store("sim", tree({"f": "new"}), pin="best")
    flip_bit(max(server.job_folder("alice/sim").rglob("f")))
    fs = mount(server, on_warning=(warnings := []).append)
    with pytest.raises(Damaged):
        fs.cat(f"{LATEST}/f")
    fs.invalidate_cache()
    assert fs.cat(f"{LATEST}/f") == b"old"
    assert warnings == ["checkpoint 2 of alice/sim is damaged, so latest is checkpoint 1"]
    for name in ("best", "2"):
        with pytest.raises(Damaged):
            fs.exists(f"alice/sim/-/{name}/f")


def test_a_range_moves_only_its_block_and_is_no_resume(server, client, fs, tree):
    client.store("sim", tree({"big": (data := noise(4 * MIB))}), pin="best")
    client.store("sim", tree({"big": "newer"}))
    client.start("sim")
    assert fs.cat_file("sim/-/best/big", 2 * MIB + 5, 2 * MIB + 50) == data[2 * MIB :][5:50]
    fs.invalidate_cache()
    read = server.transfers(3)[-1]
    assert (read["kind"], read["bytes"], read["browse"]) == ("S S", MIB, "1")
    assert client.history("sim")[-1].resumed_from == 2


def test_one_file_system_keeps_to_one_checkpoint_through_pruning(serve, tree):
    server = serve("--keep", "1")
    client, fs = server.client(), mount(server)
    client.store("sim", tree({"a": "1", "b": (data := noise(2 * MIB))}))
    assert fs.cat(f"{LATEST}/a") == b"1"
    client.store("sim", tree({"a": "2", "b": "2"}))
    with fs.open(f"{LATEST}/b") as file:
        assert file.read(5) == data[:5]
        assert mount(server).cat(f"{LATEST}/b") == b"2"
        fs.invalidate_cache()
        assert fs.cat(f"{LATEST}/a") == b"2"
        assert file.read() == data[5:]


@pytest.mark.lengthy
def test_an_unused_checkpoint_is_let_go_and_its_loss_is_an_error(serve, tree, monkeypatch):
    monkeypatch.setattr(hold, "_LINGER_SECONDS", 0.02)
    server = serve("--keep", "1")
    client, fs = server.client(), mount(server)
    client.store("sim", tree({"a": "1"}))
    for _ in range(2):
        assert fs.cat(f"{LATEST}/a") == b"1"
        eventually(lambda: not len(server.daemon.service.transfers))
    copy = pickle.loads(pickle.dumps(fs))
    client.store("sim", tree({"a": "2"}))
    for each in (fs, copy):
        with pytest.raises(CheckpointError, match=r"checkpoint 1 .* pruned .* invalidate_cache"):
            each.cat(f"{LATEST}/a")


@pytest.mark.lengthy
def test_a_walk_over_many_jobs_holds_few_and_a_dropped_file_system_none(server, client, tree):
    for index in range(7):
        client.store(f"job{index}", tree({"f": "x"}))
    fs, transfers = mount(server), server.daemon.service.transfers
    assert len(fs.cat("alice/*/-/latest/f")) == 7
    eventually(lambda: len(transfers) == 4)
    del fs
    eventually(lambda: not len(transfers), seconds=5)
    assert {each["kind"] for each in server.transfers()} == {"R S", "S S"}


def test_parts_make_one_tree_and_each_can_be_named(client, fs, tree):
    for part in range(3):
        files = {f"shards/{part}": noise(MIB + 9, part), "same": "s", "rng": str(part)}
        client.store("sim", tree(files), part=(part, 3), label="step")
    shards = fs.ls(f"{LATEST}/shards", detail=False)
    with ThreadPoolExecutor(3) as threads:
        assert [*threads.map(fs.cat, shards)] == [noise(MIB + 9, part) for part in range(3)]
    assert fs.cat(f"{LATEST}/same") == b"s"
    with pytest.raises(Invalid, match=r"parts 0 and 1 differ .* /-/1:0/"):
        fs.cat(f"{LATEST}/rng")
    assert fs.cat(f"{LATEST}:2/rng") == b"2"
    assert names(fs.find(f"{LATEST}:1")) == ["rng", "same", "1"]
    assert not fs.exists(f"{LATEST}:3")


def test_links_are_followed_inside_the_checkpoint_only(client, fs, tree, tmp_path):
    source = tree({"step/model": "m"})
    links = {"last": "step/model", "step/up": "..", "loop": "loop", "out": "../source0/step/model"}
    for name, leads_to in (links | {"absolute": f"{source}/step/model"}).items():
        os.symlink(leads_to, f"{source}/{name}")
    client.store("sim", source)
    assert fs.cat(f"{LATEST}/last") == fs.cat(f"{LATEST}/step/up/step/model") == b"m"
    assert names(fs.find(LATEST)) == ["last", "model"]
    assert not any(fs.exists(f"{LATEST}/{name}") for name in ("loop", "out", "absolute"))


def test_nothing_can_be_changed(client, fs, tree):
    client.store("sim", source := tree(FILES))
    for change in (fs.rm, fs.mkdir, fs.touch, lambda path: fs.put(source, path, recursive=True)):
        with pytest.raises(OSError, match="read-only") as refusal:
            change(f"{LATEST}/a.txt")
        assert refusal.value.errno == errno.EROFS


@pytest.mark.lengthy
def test_ckpts_uses_tls_and_a_url_needs_no_server(serve, tree, tmp_path, monkeypatch):
    (ca := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert")
    server = serve("--tls-cert", tmp_path / "cert")
    server.client(None).store("alice/sim", tree(FILES))
    for name, value in (server.env() | {"CKPT_CA_FILE": str(tmp_path / "ca")}).items():
        monkeypatch.setenv(name, value)
    for host in (server.address, ""):
        with fsspec.open(f"ckpts://{host}/sim/-/latest/a.txt") as file:
            assert file.read() == FILES["a.txt"]
    with pytest.raises(CheckpointError, match="needs TLS"):
        fsspec.open(f"ckpt://{server.address}/sim/-/latest/a.txt").open()


PROGRAM = """
import os, sys, ckptserver
assert "fsspec" not in sys.modules
import fsspec
fs = fsspec.filesystem("ckpt")
left_open = fs.open("sim/-/latest/a.txt")
if not os.fork():
    sys.exit(fs.cat("sim/-/latest/a.txt") != b"one\\ntwo\\n")
assert os.wait()[1] == 0
assert left_open.readline() == b"one\\n"
"""


@pytest.mark.lengthy
def test_a_program_may_fork_and_exit_with_files_open(server, client, tree):
    client.store("sim", tree(FILES))
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PROGRAM]
    done = subprocess.run(command, env=os.environ | server.env(), capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    assert [each["kind"] for each in server.transfers(3)] == ["R S", "S S", "S S"]
