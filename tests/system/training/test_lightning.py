"""Lightning under `ckpt run`. The example has 16 steps in an epoch, or 8 with two processes."""

import signal

import pytest

from tests.support.training import Training, assert_same_files

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
RESULTS = "model.pt", "best.pt"
EVERY_STEP = (
    "import ckptserver.integrations.lightning as l; l.Checkpointer.__init__.__defaults__ = (1e-6,)"
)
VALIDATION = "    def validation_step(self, points):\n"


@pytest.fixture
def train(serve, tmp_path, stack):
    return lambda *how: stack.enter_context(
        Training(serve("--keep", 9), tmp_path, "lightning", *how)
    )


def assert_ends_as(job, calm, steps):
    assert "ckpt: warning" not in job.run()
    assert job.steps_taken == steps
    assert_same_files(job.folder, calm, *RESULTS)


@pytest.mark.parametrize("launch", ["alone", "ddp", "torchrun"])
def test_evicted_twice_and_killed_once_it_ends_the_same(train, launch):
    job, epoch = (train(1), 16) if launch == "alone" else (train(2), 8)
    if launch == "torchrun":
        job.use_torchrun()
    calm = job.undisturbed()
    job.evict(at=3)
    assert job.step == 3
    job.evict(at=2 * epoch - 3, everyone=signal.SIGTERM)
    assert job.step == 2 * epoch
    job.text = f"{EVERY_STEP}\n{job.text}"
    job.kill(at=2 * epoch + 3, once_stored=4 * epoch + 2)
    assert_ends_as(job, calm, epoch - 2)
    kept = [sorted(p.relative_to(f) for p in f.rglob("epoch=*")) for f in (calm, job.folder)]
    assert kept[0] == kept[1]


def test_workers_outlive_the_warning_and_slurms_usr1_is_ours(train):
    job = train()
    job.edit("num_workers=0", "num_workers=2", "max_epochs=5", "max_epochs=3")
    job.edit("trainer = Trainer(", "trainer = Trainer(plugins=[SLURMEnvironment()],")
    job.edit("import sys", "import sys\nfrom lightning.pytorch.plugins.environments import *")
    job.edit("seed_everything(0)", "seed_everything(0); os.environ.update(SLURM)")
    slurm = dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"], "0")
    job.text = f"SLURM = {slurm | {'SLURM_NTASKS': '1'}}\n{job.text}"
    calm = job.undisturbed()
    said = job.evict(at=18, everyone=signal.SIGUSR1)
    said += job.evict(at=3, everyone=signal.SIGTERM)
    assert "auto-requeueing enabled" in said
    assert "Traceback" not in said
    assert "Handling auto-requeue" not in said
    assert_ends_as(job, calm, 48 - 21)


def test_a_warning_before_the_first_step_in_validation_or_at_the_last_step(train):
    job = train()
    job.edit("max_epochs=5", "max_steps=40, val_check_interval=8")
    job.edit(
        "return torch.optim.Adam(self.parameters(), lr=0.1)",
        "adam = torch.optim.Adam(self.parameters(), lr=0.1)\n        "
        "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(adam, patience=0, threshold=0.99)\n"
        "        return [adam], [{'scheduler': plateau, 'monitor': 'val_loss'}]",
    )
    job.edit(
        VALIDATION, VALIDATION + "        os.getenv('IN') == str(self.global_step) and hold()\n"
    )
    calm = job.undisturbed()
    for step in (0, 20):
        job.env = {"IN": str(step)}
        job.evict()
        assert job.step == (step or None)
    job.env = {}
    job.evict(at=20)
    assert job.step == 40
    assert_ends_as(job, calm, 0)


def test_early_stopping_and_a_second_fit(train):
    job = train()
    job.edit("[best, ", "[EarlyStopping('val_loss', 9, patience=2), best, ")
    job.edit("import ModelCheckpoint", "import EarlyStopping, ModelCheckpoint")
    job.edit(
        "\nif trainer.is_g",
        "trainer = Trainer(max_epochs=1, callbacks=[saver := Checkpointer()])\n"
        "trainer.fit(model, train, valid, ckpt_path=saver.resume_from)\nif trainer.is_g",
    )
    calm = job.undisturbed()
    assert job.steps_taken == 3 * 16 + 32
    job.evict(at=40)
    job.evict(at=8 + 5)
    assert_ends_as(job, calm, 32 - 5)


STAGES = """
def stage(name, fails=False):
    class Stage(Model):
        def __init__(self, home=Path(name)):
            super().__init__()
            self.save_hyperparameters()
        def on_train_epoch_start(self):
            if fails and self.current_epoch:
                raise ArithmeticError
    seed_everything(len(name))
    trainer = Trainer(max_epochs=2, default_root_dir=name, callbacks=[saver := Checkpointer()])
    model, loader = Stage(), StatefulDataLoader(torch.randn(64, 2), 8)
    trainer.fit(model, loader, ckpt_path=saver.resume_from)
    torch.save(model.state_dict(), name + ".pt")
"""


def staged(job, script):
    job.text = job.text.partition("seed_everything(0)")[0] + STAGES + script
    return job


