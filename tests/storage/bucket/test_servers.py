"""Several servers on one bucket, as their clients see them."""

import subprocess
import sys
import urllib.error

import pytest

from ckptserver import CheckpointError, Client, Damaged, Finished, NoSpace, NotFound, Superseded
from ckptserver.cli.daemon.check import check
from ckptserver.cli.daemon.init import init
from ckptserver.model.errors import Unavailable
from ckptserver.model.names import Job
from tests.support.commands import assert_fails, run_daemon_command
from tests.support.servers import eventually
from tests.support.trees import MIB, contents, flip_bit, noise

FILES = {"big": noise(9 * MIB), "folder/small": b"small"}


def fetched(server):
    return server.metric("ckptserver_bucket_bytes_total", direction="restore")


def restored(server, target, job="sim", **how):
    server.client().restore(job, to=target, exact=True, **how)
    return contents(target)


def test_runs_marks_history_and_finishing_hold_across_servers(join, tree, target):
    server = join()
    a, b = server.client(), join().client()
    first = a.start("sim").number
    a.store("sim", [tree({"f": "1"})], run=first)
    second = b.start("sim")
    assert second.resume_from == 1
    with pytest.raises(Superseded):
        a.store("sim", [tree({"f": "late"})], run=first)
    assert [each.store("sim", [tree({"f": f})]).number for each, f in ((b, "2"), (a, "3"))] == [
        2,
        3,
    ]
    b.reject("sim", number=3)
    assert [(each.number, each.state) for each in a.list("sim")] == [(2, "good"), (3, "rejected")]
    assert a.restore("sim", to=target).number == 2
    b.finish("sim")
    with pytest.raises(Finished):
        a.start("sim")
    events = server.daemon.storage.history(Job("alice", "sim"))
    assert [each["run"] for each in events if each["event"] == "start"] == [1, 2]


def test_a_start_elsewhere_fences_an_upload_under_way(join):
    a, b = join().client(), join().client()
    with pytest.raises(Superseded), a.upload("sim") as upload, upload.open("f") as file:  # noqa: PT012
        file.write(noise(2 * MIB))
        b.start("sim")
    assert b.list("sim") == []


def test_a_client_goes_on_to_the_next_server_of_its_list(join, tree, target):
    a, b = join(), join()
    with Client(f"{a.address},{b.address}", token=a.token(), timeout=20) as client:
        client.store("sim", [tree({"f": "1"})])
        a.stop()
        assert client.store("sim", [tree({"f": "2"})]).number == 2
        with pytest.raises(NotFound):
            client.restore("other", to=target)


def test_only_a_cold_restore_reads_data_from_the_bucket(join, bucket, tree, tmp_path):
    a, b = join(), join()
    a.client().store("sim", [tree(FILES)])
    assert restored(b, tmp_path / "cold") == FILES
    assert fetched(b) == 9 * MIB + 5
    a.restart()
    read = []
    bucket.faults.around = lambda call, method, key, _: (read.append(key), call())[1]
    assert restored(a, tmp_path / "a") == restored(b, tmp_path / "b") == FILES
    assert "jobs/alice/sim" in read
    assert [key for key in read if str(key).startswith("data/")] == []


def test_data_goes_to_the_bucket_while_it_arrives(join, bucket):
    with join().client().upload("sim") as upload, upload.open("f") as file:
        file.write(noise(12 * MIB))
        eventually(lambda: bucket.names("data"))
        assert bucket.names("jobs") == []


def test_a_delta_through_another_server_sends_only_the_change(join, tree, target):
    a, b = join(), join()
    a.client().store("sim", [tree(FILES)])
    changed = FILES | {"big": noise(MIB, 1) + FILES["big"][MIB:]}
    assert b.client().store("sim", [tree(changed)]).bytes_transferred == MIB
    assert restored(a, target) == changed


def test_the_cache_keeps_what_was_used_last_within_its_bound(join, tree, tmp_path):
    server = join("--cache-size", "2.5MiB")
    for job in "abc":
        server.client().store(job, [tree({"f": noise(MIB, job)})])
        restored(server, tmp_path / f"again-{job}", "a")
    assert fetched(server) == 0
    assert restored(server, tmp_path / "b", "b") == {"f": noise(MIB, "b")}
    assert fetched(server) == MIB
    assert 2 * MIB < server.metric("ckptserver_cache_bytes") < 2.5 * MIB
    eventually(lambda: len(list(server.spool.glob("cache/*"))) == 2)


@pytest.mark.parametrize("warmed_by", ["store", "restore"])
@pytest.mark.parametrize("harm", ["flip", "delete", "manifest"])
def test_damage_in_the_cache_is_not_damage_to_the_checkpoint(join, tree, tmp_path, warmed_by, harm):
    files = {"f": noise(MIB)}
    (server := join()).client().store("sim", [tree(files)])
    if warmed_by == "restore":
        restored(server := join(), tmp_path / "first")
    [copy] = server.spool.glob("cache/*")
    if harm == "delete":
        (copy / "files/f").unlink()
    else:
        flip_bit(copy / ("files/f" if harm == "flip" else "manifest.jsonl"))
    assert restored(server, tmp_path / "second") == files
    assert [each.state for each in server.client().list("sim")] == ["good"]


