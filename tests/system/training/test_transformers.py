"""The Trainer under `ckpt run`. The example has 16 steps in an epoch, or 8 with two processes."""

import json
import signal

import pytest

from tests.support.training import Training, assert_same_files

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
MODEL = "model/model.safetensors"
NO_BEST = "load_best_model_at_end=True,", ""


@pytest.fixture
def train(serve, tmp_path, stack):
    return lambda *how: stack.enter_context(
        Training(serve("--keep", 9), tmp_path, "transformers", *how)
    )


def assert_ends_as(job, calm, steps, *more):
    said = job.run()
    assert "ckpt: warning" not in said
    assert "Ignoring it" not in said
    assert job.steps_taken == steps
    assert_same_files(job.folder, calm, MODEL, *more)


@pytest.mark.parametrize("launch", ["alone", "torchrun"])
def test_evicted_twice_and_killed_once_it_ends_the_same(train, launch):
    job, epoch = (train(1), 16) if launch == "alone" else (train(2), 8)
    calm, last = job.undisturbed(), f"out/checkpoint-{5 * epoch}"
    # So the best model, which is the result, has come through a resume.
    best = json.loads((calm / last / "trainer_state.json").read_text())["best_global_step"]
    assert best <= 4 * epoch
    job.evict(at=epoch + 3)
    assert job.step == epoch + 3
    job.evict(at=epoch - 3, everyone=signal.SIGTERM)
    assert job.step == 2 * epoch
    job.kill(at=2 * epoch + 3, once_stored=4 * epoch)
    assert_ends_as(job, calm, epoch, f"{last}/model.safetensors")


def test_with_no_saves_of_its_own_and_a_usr1_that_ends_torchrun(train):
    job = train(2)
    job.edit(*NO_BEST, 'save_strategy="epoch"', 'save_strategy="no", dataloader_num_workers=1')
    job.edit("num_train_epochs=5", "num_train_epochs=2")
    calm = job.undisturbed()
    job.evict(at=3, everyone=signal.SIGUSR1)
    job.evict(at=2)
    assert_ends_as(job, calm, 16 - 5)


def test_a_warning_in_an_evaluation_or_at_the_last_step(train):
    job = train()
    job.edit(*NO_BEST, "num_train_epochs=5", "max_steps=21, lr_scheduler_type='constant'")
    job.edit('eval_strategy="epoch"', 'eval_strategy="steps", eval_steps=5')
    job.edit(
        "    train_dataset=",
        "    compute_metrics=lambda _: os.getenv('IN') and hold() or {},\n    train_dataset=",
    )
    calm = job.undisturbed()
    job.env = {"IN": "yes"}
    job.evict()
    assert job.step == 5
    job.env = {}
    job.evict(at=16)
    assert job.step == 21
    assert_ends_as(job, calm, 1)  # which changes nothing


def test_early_stopping_and_a_second_training(train):
    job = train()
    job.edit("callbacks=[", "callbacks=[EarlyStoppingCallback(2, 9), ", "limit=2", "limit=1")
    job.edit("import GPT2Config", "import EarlyStoppingCallback, GPT2Config")
    job.edit(
        "trainer.save_model",
        "args = TrainingArguments('second', use_cpu=True, max_steps=9); set_seed(1)\n"
        "trainer = Trainer(model, args, None, texts(99), callbacks=[saver := Checkpointer()])\n"
        "trainer.train(resume_from_checkpoint=saver.resume_from)\ntrainer.save_model",
    )
    calm = job.undisturbed()
    assert job.steps_taken == 3 * 16 + 9
    job.evict(at=40)
    job.evict(at=8 + 4)
    assert_ends_as(job, calm, 1 + 5)


def test_two_scripts_of_one_job_each_have_their_own_training(train):
    job = train()
    job.edit('"out"', "os.environ['OUT']", "num_train_epochs=5", "num_train_epochs=1")
    job.command = ["sh", "-ec", 'OUT=a "$@"; OUT=b "$@"', "-", *job.command]
    assert job.run().count("took 16 steps") == 2


@pytest.mark.parametrize("saving", ['"epoch", save_total_limit=1', '"best"'])
def test_a_warning_after_the_training_keeps_the_last_weights_and_not_the_best(train, saving):
    job = train()
    job.edit(*NO_BEST, "    save_total_limit=2,\n", "", "num_train_epochs=5", "num_train_epochs=2")
    first_is_best = "metric_for_best_model='epoch', greater_is_better=False"
    job.edit('save_strategy="epoch"', f"save_strategy={saving}, {first_is_best}")
    job.edit(
        "    train_dataset=",
        "    compute_metrics=lambda _: {'epoch': trainer.state.epoch},\n    train_dataset=",
    )
    job.edit(
        "trainer.save_model",
        "os.getenv('IN') and (Path(os.environ['HELD']).touch(), time.sleep(300))\n"
        "trainer.save_model",
    )
    calm, job.env = job.undisturbed(), {"IN": "yes"}
    job.evict()
    assert job.step == 32
    job.env = {}
    assert_ends_as(job, calm, 0)


def test_a_stream_that_runs_out_is_warned_of(train):
    job = train()
    job.edit(
        "train_dataset=texts(128)", "train_dataset=Stream()", "num_train_epochs=5", "max_steps=3"
    )
    stream = (
        "class Stream(torch.utils.data.IterableDataset):\n    __iter__ = lambda _: iter(texts(16))"
    )
    job.edit("set_seed(0)", f"{stream}\nset_seed(0)")
    assert "has no length and has run out" in job.run()


def test_training_goes_on_through_an_outage(train):
    job = train()
    job.edit(
        "trainer.train(", "Path(os.environ['HELD']).touch(); until(GONE.exists)\ntrainer.train("
    )
    job.text = f"GONE = Path({str(gone := job.root / 'gone')!r})\n{job.text}"
    job.start()
    job.wait_until_held()
    job.server.stop()
    gone.touch()
    job.wait_for(lambda: "took 80 steps" in job.said and "being retried" in job.said)
    job.server.start()
    assert "has finished" in job.ends_with(0)


def test_mistakes_are_named(train, tmp_path):
    job = train()
    (code := tmp_path / "code").mkdir()
    assert "is outside the job's folder" in job.run("--cwd", code, status=1)
    job.edit("resume_from_checkpoint=saver.resume_from", "")
    assert "will not resume after an eviction" in job.evict(at=3)
    assert "saved at step 3, but this training begins at step 0" in job.run(status=1)
