"""Real daemons on a shared folder that is unmounted, hangs, fills up or loses power.

It needs root, and a mount namespace of its own.
"""

import errno
import itertools
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from ckptserver import CheckpointError, NoSpace, Unavailable
from ckptserver.storage.bucket.objects.watch import IDLE_PAUSE
from tests.support.commands import assert_fails, program, run_daemon_command, running, succeeded
from tests.support.crash.volumes import Volume, run
from tests.support.fleet.folders import CephFS
from tests.support.servers import eventually
from tests.support.spools import get, put
from tests.support.trees import MIB, noise

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture
def volume(tmp_path, stack):
    return stack.enter_context(Volume(tmp_path, size=48 * MIB))


def assert_out(server, words):
    eventually(lambda: server.events("bucket-lost"), 120)
    assert words in server.events("bucket-lost")[-1]["error"]
    assert server.health()[0] == 503
    assert_fails(server.ckpt("ls", "none", "--timeout", "0s"), 4, words)


def assert_back(server):
    eventually(lambda: server.health()[0] == 200, 120)


@pytest.mark.parametrize("below", ["", "ckpt"], ids=["at the mount point", "below it"])
def test_an_unmounted_folder_is_an_outage_and_its_mount_point_stays_bare(volume, spawn, below):
    server = spawn("--remote", shared := volume.path / below)
    put(server.client(), "sim", b"1")
    eventually(lambda: not subprocess.run(["umount", "--quiet", volume.path]).returncode)
    for command in (["start", "new"], ["restore", "sim"], ["restore", "none"], ["ls"]):
        assert_fails(server.ckpt(*command, "--timeout", "0s", cwd=server.spool), 4, "mounted?")
    assert_out(server, "is the file system mounted?")
    server.stop()
    again = run_daemon_command("--spool", server.spool, "--remote", shared)
    assert_fails(again, 1, "mount its file system")
    assert os.listdir(volume.path) == []

    volume.mount()
    server.start()
    run("umount", "--lazy", volume.path)
    assert_out(server, "is the file system mounted?")
    volume.mount()
    assert_back(server)
    assert get(server.client(), "sim") == b"1"


def test_writes_that_hang_show_in_healthz_and_are_never_acknowledged(volume, spawn):
    server = spawn("--remote", volume.path)
    put(server.client(), "sim", b"1")
    with ThreadPoolExecutor() as threads, volume.frozen():
        storing = threads.submit(put, server.client(timeout=1), "sim", b"2")
        assert_out(server, "the file system does not answer")
        assert isinstance(storing.exception(120), Unavailable)
    assert_back(server)
    assert get(server.client(), "sim") in (b"1", b"2")


def test_an_idle_server_notices_that_its_mount_hangs(engine, join):
    if not isinstance(engine, CephFS):
        pytest.skip("only ceph-fuse can be stopped")
    server, other = join(), join()
    engine.clients[0].send_signal(signal.SIGSTOP)
    try:
        assert_out(server, "the file system does not answer")
    finally:
        engine.clients[0].send_signal(signal.SIGCONT)
    assert_back(server)
    put(server.client(), "sim", b"1")
    assert get(other.client(), "sim") == b"1"


def fill(folder):
    with open(folder / "filler", "ab", buffering=0) as file:
        for size in (MIB, 4096):
            with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):  # noqa: PT012
                while True:
                    file.write(bytes(size))
                    os.fsync(file.fileno())


def test_a_full_folder_is_no_space_and_can_be_emptied(volume, spawn):
    server = spawn("--remote", volume.path / "ckpt", "--collect-after", "2s")
    client, content = server.client(timeout=120), noise(10 * MIB)
    put(client, "old", content)
    put(client, "sim", b"1")
    fill(volume.path)
    for _ in range(3):
        with pytest.raises(NoSpace, match="No space left on device"):
            put(client, "sim", noise(5 * MIB))
    fill(volume.path)
    server.restart()
    assert get(client, "old") == content
    assert server.health()[0] == 200

    client.remove("old")
    eventually(lambda: shutil.disk_usage(volume.path).free > 8 * MIB, 120)
    put(client, "sim", content := noise(5 * MIB))
    assert get(client, "sim") == content
    assert sum(each.stat().st_size for each in volume.path.glob("ckpt/.*/reserve/*")) == MIB


