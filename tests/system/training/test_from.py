"""A training that begins from another job's."""

import pytest

from tests.support.training import Training

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.mark.parametrize(
    ("framework", "edit", "steps"),
    [
        ("lightning", ("max_epochs=5", "max_epochs=6"), 16),
        ("transformers", ("num_train_epochs=5", "num_train_epochs=6"), 16),
    ],
)
def test_a_finished_training_goes_on_with_other_arguments(server, tmp_path, framework, edit, steps):
    with Training(server, tmp_path, framework) as job:
        job.run()
        client = server.client()
        job.name, job.command = "longer", [*job.command, "--longer"]
        job.edit(*edit)
        job.run("--from", "train")
        assert job.steps_taken == steps
        assert client.history("longer")[0].resumed_from == 1