def test_a_stage_that_is_skipped_or_fails_lends_its_save_to_no_other(train):
    job = staged(train(), "if not Path('a.pt').exists():\n    stage('a')\nstage('bb')\n")
    job.text += "try:\n    stage('ccc', True)\nexcept ArithmeticError:\n    stage('dddd')\n"
    calm = job.undisturbed()
    job.evict(at=16 + 5)
    assert "ckpt: warning" not in job.run()
    assert job.steps_taken == 11 + 8 + 16
    assert_same_files(job.folder, calm, "bb.pt", "dddd.pt")


def test_a_loop_that_skips_what_is_done_is_refused_unless_its_trainings_have_names(train):
    job = staged(
        train(), "for name in ('a', 'bb'):\n    Path(name + '.pt').exists() or stage(name)\n"
    )
    job.evict(at=16 + 5)
    assert "give each a Checkpointer(name=...)" in job.run(status=1)
    job.server.client().remove("train")
    job.edit("Checkpointer()", "Checkpointer(name=name)")
    job.evict(at=16 + 5)
    job.run()
    assert job.steps_taken == 11


def test_a_loop_of_trainings_resumes_each_in_its_turn(train):
    job = staged(train(), "for name in ('a', 'bb'):\n    stage(name)\n")
    job.evict(at=16 + 5)
    assert "ckpt: warning" not in job.run()
    assert job.steps_taken == 11


def test_a_jobs_only_training_resumes_with_other_arguments(train):
    job = train()
    job.evict(at=70)
    job.command.append("--log-to=elsewhere")
    assert "saved by other code or with other arguments" in job.run()
    assert job.steps_taken == 10


def test_a_plain_loader_is_warned_of_and_is_exact_between_epochs(train):
    job = train()
    job.edit("StatefulDataLoader(", "torch.utils.data.DataLoader(")
    job.edit("from lightning import", "from pytorch_lightning import")
    job.edit("lightning.pytorch.callbacks", "pytorch_lightning.callbacks")
    calm = job.undisturbed()
    assert "cannot resume within an epoch" in job.evict(at=32)
    job.run()
    assert_same_files(job.folder, calm, *RESULTS)


def test_a_loader_with_no_length_misses_no_batch(train):
    job = train()
    job.edit(
        "train = StatefulDataLoader(torch.randn(256, 2), batch_size=8, shuffle=True,",
        "class Stream(torch.utils.data.IterableDataset):\n    points = torch.randn(256, 2)\n"
        "    def __iter__(self): yield from self.points\n"
        "train = StatefulDataLoader(Stream(), batch_size=8,",
    )
    calm = job.undisturbed()
    job.evict(at=19)
    assert_ends_as(job, calm, 80 - 19)


def test_without_model_checkpoint_it_saves_when_asked_and_before_a_long_validation(train):
    job = train()
    job.edit("callbacks=[best, ", "enable_checkpointing=False, callbacks=[")
    job.edit("max_epochs=5", "max_epochs=-1")
    job.start("--every=0.1s", "--save-signal=USR1", hold_at=3)
    job.wait_for(lambda: "stored checkpoint" in job.said)
    job.process.terminate()
    assert "no save came before the eviction" not in job.ends_with(99)
    assert job.step
    job.server.client().remove("train")
    job.text = (
        f"import ckptserver.integrations.training.saver as s\ns._WORTH_SAVING = 0\n{job.text}"
    )
    job.kill(at=17, once_stored=15)


def test_mistakes_are_named(train, tmp_path):
    job = train()
    assert "give `ckpt run` a --dir" in job.run(folder=(), status=1)
    job.edit(", ckpt_path=saver.resume_from", "")
    (code := tmp_path / "code").mkdir()
    said = job.evict("--cwd", code, at=3)
    assert "will not resume after an eviction; pass ckpt_path=saver.resume_from" in said
    assert "the best one too, are not stored" in said
    assert "saved at step 3, but this training begins at step 0" in job.run(status=1)
    assert job.step == 3


def test_ranks_on_other_hosts(train):
    """One cannot reach the socket, or has not been given the variables."""
    job = train(2)
    job.use_torchrun()
    away = "if os.environ['RANK'] in '0': os.environ['CKPT_RUN_SOCKET'] = 'elsewhere/1'"
    job.text = f"{away}\n{job.text}"
    job.evict(at=3)
    assert job.step == 3
    job.edit("in '0'", "in '01'")
    assert "no rank can commit" in job.run(status=1)
    job.edit("in '01'", "in '1'", "'elsewhere/1'", "''")
    job.text = f"import ckptserver.integrations.training.ranks as r\nr._ROLL_CALL /= 60\n{job.text}"
    job.server.client().remove("train")
    assert "the Checkpointer of rank 1 has not begun" in job.run(status=1)


def test_it_goes_on_with_fewer_processes(train):
    job = train(2)
    job.evict(at=11)
    job.command[-1] = "1"
    assert "saved by 2 processes and has 1" in job.run()
    assert job.steps_taken == 13 + 3 * 16


def test_the_step_is_saved_although_torchruns_term_ends_spawned_workers(train):
    job = train(2)
    job.use_torchrun()
    job.edit("num_workers=0", "num_workers=1, multiprocessing_context='spawn'")
    job.evict(at=3)
    assert job.step == 3