def test_power_cuts_lose_nothing_that_was_acknowledged(volume, spawn):
    server, chance = spawn("--remote", volume.path, "--collect-after", "1s"), random.Random(1)
    steps, acknowledged = itertools.count(), {}

    def state(step):
        return b"%09d" % step + noise(50_000, step)

    def store(client, job):
        with suppress(CheckpointError):
            for step in steps:
                put(client, job, state(step))
                acknowledged[job] = step

    for cut in range(int(os.environ.get("CUTS", 5))):
        jobs = ["old", f"new{cut}"]
        with ThreadPoolExecutor() as threads:
            writers = [threads.submit(store, server.client(timeout=0), job) for job in jobs]
            try:
                eventually(lambda jobs=jobs: acknowledged.keys() >= set(jobs), 120)
                time.sleep(chance.uniform(0, 0.3))
            finally:
                volume.cut_power(lambda: None)
                server.stop()
        for writer in writers:
            writer.result()
        volume.unmount()
        volume.mount()
        shutil.rmtree(server.spool)
        server.start()
        for job, step in acknowledged.items():
            found = get(server.client(), job)
            assert int(found[:9]) >= step
            assert found == state(int(found[:9]))


def test_an_idle_server_makes_few_calls(tmp_path, spawn):
    server = spawn("--remote", shared := tmp_path / "shared")
    put(server.client(), "sim", b"1")
    trace = tmp_path / "trace"
    command = [program("strace"), "-f", "-y", "-ttt", "-o", trace, "-p", str(server.process.pid)]

    def probes():
        """When each burst of calls on the folder began, and when each call was made."""
        lines = trace.read_text().splitlines() if trace.exists() else []
        times = [float(line.split()[1]) for line in lines if str(shared) in line]
        pairs = itertools.pairwise(times)
        return [each for last, each in pairs if each - last > IDLE_PAUSE / 2], times

    with running(command):
        eventually(lambda: time.sleep(1) or len(probes()[0]) >= 2, 300)
    (first, second, *_), times = probes()
    count = sum(first <= each < second for each in times)
    print(f"an idle server made {count} calls in {second - first:.0f} seconds")
    assert count <= 40


def test_one_of_the_servers_sweeps_and_takes_away_what_a_killed_one_left(tmp_path, spawn):
    flags = "--remote", (shared := tmp_path / "shared"), "--collect-after", "1s"
    victim, other = spawn(*flags), spawn(*flags)
    with suppress(Unavailable), victim.client(timeout=0).upload("sim") as upload:
        with upload.open("f") as file:
            while not list(shared.glob("data/*/*/*/pack-*")):
                file.write(noise(4 * MIB))
        victim.stop()
    (shared / "data/bob/sim/id").mkdir(parents=True)
    (shared / "data/bob/sim/id/.tmp-1").touch()
    eventually(lambda: not [*shared.glob("data/*"), *shared.glob("servers/*")], 120)
    assert list(shared.glob(".ckptserver/turns/collecting-*"))
    assert other.health()[0] == 200


def test_a_mount_of_an_unknown_kind_and_a_read_only_one_are_refused(tmp_path, volume, stack):
    def refusal(folder):
        return run_daemon_command("--spool", tmp_path / "spool", "--remote", folder)

    (view := tmp_path / "a view").mkdir()
    (real := tmp_path / "real").mkdir()
    run(program("bindfs"), real, view)
    stack.callback(run, "umount", view)
    assert_fails(refusal(view), 1, "of the type fuse")
    assert os.listdir(real) == []
    run("mount", "-o", "remount,ro", volume.path)
    assert_fails(refusal(volume.path), 1, "`ro`", "mount it with `rw`")


def test_the_subcommands_need_no_s3_client(tmp_path, spawn):
    def ckptserver(*arguments):
        without = "import sys; sys.modules['obstore'] = None\n"
        main = "from ckptserver.cli.daemon.main import main; sys.exit(main())"
        command = [sys.executable, "-c", without + main, *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    remote = "--remote", f"file://{tmp_path}/a%20b/"
    assert "holds its store" in succeeded(ckptserver("init", "--spool", tmp_path / "new", *remote))
    put((old := spawn()).client(), "sim", b"1")
    old.stop()
    assert "moved 1 checkpoint" in succeeded(ckptserver("move", "--spool", old.spool, *remote))
    check = "check", "--spool", tmp_path / "new", *remote
    assert re.search("1 checkpoint .* 0 problems", succeeded(ckptserver(*check)))

    shutil.rmtree(tmp_path / "a b/jobs/alice/sim#")
    assert ckptserver(*check).returncode == 7
    succeeded(ckptserver(*check, "--repair"))
    assert get(spawn("--remote", tmp_path / "a b").client(), "sim") == b"1"