@pytest.mark.parametrize("name", ["pack-00000000", "manifest-0000"])
@pytest.mark.parametrize("harm", ["altered", "short", "missing"])
def test_damage_in_the_bucket_is_found_and_fallen_back_from(join, bucket, tree, target, name, harm):
    a, b = join(), join()
    for text in ("first", "second"):
        a.client().store("sim", [tree({"f": text})])
    content = bucket.read(key := bucket.newest(name))
    if harm == "missing":
        bucket.store.delete([key])
    else:
        bucket.store.put(key, b"X" + content[1:] if harm == "altered" else content[:-2])
    assert restored(b, target) == {"f": b"first"}
    # The server that stored it has a sound copy, which must not clear the mark.
    assert [each.state for each in a.client().verify("sim")] == ["good", "damaged"]
    bucket.store.put(key, content)
    assert [each.state for each in b.client().verify("sim")] == ["good", "good"]


def test_an_unreadable_record_is_damage_until_it_is_repaired(join, bucket, tree, target, capsys):
    server = join("--collect-after", "0.1s")
    run = server.client().start("a b").number
    server.client().store("a b", [tree({"f": "1"})], run=run)
    [key] = bucket.names("jobs")
    bucket.store.put(key, b"rubbish")
    with pytest.raises(Damaged, match="check --repair"):
        restored(server, target, "a b")
    server.daemon.storage.collector.visit(key.removeprefix("jobs/"))
    server.stop()
    assert check(["--spool", str(server.spool), "--remote", bucket.url, "--repair"]) == 0
    assert "(mended)" in capsys.readouterr().out
    other = join()
    assert restored(other, target, "a b") == {"f": b"1"}
    with pytest.raises(Superseded):
        other.client().store("a b", [tree({"f": "2"})], run=run)


def test_a_quota_counts_what_other_servers_stored_and_removed(join, tree, monkeypatch):
    a, b = (join("--quota", "3MiB").client() for _ in range(2))
    a.store("one", [tree({"f": noise(2 * MIB)})])
    with pytest.raises(NoSpace):
        b.store("two", [tree({"f": noise(2 * MIB)})])
    a.remove("one")
    b.store("two", [tree({"f": noise(2 * MIB)})])
    monkeypatch.setattr("ckptserver.service.space.SHARED_USAGE_SECONDS", 0)
    with pytest.raises(NoSpace):
        a.store("three", [tree({"f": noise(2 * MIB)})])


def test_parts_wait_through_a_restart_and_are_restored_elsewhere(join, tree, tmp_path):
    a, b = join(), join()

    def store(rank):
        return a.client().store("sim", [tree({"f": str(rank)})], label="s", part=(rank, 3)).number

    assert store(0) is None
    a.restart()
    assert [store(1), store(2)] == [None, 1]
    for name, server in {"a": a, "b": b}.items():
        parts = [restored(server, tmp_path / f"{name}{rank}", part=rank) for rank in range(3)]
        assert parts == [{"f": b"0"}, {"f": b"1"}, {"f": b"2"}]
    assert fetched(a) == 0
    assert [each.state for each in b.client().verify("sim")] == ["good"]


def test_parts_join_whatever_the_order_of_each_list(join, tree):
    servers = [join() for _ in range(3)]
    addresses, token = [each.address for each in servers], servers[0].token()

    def step(label):
        for rank in range(3):
            with Client(",".join(addresses[rank:] + addresses[:rank]), token=token) as client:
                client.jobs()  # leaves an idle connection to the first of the list
                yield client.store("sim", [tree({"f": label})], label=label, part=(rank, 3)).number

    assert list(step("a")) == [None, None, 1]
    assert [len(each.transfers()) for each in servers] == [1, 1, 1]
    servers[0].stop()
    assert list(step("b")) == [None, None, 2]


def test_an_outage_is_unavailable_and_ends_by_itself(join, bucket, tree, target):
    server = join("--collect-after", "1s")
    server.client().store("sim", [tree({"f": "1"})])
    bucket.faults.cut_off()
    eventually(lambda: server.daemon.storage.outage)
    client = server.client(timeout=0)
    for call in (
        lambda: client.store("sim", [tree({"f": "2"})]),
        lambda: client.restore("sim", to=target),
        lambda: client.restore("none", to=target),
        lambda: client.start("sim"),
        client.jobs,
    ):
        with pytest.raises(Unavailable, match="bucket"):
            call()
    with pytest.raises(urllib.error.HTTPError, match="503") as unhealthy:
        server.get("/healthz")
    unhealthy.value.close()
    assert server.metric("ckptserver_bucket_errors_total") > 0
    bucket.faults.mend()
    assert server.client().store("sim", [tree({"f": "2"})]).number == 2
    assert server.get("/healthz") == "ok\n"


