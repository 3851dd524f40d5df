"""Which closes --watch-closed takes for saves, and what their checkpoints then hold."""

import sys

import pytest

from tests.support.programs import Runs, ends_with, hear_line
from tests.support.servers import eventually

pytestmark = pytest.mark.slow

WATCH = "--watch-closed", "*.rst"
PRELUDE = """
import os, signal, sys, time
def save(name, text, mode="w", seconds=0):
    with open(name, mode) as file:
        file.write(text)
        file.flush()
        time.sleep(seconds)
def wait(name):
    while not os.path.exists(os.environ["OUTSIDE"] + "/" + name):
        time.sleep(0.02)
def half(name="a.rst"):
    file = open(name, "w")
    file.write("half, but longer than the whole")
    file.flush()
    time.sleep(0.5)
    return file
"""


def python(runs, text):
    """A command for the script."""
    file = runs.root / f"program{len(list(runs.root.glob('*.py')))}.py"
    file.write_text(PRELUDE + text)
    return f"{sys.executable} -S {file}"


def checkpoint(runs, job):
    """The files of the next that is stored."""
    for line in job.stderr:
        if "stored checkpoint" in line:
            return runs.stored(number=int(line.split("checkpoint ")[1].split()[0]))
    raise AssertionError("nothing was stored")


@pytest.fixture
def keeping(serve, tmp_path):
    with Runs(serve("--keep", 1000), tmp_path) as runs:
        yield runs


def all_stored(runs):
    return [runs.stored(number=number) for number in runs.numbers()]


DEATHS = {
    "killed": "file = half(); os.kill(os.getpid(), 9)",
    "abort": "file = half(); file.close(); os.abort()",
    "exit 1 after closing": "half().close(); time.sleep(0.2); sys.exit(1)",
    "slow to become a zombie": "big = b'x' * (300 << 20); file = half(); os.kill(os.getpid(), 15)",
    "a fork has the descriptor": """
file = half()
if not os.fork():
    time.sleep(0.5)
    os.kill(os.getpid(), 9)
file.close()
os.wait()
time.sleep(1.5)
""",
    "another rank has it open": """
if not os.fork():
    file = half()
    time.sleep(2)
    os.kill(os.getpid(), 9)
time.sleep(0.3)
save("a.rst", "my share", "a")
os.wait()
""",
    "the first of two pieces": """
if not os.fork():
    file = half()
    os._exit(1)
os.wait()
save("a.rst", "the end", "a", 0.2)
time.sleep(1.5)
""",
}


@pytest.mark.parametrize("how", [*DEATHS, "the shell has it open"])
def test_a_close_by_a_death_is_no_save_though_the_launcher_lives_on(keeping, how):
    runs, redirected = keeping, "sh -c 'echo half, but longer; sleep 0.5; kill -9 $$' > a.rst"
    dying = python(runs, DEATHS[how]) if how in DEATHS else redirected
    job = runs.start(
        f"ulimit -c 0; echo 1 > a.rst; await 1; {dying}; await 2; echo 3 > a.rst; idle", *WATCH
    )
    assert checkpoint(runs, job) == {"a.rst": "1\n"}
    runs.allow("1")
    hear_line(job, "a.rst was not stored")
    runs.allow("2")
    checkpoint(runs, job)
    assert all_stored(runs) == [{"a.rst": "1\n"}, {"a.rst": "3\n"}]


@pytest.mark.parametrize("status", [0, 85])
def test_a_writer_that_exits_well_with_the_file_open_has_saved(runs, status):
    job = runs.start(python(runs, f"file = half(); os._exit({status})") + "; idle", *WATCH)
    assert checkpoint(runs, job) == {"a.rst": "half, but longer than the whole"}


def test_a_helper_that_fails_at_every_save_does_not_stop_the_checkpoints(runs):
    saver = """
for step in range(100, 1000):
    with open("a.rst", "w") as file:
        helper = os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "9")
        time.sleep(0.2)
        file.write(str(step))
    os.kill(helper, 15)
    os.wait()
    time.sleep(0.3)
"""
    assert int(checkpoint(runs, runs.start(python(runs, saver), *WATCH))["a.rst"]) >= 100


