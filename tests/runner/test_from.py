"""`ckpt run --from`."""

import pytest

from tests.support.commands import succeeded
from tests.support.programs import Runs
from tests.support.sites import folder_fleet
from tests.support.spools import get, put

SHOW = 'say "$CKPT_RESUMED ${CKPT_SAVED##*/} $(cat state)"'


@pytest.mark.lengthy
def test_a_job_begins_from_a_finished_one_and_then_goes_its_own_way(runs, tmp_path):
    runs.run("echo 1 > state; ckpt commit --saved state", job="base", folder=tmp_path / "base")
    said = runs.run(f"{SHOW}; echo 2 > state; ckpt commit; exit 7", "--from", "base", status=7)
    assert "begins from a copy of checkpoint 2 of alice/base" in said
    assert "warning" not in said
    runs.client.remove("base")
    runs.run(SHOW, "--from", "base", folder=tmp_path / "elsewhere")
    assert runs.said() == ["1 state 1", "2 state 2"]
    assert [run.resumed_from for run in runs.client.history("sim")] == [1, 2]


def test_a_missing_job_is_an_error_that_leaves_no_job_and_never_a_fresh_start(runs):
    assert "cannot begin from base" in runs.run("say ran", "--from", "base", status=3)
    assert (runs.said(), runs.states()) == ([], {})


@pytest.mark.lengthy
def test_a_job_that_exists_has_the_failure_in_its_history(runs):
    runs.client.start("sim")
    runs.run("say ran", "--from", "base", status=3)
    assert (runs.said(), runs.client.history("sim")[-1].ending) == ([], "failed")


@pytest.mark.lengthy
def test_on_a_fleet_it_begins_at_one_server_and_goes_on_at_another(serve, tmp_path):
    first, second, third = folder_fleet(serve, tmp_path, 3)
    put(first.client("bob"), "base", b"bob's")
    (token := tmp_path / "token").write_text(first.client("bob").token(job="base", read_only=True))
    first.stop()
    flags, script = ("--from", "bob/base", "--from-token-file", token), "say $(cat data)"
    with Runs(second, tmp_path) as runs:
        listed = {"CKPT_SERVER": f"{first.address},{second.address}"}
        runs.run(f"{script}; echo own > data; ckpt commit; exit 7", *flags, env=listed, status=7)
    second.stop()
    third.client("bob").remove("base")
    with Runs(third, tmp_path) as runs:
        runs.run(script, *flags, folder=tmp_path / "elsewhere")
        assert runs.said() == ["bob's", "own"]
        assert [run.resumed_from for run in runs.client.history("sim")] == [1, 2]


@pytest.mark.lengthy
def test_copied_results_do_not_finish_the_job_and_a_run_that_stores_nothing_keeps_them(runs):
    runs.run("echo 1 > state", job="base")
    runs.run(f"{SHOW}; exit 7", "--from", "base", status=7)
    put(runs.client, "base", run=runs.client.start("base", reopen=True).number)
    runs.run(SHOW, "--from", "base")
    assert runs.said() == ["1  1"] * 2


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("how", "folder", "status", "words"),
    [
        ({"meta": {"ckpt-run.image": "criu 4 x"}}, None, 10, "needs `--image criu`"),
        ({"require": ["gpu=h100"]}, None, 10, "gpu"),
        ({"part": (0, 1), "label": "a"}, None, 2, "leave out --dir"),
        ({"meta": {"ckpt-run.command": "x"}}, False, 2, "add --dir"),
    ],
)
def test_a_checkpoint_that_the_run_could_not_use_is_not_copied(runs, how, folder, status, words):
    put(runs.client, "base", **how)
    flags = ["--from", "base", *["--require", "gpu=a100"] * ("require" in how)]
    assert words in runs.run("say ran", *flags, folder=folder, status=status)
    assert (runs.said(), [*runs.states()]) == ([], ["alice/base"])


@pytest.mark.lengthy
def test_a_source_with_no_usable_checkpoint_or_an_outage_is_an_error(runs):
    runs.client.start("base")
    runs.run("say ran", "--from", "base", status=3)
    runs.client.reject("base", number=put(runs.client, "base"))
    assert "no usable checkpoint" in runs.run("say ran", "--from", "base", status=7)
    runs.server.stop()
    runs.run("say ran", "--from", "base", "--timeout", "0", status=4)
    assert runs.said() == []


@pytest.mark.lengthy
def test_damage_in_the_source_falls_back_with_a_warning(runs):
    put(runs.client, "base", b"older")
    put(runs.client, "base", b"newer")
    (runs.server.job_folder("alice/base") / "000002/files/data").write_text("wrong")
    assert "checkpoint 2 of alice/base is damaged" in runs.run("say $(cat data)", "--from", "base")
    assert runs.said() == ["older"]


@pytest.mark.lengthy
def test_a_program_that_stores_for_itself_finds_a_colleagues_parts_in_its_own_job(runs, tmp_path):
    server, bob = runs.server, runs.server.client("bob")
    for part in range(2):
        put(bob, "base", b"%d" % part, part=(part, 2), label="step")
    token = tmp_path / "token"
    token.write_text(succeeded(server.ckpt("token", "--job", "base", "--read-only", owner="bob")))
    script = 'say $CKPT_RESUMED $(ckpt cat "$CKPT_JOB" data --part 1)'
    runs.run(script, "--from", "bob/base", folder=False, status=5)
    runs.run(script, "--from", "bob/base", "--from-token-file", token, folder=False)
    assert (runs.said(), get(runs.client, part=0)) == (["1 1"], b"0")


@pytest.mark.lengthy
def test_a_job_that_its_scheduler_names_is_found_again_by_its_copy(runs):
    put(runs.client, "base")
    for restarts in "01":
        env = {"SLURM_JOB_ID": "42", "SLURM_RESTART_COUNT": restarts}
        said = runs.run("say $CKPT_RESUMED; exit 7", "--from", "base", job=None, env=env, status=7)
    assert "copy" not in said
    assert "is taken to be" not in said
    assert (runs.said(), len(runs.states())) == (["1", "1"], 2)