def test_a_bucket_that_has_lost_its_store_does_not_say_none(join, bucket, tree, target):
    client = (server := join()).client(timeout=0)
    client.store("sim", [tree({"f": "1"})])
    bucket.empty()
    for call in (lambda: client.restore("sim", to=target), client.jobs):
        with pytest.raises(Unavailable, match="no longer holds"):
            call()
    with pytest.raises(CheckpointError, match="belongs to a store that is not in"):
        server.restart()


def test_a_spool_and_a_cache_are_never_taken_for_each_other(join, serve, bucket, tree):
    (plain := serve()).client().store("sim", [tree({"f": "1"})])
    plain.flags += ["--remote", bucket.url]
    with pytest.raises(CheckpointError, match="ckptserver move"):
        plain.restart()
    (cache := join()).flags.clear()
    with pytest.raises(CheckpointError, match="only a cache"):
        cache.restart()


def test_no_create_refuses_a_prefix_until_init_has_made_a_store(serve, bucket):
    (server := serve()).flags += ["--remote", bucket.url, "--no-create"]
    with pytest.raises(CheckpointError, match="holds no store"):
        server.restart()
    assert bucket.names() == []
    init(["--spool", str(server.spool), "--remote", bucket.url])
    server.start()
    assert bucket.names() == ["FORMAT"]


@pytest.mark.parametrize(
    ("key", "content", "words"),
    [
        ("FORMAT", b'{"format":3}', "has format 3.*upgrade"),
        ("FORMAT", b"someone else's", "not a ckptserver FORMAT"),
        ("jobs/alice/sim", b"", "no FORMAT object"),
    ],
)
def test_a_prefix_of_another_format_is_refused_and_left_alone(join, bucket, key, content, words):
    bucket.store.put(key, content)
    with pytest.raises(CheckpointError, match=words):
        join()
    assert bucket.names() == [key]


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_an_engine_that_ignores_a_condition_is_refused(join, bucket, header):
    def ignoring(call, method, key, options):
        if "etag" in options and (options["etag"] is None) == (header == "If-None-Match"):
            return bucket.store.put(key, options["content"])
        return call()

    bucket.faults.around = ignoring
    with pytest.raises(CheckpointError, match=f"ignored {header}"):
        join()
    assert bucket.names() == []


def test_an_endpoint_that_is_down_is_told_at_the_start(tmp_path, nowhere):
    flags = "--spool", tmp_path / "spool", "--remote", "s3://ckpt/site"
    result = run_daemon_command(*flags, env={"AWS_ENDPOINT_URL": f"http://{nowhere}"})
    assert_fails(result, 4, "s3://ckpt/site", "refused")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ACCESS_KEY_ID", "key\r"),
        ("AWS_SECRET_ACCESS_KEY", "secret "),
        ("AWS_REGION", "eu west"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:1"),
        ("AWS_CA_BUNDLE", "/dev/null/absent"),
    ],
)
def test_a_mistyped_variable_is_named(serve, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(CheckpointError, match=name):
        serve("--remote", "s3://ckpt")


@pytest.mark.parametrize("url", ["ckpt", "s3://", "s3://Ckpt", "s3://ckpt//a", "s3://ckpt/../a"])
def test_a_remote_that_is_no_bucket_is_refused(serve, url):
    with pytest.raises(CheckpointError, match="is not s3://BUCKET/PREFIX"):
        serve("--remote", url)


def test_only_remote_needs_the_s3_client(tmp_path):
    program = (
        "import sys; sys.modules['obstore'] = None\n"
        "from ckptserver.cli.daemon.main import main\n"
        "assert 'ckptserver.storage.bucket' not in sys.modules\n"
        "sys.exit(main())"
    )
    flags = ["--spool", tmp_path, "--remote", "s3://ckpt", "--listen", "127.0.0.1:0"]
    result = subprocess.run([sys.executable, "-c", program, *flags], capture_output=True, text=True)
    assert_fails(result, 1, "ckptserver[s3]")


def test_a_step_whose_commit_lost_its_reply_is_not_committed_again(join, bucket, tree, monkeypatch):
    def store_part(rank, label, **options):
        upload = f"{label}{rank}".ljust(32, "u")
        monkeypatch.setattr("ckptserver.client.operations._new_id", lambda: upload)
        files = tree({"f": upload * 4000})  # large enough for the client to wait for `ready`
        return server.client(**options).store("sim", files, label=label, part=(rank, 2)).number

    def lose_the_commit(call, method, key, rest):
        result = call()
        if method == "put" and key.startswith("jobs/") and b'"s2"' in bucket.read(key):
            bucket.faults.cut_off()
            return bucket.faults.around(call, method, key, rest)
        return result

    server = join()
    assert [store_part(0, "s1"), store_part(1, "s1"), store_part(0, "s2")] == [None, 1, None]
    bucket.faults.around = lose_the_commit
    with pytest.raises(CheckpointError):
        store_part(1, "s2", timeout=1)
    bucket.faults.mend()
    server.restart()
    assert [store_part(0, "s2"), store_part(1, "s2")] == [None, 2]
    assert [each.label for each in server.client().list("sim")] == ["s1", "s2"]