def test_exit_85_with_a_torn_file_restarts_from_the_checkpoint(keeping):
    runs = keeping
    dying = python(runs, DEATHS["killed"])
    script = f'[ "$CKPT_RESUMED" ] && exit; echo 1 > a.rst; await 1; {dying}; exit 85'
    job = runs.start(script, *WATCH)
    checkpoint(runs, job)
    runs.allow("1")
    assert "a.rst may be half-written, so the last checkpoint stands" in ends_with(job, 0)
    assert all_stored(runs) == [{"a.rst": "1\n"}]


def test_a_close_with_nothing_written_is_no_save(keeping):
    runs = keeping
    nothing = ": >> a.rst; : > b.rst; sleep 2; : > a.rst; sleep 4"
    job = runs.start(f"echo 1 > a.rst; await 1; {nothing}; exit 3", *WATCH)
    checkpoint(runs, job)
    runs.allow("1")
    ends_with(job, 3)
    assert all_stored(runs) == [{"a.rst": "1\n"}]


def test_shrunk_saves_keep_the_last_full_one_on_a_server_that_keeps_one(serve, tmp_path):
    with Runs(serve("--keep", 1), tmp_path) as runs:
        sizes = [9, 5, 4, 3, 2]
        saver = f"for size in {sizes}: save('a.rst', 'x' * size, seconds=0.3); wait(str(size))"
        job = runs.start(python(runs, saver), *WATCH)
        for size in sizes:
            assert checkpoint(runs, job) == {"a.rst": "x" * size}
            assert len(runs.numbers()) <= 4
            runs.allow(str(size))
        ends_with(job, 0)
        assert [len(each["a.rst"]) for each in all_stored(runs)][-3:] == [9, 3, 2]


def test_a_sure_save_clears_the_doubtful_ones_away_even_in_a_later_run(serve, tmp_path):
    with Runs(serve("--keep", 1), tmp_path) as runs:
        first = (
            "save('a.rst', 'long', seconds=1); wait('1'); save('a.rst', 'x'); wait('2'); exit(3)"
        )
        job = runs.start("exec " + python(runs, first.replace("exit", "sys.exit")), *WATCH)
        for step in "12":
            checkpoint(runs, job)
            runs.allow(step)
        ends_with(job, 3)
        assert all_stored(runs) == [{"a.rst": "long"}, {"a.rst": "x"}]
        job = runs.start(python(runs, "save('a.rst', 'sure', seconds=1); wait('never')"), *WATCH)
        checkpoint(runs, job)
        assert all_stored(runs) == [{"a.rst": "sure"}]


# Each writes a step's number and a full stop. With it comes whether a.rst and b.rst must agree.
SAVERS = {
    "fast, and large": ("save('a.rst', 'x' * 5000000 + text); time.sleep(0.03)", False),
    "with no rest at all": ("save('a.rst', 'x' * 2000000 + text)", False),
    "a pair in turn": ("save('ab'[step % 2] + '.rst', text, seconds=0.02); time.sleep(0.1)", False),
    "a pair, one always open": (
        "before = files[-1]; files[-1] = open('ab'[step % 2] + '.rst', 'w'); "
        "before.write(text); before.close(); files[-1].write('x'); files[-1].flush(); "
        "time.sleep(0.2)",
        False,
    ),
    "two files, one after the other": (
        "save('a.rst', text); time.sleep(0.02); save('b.rst', text); time.sleep(0.3)",
        True,
    ),
    "two files at once": (
        "b = open('b.rst', 'w'); b.write('x'); b.flush(); save('a.rst', text); time.sleep(1.5); "
        "b.write(text); b.close(); time.sleep(0.3)",
        True,
    ),
    "emptied, then appended to twice": (
        "save('a.rst', ''); time.sleep(0.2); save('a.rst', 'x' * 99, 'a'); time.sleep(0.2); "
        "save('a.rst', text, 'a'); time.sleep(0.2)",
        False,
    ),
    "numbered, and the old deleted": (
        "save(f'{step}.rst', text); step > 100 and os.unlink(f'{step - 1}.rst'); time.sleep(0.2)",
        False,
    ),
    "renamed from a name that matches": (
        "save('new.rst', text, seconds=0.02); os.rename('new.rst', 'a.rst'); time.sleep(0.3)",
        False,
    ),
}


