"""CKPT_RESUMED and CKPT_SAVED, and which doubtful checkpoints stay."""

from types import SimpleNamespace

import pytest

from ckptserver.runner.notes import DOUBT, spare

TELL = 'say "${CKPT_RESUMED-unset} ${CKPT_SAVED-unset}"; '


def test_each_start_is_told_of_its_checkpoint_and_of_the_save(runs, tmp_path):
    script = f"""{TELL} case "$CKPT_RESUMED" in
        "") mkdir d; echo 1 > d/a; cd d; ckpt commit --saved ../d/; echo 1 > b; exit 85;;
        2) echo 1 > new; mv new state; exit 3;;
        3) echo 2 > d/b; exit 85;;
        4) rm state; echo 3 > d/b; exit 85;;
        *) ckpt commit --saved missing 2> "$OUTSIDE/refusal"; exit;;
    esac"""
    outer = {"CKPT_RESUMED": "7", "CKPT_SAVED": "/outer"}
    runs.run(script, "--watch", "state", status=3, env=outer)
    runs.run(script, folder=tmp_path / "other", status=2, env=outer)
    state = tmp_path / "other/state"
    assert runs.said() == [
        "unset unset",
        f"2 {runs.folder}/d",
        f"3 {state}",
        f"4 {state}",
        "5 unset",
    ]
    assert "cannot name 'missing' as what was saved" in (tmp_path / "refusal").read_text()


@pytest.mark.parametrize(
    ("doubts", "removed"),
    [
        (["", "unseen 1", "unseen 2", "unseen 3"], [2]),
        (["unseen 1", "shrunk 2", "shrunk 3", "shrunk 4"], [2]),
        (["unseen 1", "unseen 2", "unseen 2"], [2]),
        (["unseen 1", "shrunk 2", ""], [1, 2]),
    ],
)
def test_doubtful_checkpoints_are_bounded_and_keep_their_predecessors(doubts, removed):
    listed = [
        SimpleNamespace(number=number, state="good", meta={DOUBT: doubt} if doubt else {})
        for number, doubt in enumerate(doubts, 1)
    ]
    assert spare(listed) == removed
