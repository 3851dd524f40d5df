"""What a program finds when it goes on from an image, and what its user sees of it."""

import os
import signal
import stat
import subprocess
import time
from contextlib import suppress

import pytest

from tests.support.carrying import PATIENCE, family
from tests.support.programs import is_alive
from tests.support.proxy import DOWN, UP, Proxy
from tests.support.servers import eventually
from tests.system.images.scripts import evict, python, says

pytestmark = pytest.mark.slow
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("os._exit(42)", 42, "exited 42"),
        ("os._exit(85)", 85, "exited 85"),
        ("os.kill(os.getpid(), signal.SIGTERM)", 143, "was killed (Terminated)"),
    ],
)
def test_a_failure_comes_through_and_leaves_the_image(start, root, client, ending, status, words):
    command = python(root, f"pause('go'); say('err', 2); {ending}")
    evict(start(*command))
    (root / "go").touch()
    with start(*command) as leg:
        leg.ends_with(status)
    assert words in leg.stderr
    assert "err" in leg.stderr.splitlines()
    assert leg.stdout == ""
    assert [each.number for each in client.list("job")] == [1]


@pytest.mark.parametrize("who", [{}, pytest.param({"user": 0, "group": 0}, marks=needs_root)])
def test_it_keeps_its_user_and_its_folder(start, root, client, as_user, who):
    facts = "say(os.getuid()); say(os.getcwd()); say(os.environ['CKPT_DIR'])"
    command = python(root, f"{facts}; pause('go'); {facts}")
    first = evict(start(*command, **who))
    (root / "go").touch()
    with start(*command, **who) as leg:
        leg.ends_with(0)
    user = str((as_user | who).get("user", os.getuid()))
    assert leg.stdout.split() == [user, "/run/ckpt-run/dir", "/run/ckpt-run/dir"]
    assert first.stdout == f"{leg.stdout}at go\n"
    results = client.list("job")[-1]
    assert (results.files, "ckpt-run.image" in results.meta) == (0, False)


@needs_root
def test_the_next_run_may_have_other_groups_and_a_setgid_folder(start, root):
    command = python(root, "pause('go'); say(os.getgid())")
    evict(start(*command))
    (root / "go").touch()
    (project := root / "project").mkdir()
    os.chown(project, -1, 7)
    project.chmod(0o2777)
    with start(*command, flags=["--dir", project / "work"], group=5, extra_groups=[6, 7]) as leg:
        leg.ends_with(0)
    assert leg.stdout == "5\n"
    assert (project / "work").stat().st_mode & stat.S_ISGID