@pytest.mark.parametrize("how", SAVERS)
def test_each_way_of_saving_gets_whole_checkpoints(keeping, how):
    runs, (line, must_agree) = keeping, SAVERS[how]
    saver = f"files = [open('b.rst', 'w')] if 'files' in {line!r} else []\n"
    saver += f"for step in range(100, 10000): text = f'{{step}}.'; {line}"
    job = runs.start(python(runs, saver), *WATCH)
    for _ in range(4):
        checkpoint(runs, job)
    job.kill()
    for files in all_stored(runs):
        ends = {text[-4:] for text in files.values()}
        assert ends
        assert all(each.endswith(".") for each in ends), ends
        assert not must_agree or (len(files), len(ends)) == (2, 1), files


def test_logs_that_grow_the_whole_time_drop_no_checkpoint(keeping):
    runs = keeping
    logger = """
save("open.dump", "line\\n" * 1000000)
with open("open.dump", "a", buffering=1) as large, open("log", "w", buffering=1) as small:
    while True:
        large.write("line\\n")
        small.write("line\\n")
        save("reopened.ener", "line\\n", "a")
        time.sleep(0.0005)
"""
    saves = "for i in 1 2 3; do await go$i; echo $i > a.rst; done"
    job = runs.start(f"{python(runs, logger)} & {saves}; idle", *WATCH)
    eventually((runs.folder / "reopened.ener").exists, 60)
    for step in "123":
        runs.allow(f"go{step}")
        files = checkpoint(runs, job)
        assert files.pop("a.rst") == step + "\n"
        assert len(files) == 3
        assert {line for text in files.values() for line in text.splitlines()} == {"line"}


def test_a_rename_waits_for_the_file_that_is_written_in_place(keeping):
    runs = keeping
    saver = """
file = half()
save("new", "1"); os.rename("new", "index"); time.sleep(1)
file.write("."); file.close(); wait("never")
"""
    job = runs.start(python(runs, saver), *WATCH, "--watch", "index")
    assert checkpoint(runs, job) == {"a.rst": "half, but longer than the whole.", "index": "1"}


def test_a_folder_that_is_filled_in_place_is_the_save(runs):
    script = """[ "$CKPT_SAVED" ] && say "$CKPT_SAVED" && exit
        mkdir step-1; echo 1 > step-1/a; echo 1 > step-1/b; await 1; exit 85"""
    job = runs.start(script, "--watch-closed", "step-*")
    assert checkpoint(runs, job) == {"step-1/a": "1\n", "step-1/b": "1\n"}
    runs.allow("1")
    ends_with(job, 0)
    assert runs.said() == [f"{runs.folder}/step-1"]


def test_an_eviction_lets_the_save_that_is_under_way_finish(runs):
    saver = "file = half(); wait('1'); file.write('.'); file.close(); wait('never')"
    job = runs.start("exec " + python(runs, saver), *WATCH, "--deadline", "60s")
    eventually(lambda: (file := runs.folder / "a.rst").exists() and file.stat().st_size, 60)
    job.terminate()
    hear_line(job, "got SIGTERM")
    runs.allow("1")
    ends_with(job, 99)
    assert runs.stored() == {"a.rst": "half, but longer than the whole."}


MISSES = {
    "never closed": (
        "file = half()\nwhile True: file.write('x'); file.flush(); time.sleep(0.1)",
        "a.rst is written but not closed",
    ),
    "another name": ("save('a.rstrt', '1'); wait('never')", "--watch-closed *.rst does not match"),
    "a log that matches": (
        "file = half('log.rst')\nwhile True: save('a.rst', '1'); file.write('x'); time.sleep(0.2)",
        "log.rst matches --watch-closed and stays open",
    ),
    "no rest": (
        "files = [half()]\nwhile True: files.append(half()); files.pop(0).close(); time.sleep(0.1)",
        "a.rst is written but not closed",
    ),
}


@pytest.mark.parametrize("how", MISSES)
def test_saves_that_become_no_checkpoint_are_warned_of(runs, how):
    saver, words = MISSES[how]
    hear_line(runs.start(python(runs, saver), *WATCH, "--warn-after", "4s"), words)
