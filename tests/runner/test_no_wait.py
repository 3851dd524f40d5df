"""Commits that do not wait, and those that pin."""

import subprocess
import sys

import pytest

from tests.support.programs import ends_with, hear_line
from tests.support.servers import BIN

BIG = 9 << 20  # too large to be held in memory
lengthy = pytest.mark.lengthy


@pytest.fixture
def outage(runs, serve):
    """Starts a script, whose server is away from its first command on."""
    runs.server = serve("--keep", 9)
    runs.client = runs.server.client()

    def start(script, *flags, **how):
        process = runs.start(f"say up; await down; set -e\n{script}", *flags, **how)
        runs.hear("up")
        runs.server.stop()
        runs.allow("down")
        return process

    return start


def test_the_files_may_change_at_once_and_the_saves_commit_in_order(runs, outage):
    process = outage(f"""for n in 1 2; do
            yes $n | head -c {BIG} > big; echo $n > small; ckpt commit --no-wait --label step-$n
        done
        echo torn > big; rm small; say done; exit 3""")
    runs.hear("done")
    runs.server.start()
    ends_with(process, 3)
    assert [each.label for each in runs.client.list("sim")] == ["step-1", "step-2"]
    for n in (1, 2):
        assert runs.stored(number=n) == {"big": f"{n}\n" * (BIG // 2), "small": f"{n}\n"}


@lengthy
def test_a_pinned_save_outlasts_an_outage_and_later_saves(runs, outage):
    script = """echo best > state; ckpt commit --no-wait --pin best
        echo later > state; ckpt commit || say refused; await back
        echo last > state; ckpt commit"""
    process = outage(script, "--timeout", "0.2s", "--keep", "1")
    runs.hear("refused")
    runs.server.start()
    runs.allow("back")
    ends_with(process, 0)
    pinned, results = runs.client.list("sim")
    assert list(pinned.pins) == ["best"]
    assert runs.stored(number=pinned.number) == {"state": "best\n"}
    assert runs.stored(number=results.number) == {"state": "last\n"}


@lengthy
def test_the_next_commit_tells_of_a_failure_and_is_stored_itself(runs, outage):
    script = """echo 1 > state; ckpt commit --no-wait --label one; await failed
        echo 2 > state; ckpt commit --no-wait 2>> $OUTSIDE/said || say "status $?"; await back
        exit 3"""
    process = outage(script, "--timeout", "0.2s")
    hear_line(process, "a checkpoint was not stored (it is tried again")
    runs.allow("failed")
    runs.hear("status 4")
    assert "an earlier save (one) that did not wait was not stored" in runs.said()[1]
    runs.server.start()
    runs.allow("back")
    ends_with(process, 3)
    assert runs.stored() == {"state": "2\n"}


@lengthy
@pytest.mark.parametrize("status", [0, 85])
def test_a_job_whose_last_save_is_lost_has_not_finished(runs, serve, status):
    runs.server = serve("--quota", "1M")
    runs.client = runs.server.client()
    script = f"""echo 1 > state; ckpt commit
        head -c {BIG} /dev/urandom > state; ckpt commit --no-wait; rm state; exit {status}"""
    assert "has deleted" in runs.run(script, status=1)
    assert runs.states() != {"alice/sim": "finished"}
    assert runs.stored() == {"state": "1\n"}


@lengthy
def test_a_restart_gets_back_the_files_that_were_deleted_after_the_save(runs):
    script = f"""test -z "$CKPT_RESUMED" || exec test -s big
        yes | head -c {BIG} > big; touch other; ckpt commit --no-wait; rm big; exit 85"""
    runs.run(script)


@lengthy
def test_a_pin_that_is_refused_shows_in_the_exit_code(runs, tree):
    runs.client.store("sim", tree({"state": b"0"}))
    for index in range(32):
        runs.client.pin("sim", f"pin-{index}")
    said = runs.run("ckpt commit --no-wait --pin more && echo 1 > state", status=1)
    assert "an earlier save (more) that did not wait was not stored" in said
    assert runs.stored() == {"state": "1\n"}


@lengthy
def test_a_pin_that_finds_no_room_keeps_no_later_save_from_the_server(serve, tmp_path):
    script = """head -c 2000000 /dev/urandom > state; ckpt commit --no-wait --pin best
        echo small > state; ckpt commit; exit 3"""
    cramped = serve("--quota", "1MiB")
    command = "run", "sim", "--dir", tmp_path / "work", "--", "sh", "-c", script
    ran = cramped.ckpt(*command, env={"PATH": f"{BIN}:/usr/bin:/bin"})
    assert "an earlier save (best) that did not wait was not stored" in ran.stderr
    assert cramped.ckpt("cat", "sim", "state").stdout == "small\n"


@lengthy
def test_a_training_loop_never_waits_and_its_newest_save_is_stored(runs, outage):
    loop = f"""if True:
        import pathlib
        from ckptserver.runner.commit import commit_routinely
        for step in range(9):
            pathlib.Path(f"save-{{step}}").write_text(str(step) * {BIG})
            pathlib.Path(f"save-{{step - 1}}").unlink(missing_ok=True)
            commit_routinely(f"step-{{step}}", f"save-{{step}}")
        pathlib.Path("save-8").unlink()"""
    process = outage(
        '"$PYTHON" -c "$LOOP"; say done; exit 3', env={"PYTHON": sys.executable, "LOOP": loop}
    )
    runs.hear("done")
    runs.server.start()
    ends_with(process, 3)
    assert [each.label for each in runs.client.list("sim")] == ["step-0", "step-8"]
    assert runs.stored() == {"save-8": "8" * BIG}


@lengthy
@pytest.mark.parametrize(
    ("path", "module"),
    [
        ("checkpoint-9/trainer_state.json", "transformers"),
        ("logs/epoch=0-step=9.ckpt", "lightning"),
    ],
)
def test_the_alarm_names_a_frameworks_line(runs, path, module):
    script = f"mkdir $(dirname {path}); while :; do date +%N > {path}; sleep 0.05; done"
    hear_line(runs.start(script, "--warn-after", "0.5s"), f"ckptserver.integrations.{module}")


@pytest.mark.parametrize("module", ["lightning", "transformers"])
def test_a_missing_framework_is_named_with_its_extra(module):
    code = f"import sys; sys.modules['torch'] = None; import ckptserver.integrations.{module}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"pip install 'ckptserver[{module}]'" in result.stderr.splitlines()[-1]
