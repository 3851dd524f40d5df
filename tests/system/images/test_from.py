"""A job that begins from another's image."""

import signal

import pytest

from tests.support.carrying import started

pytestmark = pytest.mark.slow

SCRIPT = 'echo begun; until [ -e "$0" ]; do sleep 0.05; done; echo ended'


def test_an_image_goes_on_in_another_job_and_results_are_no_image(server, root, engine, as_user):
    def run(index, job, *flags):
        own = ["ckpt", "run", job, "--dir", root / f"node{index}/work", "--image", engine, *flags]
        return started(
            server, root, [*own, "--", "sh", "-c", SCRIPT, root / "go"], index, **as_user
        )

    with run(0, "base") as leg:
        leg.wait_until(lambda leg: "begun" in leg.stdout)
        leg.process.send_signal(signal.SIGTERM)
        leg.ends_with(99)
    (root / "go").touch()
    with run(1, "fork", "--from", "base") as leg:
        leg.ends_with(0)
    assert leg.stdout == "ended\n"
    with run(2, "again", "--from", "fork") as leg:
        leg.ends_with(10)
    assert "holds no process image" in leg.stderr