def test_warnings_to_every_process_do_not_reach_it(start, root):
    command = python(
        root,
        "for number in (signal.SIGTERM, signal.SIGUSR1):\n"
        "    signal.signal(number, lambda *_: os._exit(70))\n"
        "worker = subprocess.Popen(['sleep', '1000'])\n"
        "pause('one'); pause('two')\n"
        "say(worker.poll()); worker.terminate(); say(worker.wait())",
    )
    for gate in ("one", "two"):
        with start(*command, flags=["--every", "0.1s"]) as leg:
            leg.wait_until(says(f"at {gate}"))
            runner, *others = family(leg.process.pid)
            for number in (signal.SIGCONT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
                for pid in others:
                    with suppress(ProcessLookupError):
                        os.kill(pid, number)
            count = len(leg.stored)
            leg.wait_until(lambda leg, count=count: len(leg.stored) > count + 1)
            os.kill(runner, signal.SIGTERM)
            leg.ends_with(99)
        (root / gate).touch()
    with start(*command) as leg:
        leg.ends_with(0)
    assert leg.stdout.split() == ["None", "-15"]


def test_an_orphan_is_carried_and_nothing_outlives_a_killed_run(start, root):
    orphan = f"(setsid sh -c 'until [ -e {root}/go ]; do sleep 0.1; done; echo on; sleep 999' &)"
    command = python(root, f"os.system({orphan!r}); pause('never')")
    evict(start(*command), "never")
    (root / "go").touch()
    with start(*command) as leg:
        leg.wait_until(says("on"))
        pids = family(leg.process.pid)
        leg.process.kill()
        eventually(lambda: not any(map(is_alive, pids)), PATIENCE)


@pytest.mark.parametrize("merged_first", [False, True])
def test_only_one_of_two_runs_may_merge_its_outputs(start, root, merged_first):
    command = python(root, "pause('go'); say('out'); say('err', 2)")
    merged = ["sh", "-c", 'exec "$@" 2>&1', "-"]
    with start(*command, before=merged if merged_first else []) as leg:
        leg.wait_until(says("at go"))
        leg.process.terminate()
        leg.ends_with(99)
    (root / "go").touch()
    with start(*command, before=[] if merged_first else merged) as leg:
        leg.ends_with(0)
    assert "out\nerr\n" in leg.stdout


@pytest.mark.parametrize("kind", ["file", "pipe"])
def test_stdin_goes_on_where_it_was(start, root, stack, kind):
    data = b"".join(b"%d\n" % number for number in range(100_000))
    command = python(
        root,
        "first = os.read(0, 1000); pause('go')\n"
        "open('copy', 'wb').write(first + sys.stdin.buffer.read())",
    )

    def stdin(name, content):
        (file := root / name).write_bytes(content)
        if kind == "file":
            return stack.enter_context(file.open())
        return stack.enter_context(subprocess.Popen(["cat", file], stdout=subprocess.PIPE)).stdout

    evict(start(*command, stdin=stdin("first", data)))
    (root / "go").touch()
    with start(*command, stdin=stdin("other", data[1:])) as leg:
        leg.ends_with(10)
    assert "this run's stdin is not the same" in leg.stderr
    with start(*command, stdin=stdin("second", data)) as leg:
        leg.ends_with(0)
    assert (leg.scratch / "work/copy").read_bytes() == data


def test_its_clock_does_not_go_back_on_a_host_that_has_just_booted(start, root):
    command = python(root, "then = time.monotonic(); pause('go'); say(time.monotonic() - then)")
    months_up = ["unshare", "--map-current-user", "--kill-child", "--time", "--monotonic=9000000"]
    with start(*command, before=months_up) as leg:
        leg.wait_until(says("at go"))
        os.kill(family(leg.process.pid)[1], signal.SIGTERM)
        leg.ends_with(99)
    (root / "go").touch()
    with start(*command) as leg:
        leg.ends_with(0)
    assert 0 < float(leg.stdout) < PATIENCE


def test_the_next_image_sends_little_though_memory_has_moved_in_it(start, root, server):
    command = python(
        root,
        "memory = mmap.mmap(-1, 120 << 20, mmap.MAP_PRIVATE)\n"
        "for at in range(0, len(memory), 1 << 20): memory[at : at + (1 << 20)] = noise(1 << 20)\n"
        "pause('one'); heap = [noise(1000) for _ in range(1001)]; pause('two')",
    )
    evict(start(*command), "one")
    (root / "one").touch()
    with Proxy(server) as proxy:
        evict(start(*command, env=server.env(via=proxy)), "two")
    assert proxy.passed[DOWN] > 120 << 20
    assert proxy.passed[UP] < proxy.passed[DOWN] / 4


@pytest.fixture
def small(root, engine):
    """Room for a file of 60 MiB and an image, for which DMTCP wants more."""
    size = "size=200m" if engine == "dmtcp" else "size=130m"
    (folder := root / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", size, "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@needs_root
def test_with_no_room_for_a_copy_it_waits_for_the_store(start, root, small):
    command = python(
        root,
        "file, count = os.open('big', os.O_RDWR | os.O_CREAT), 0\n"
        "for _ in range(60): os.write(file, noise(1 << 20))  # so that the image stays small\n"
        "os.pwrite(file, b'%20d' % count, 50 << 20); say('full')\n"
        "while not (gates / 'go').exists():\n"
        "    assert int(os.pread(file, 20, 50 << 20)) == count\n"
        "    os.pwrite(file, b'%20d' % (count := count + 1), 50 << 20); time.sleep(0.001)",
    )
    with start(*command, flags=["--dir", small / "work", "--every", "0.1s"]) as leg:
        leg.wait_until(lambda leg: "has no room for a copy" in leg.stderr)
        count = len(leg.stored)
        leg.wait_until(lambda leg: len(leg.stored) > count + 2)
        leg.process.terminate()
        leg.ends_with(99)
    assert "not stored" not in leg.stderr.partition("has no room")[2]
    with start(*command, flags=["--every", "0.1s"]) as leg:
        leg.wait_until(lambda leg: len(leg.stored) > 1)
        (root / "go").touch()
        leg.ends_with(0)


def test_it_can_run_in_another_folder_than_its_files(start, root):
    command = python(root, "file = open(sys.argv[2], 'w'); pause('go'); file.write(os.getcwd())")
    evict(start(*command, f"{root}/node0/work/out", flags=["--cwd", root]))
    (root / "go").touch()
    with start(*command, f"{root}/node1/work/out", flags=["--cwd", root]) as leg:
        leg.ends_with(0)
    assert (leg.scratch / "work/out").read_text() == str(root)
    assert "warning" not in leg.stderr


def test_named_pipes_and_hard_links_in_its_folder_are_carried(start, root):
    command = python(
        root,
        "os.mkfifo('pipe'); pipe = os.open('pipe', os.O_RDWR); os.write(pipe, b'one ')\n"
        "file = os.open('file', os.O_RDWR | os.O_CREAT); os.link('file', 'link'); pause('go')\n"
        "os.write(os.open('pipe', os.O_WRONLY), b'two'); os.write(file, os.read(pipe, 9))\n"
        "say(open('link').read()); os.unlink('pipe')",
    )
    assert "warning" not in evict(start(*command)).stderr
    (root / "go").touch()
    with start(*command) as leg:
        leg.ends_with(0)
    assert leg.stdout == "one two\n"


def test_it_goes_on_through_a_folder_of_inputs_where_it_was(start, root):
    (inputs := root / "inputs").mkdir()
    for number in range(3000):  # more than the C library reads at once
        (inputs / str(number)).touch()
    command = python(
        root,
        "listing = os.scandir(gates / 'inputs'); next(listing); pause('go')\n"
        "say(1 + len(list(listing)))",
    )
    evict(start(*command))
    (root / "go").touch()
    with start(*command) as leg:
        leg.ends_with(0)
    assert leg.stdout == "3000\n"


def test_a_script_can_open_its_pipes_by_name(start, root):
    script = (
        "exec 3> >(cat); while read -r word; do echo $word >/dev/fd/3; done < <(\n"
        f"  echo at go; until [ -e {root}/go ]; do sleep 0.1; done\n"
        "  echo on | sed -n p /dev/stdin)\n"
        "exec 3>&-; sleep 1"
    )
    evict(start("bash", "-ec", script))
    (root / "go").touch()
    with start("bash", "-ec", script) as leg:
        leg.ends_with(0)
    assert leg.stdout == "on\n"


def test_files_with_no_name_or_in_shared_memory_are_carried(start, root):
    command = python(
        root,
        "os.mkdir('gone'); file = os.open('gone/file', os.O_RDWR | os.O_CREAT)\n"
        "os.write(file, b'one '); os.unlink('gone/file'); os.rmdir('gone')\n"
        "pathlib.Path('/dev/shm/file').write_text('two'); pause('go')\n"
        "say(os.pread(file, 9, 0).decode() + open('/dev/shm/file').read())",
    )
    evict(start(*command))
    (root / "go").touch()
    with start(*command) as leg:
        leg.ends_with(0)
    assert leg.stdout == "one two\n"
    assert not os.listdir(leg.scratch / "work")


@pytest.mark.parametrize("engine", ["criu"], indirect=True)
def test_an_open_file_that_is_left_with_another_name_is_carried(start, root):
    command = python(
        root,
        "file = os.open('old', os.O_RDWR | os.O_CREAT); os.link('old', 'new'); os.unlink('old')\n"
        "pause('go'); os.write(file, b'data'); say(open('new').read())",
    )
    with start(*command, flags=["--every", "0.2s"]) as leg:
        leg.wait_until(lambda leg: says("at go")(leg) and len(leg.stored) > 1)
        leg.process.terminate()
        leg.ends_with(99)
    (root / "go").touch()
    with start(*command) as leg:
        leg.ends_with(0)
    assert leg.stdout == "data\n"
    assert os.listdir(leg.scratch / "work") == ["new"]


def test_an_eviction_may_end_the_other_ends_of_its_pipes(start, root):
    """Both go a moment before `ckpt run` is warned."""
    (fed, feed), (printed, output) = os.pipe(), os.pipe()
    command = python(
        root,
        "import threading; first = os.read(0, 9); say('at go', 2)\n"
        "def chatter():\n"
        "    while True: say('.'); time.sleep(0.001)\n"
        "signal.signal(signal.SIGPIPE, signal.SIG_DFL)\n"
        "threading.Thread(target=chatter, daemon=True).start()\n"
        "pathlib.Path('copy').write_bytes(first + sys.stdin.buffer.read())",
    )
    os.write(feed, b"one ")
    before = ["bash", "-c", f'exec "$@" >&{output}', "-"]
    with start(*command, before=before, stdin=fed, pass_fds=[output]) as leg:
        leg.wait_until(lambda leg: "at go" in leg.stderr)
        for fd in (feed, printed, fed, output):
            os.close(fd)
        time.sleep(0.05)
        leg.process.terminate()
        leg.ends_with(99)
    assert leg.stored
    with start(*command, before=["sh", "-c", 'echo one two | "$@"', "-"]) as leg:
        leg.ends_with(0)
    assert leg.resumed_from
    assert (leg.scratch / "work/copy").read_text() == "one two\n"


def test_a_stream_may_not_go_on_past_the_end_that_it_has_seen(start, root):
    command = python(root, "sys.stdin.read(); pause('go')")
    evict(start(*command, before=["bash", "-c", 'exec "$@" < <(echo 1)', "-"]))
    (root / "go").touch()
    with start(*command, before=["sh", "-c", 'seq 2 | "$@"', "-"]) as leg:
        leg.ends_with(10)
    with start(*command, before=["sh", "-c", 'seq 1 | "$@"', "-"]) as leg:
        leg.ends_with(0)


@pytest.mark.parametrize("engine", ["criu"], indirect=True)  # DMTCP's helpers have ended lately
@pytest.mark.parametrize(
    ("code", "to_all", "status"),
    [
        ("pause('go')", False, 0),
        ("pause('go')", True, 0),
        ("signal.pthread_sigmask(0, [15]); pause('go'); signal.sigwait([15])", True, 99),
    ],
)
def test_an_exit_0_after_a_warning_finishes_unless_it_was_heard(start, root, code, to_all, status):
    with start(*python(root, code)) as leg:
        leg.wait_until(says("at go"))
        runner, *others = family(leg.process.pid)
        program = next(pid for pid in others if os.getsid(pid) == pid)
        os.kill(runner, signal.SIGSTOP)
        for pid in (runner, *(others if to_all else ())):
            os.kill(pid, signal.SIGTERM)
        (root / "go").touch()
        eventually(lambda: not is_alive(program), PATIENCE)
        os.kill(runner, signal.SIGCONT)
        leg.ends_with(status)
    assert ("has finished" in leg.stderr) == (status == 0)
