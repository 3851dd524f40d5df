"""Hugging Face's Trainer under `ckpt run`.

Trainer(..., callbacks=[saver := Checkpointer()]).train(resume_from_checkpoint=saver.resume_from)
"""

import itertools
import logging
import os
import shutil
import time
from pathlib import Path
from typing import Any

from ..model.errors import Invalid

try:
    import torch
    from transformers import TrainerCallback
    from transformers.trainer_utils import SaveStrategy, has_length
except ModuleNotFoundError as error:
    cure = "install it with `pip install 'ckptserver[transformers]'`"
    raise ModuleNotFoundError(f"{__name__} needs {error.name}; {cure}", name=error.name) from error

from .training import journal
from .training.journal import Save
from .training.saver import Saver
from .training.signals import listener

__all__ = ["Checkpointer"]


class Checkpointer(TrainerCallback):
    """Commits each of the Trainer's saves, and at an eviction saves and exits 85.

    It also has the Trainer save when `every` has passed without a save. Outside `ckpt run` it does
    nothing. `name` tells this training from the job's others, where its code and arguments do not.
    """

    def __init__(self, every: str | float | None = "10m", *, name: str | None = None) -> None:
        self._saver = Saver(every, name, "resume_from_checkpoint")
        self._strategy: Any = None
        self._is_training = False

    @property
    def resume_from(self) -> str | None:
        """The folder to resume from, or None at a fresh start."""
        path = self._saver.resume_from()
        return None if path is None else str(path)

    def on_init_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._saver.is_active:
            self._saver.identity.output = self._check(args)
            if self._saver.last:
                args.restore_callback_states_from_checkpoint = True  # such as early stopping's
                logging.getLogger("transformers.trainer").addFilter(_is_not_about_a_moved_best)

    def _check(self, args: Any) -> str:
        """Returns the output folder, from DIR."""
        if (output := self._saver.inside(args.output_dir)) is None:
            raise Invalid(
                f"output_dir, {os.path.abspath(args.output_dir)}, is outside the job's folder, "
                f"{self._saver.folder}, and would not be stored; give a path below "
                "os.environ['CKPT_DIR'], or change --dir"
            )
        if args.save_only_model:
            raise Invalid("save_only_model leaves out what a resume needs; turn it off")
        return output

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not (saver := self._saver).is_active:
            return
        if state.is_hyper_param_search:
            raise Invalid("a hyperparameter search cannot resume; run each trial as a job")
        self._output = Path(self._check(args))
        saver.identify()
        last = saver.begin(args.device, state.global_step)
        self._is_training, self._is_due, self._saved_step = True, False, state.global_step
        self._epoch, self._stepped_at = state.epoch, time.monotonic()
        self._epochs = itertools.count()
        is_over = last is not None and last.stopped_under == state.max_steps
        self._idle_step = _IdleStep(state, **given) if is_over else None
        saved = last and state.load_from_json(saver.folder / last.path / "trainer_state.json")
        if saved and saved.best_model_checkpoint:
            best = Path(args.output_dir, Path(saved.best_model_checkpoint).name)
            state.best_model_checkpoint = str(best) if best.is_dir() else None
        if not is_over and saver.others_in(str(self._output)):
            saver.warn(
                "an earlier training has the same output_dir, so after an eviction it ends with "
                "this one's model; give each its own"
            )
        saver.leave_if_warned()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        is_second = self._is_training and next(self._epochs) == 1
        if is_second and not has_length(given["train_dataloader"]):
            self._saver.warn(
                "the data set has no length and has run out, so after an eviction the Trainer "
                "begins it again, and some samples come twice; give it a __len__"
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not self._is_training:
            return
        stride, self._epoch, self._stepped_at = (
            state.epoch - self._epoch,
            state.epoch,
            time.monotonic(),
        )
        validates_next = {
            "steps": (state.global_step + 1) % (state.eval_steps or 1) == 0,
            "epoch": state.epoch % 1 + stride * 1.001 >= 1,
        }.get(args.eval_strategy.value, False)
        if self._idle_step:
            self._idle_step.undo(control)
        elif control.should_training_stop or control.should_epoch_stop or state.epoch % 1 == 0:
            # A resume from here would skip the evaluation at the end of the epoch.
            self._is_due, control.should_save = control.should_save, False
        elif self._saver.need(validates_next=validates_next):
            control.should_save = True

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._is_training and state.global_step != self._saved_step:
            self._saver.validation_seconds = time.monotonic() - self._stepped_at
            if state.epoch % 1 and self._saver.need():
                control.should_save = True
            if control.should_save and args.save_strategy == SaveStrategy.BEST:
                # Or the Trainer would now decide by the metric alone.
                self._strategy, args.save_strategy = args.save_strategy, SaveStrategy.EPOCH

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not self._is_training:
            return
        if self._idle_step:
            self._idle_step.undo(control)
        elif state.global_step != self._saved_step:
            need = self._saver.need(self._is_due or control.should_training_stop)
            control.should_save |= bool(need)
        self._is_due = False

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not self._is_training:
            return
        saver, path = self._saver, self._output / f"checkpoint-{state.global_step}"
        if self._strategy:
            args.save_strategy, self._strategy = self._strategy, None
        saver.ranks.barrier()  # the Trainer does not wait for the other ranks' files
        names = (f"rng_state_{rank}.pth" for rank in range(saver.ranks.size))
        if saver.ranks.size > 1 and not all((saver.folder / path / e).exists() for e in names):
            saver.warn(f"{path} lacks some ranks' files; put --dir where all hosts share it")
        limit = state.max_steps if control.should_training_stop else None
        if limit and _deletes_all_but_best(args, state) and not args.load_best_model_at_end:
            theirs, path = path, Path(journal.FOLDER, f"last-{saver.id}")
            if saver.leads:
                shutil.copytree(saver.folder / theirs, saver.folder / path, dirs_exist_ok=True)
        self._commit(Save(str(path), state.global_step, limit))
        saver.leave_if_warned()

    def _commit(self, save: Save) -> None:
        if self._saver.leads:
            self._saver.record(save, str(self._output))
        self._saver.commit(save)
        self._saved_step = save.step

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not self._is_training:
            return
        saver, self._is_training = self._saver, False
        is_unsaved = _deletes_all_but_best(args, state) or state.global_step != self._saved_step
        if args.load_best_model_at_end and state.best_model_checkpoint and is_unsaved:
            saver.ranks.barrier()
            best = self._output / Path(state.best_model_checkpoint).name
            self._commit(Save(str(best), int(best.name.rpartition("-")[2]), state.max_steps))
        saver.leave_if_warned()
        saver.identity.end()
        listener.close()


def _deletes_all_but_best(args: Any, state: Any) -> bool:
    """When the training has ended."""
    return bool(state.best_model_checkpoint) and args.save_total_limit == 1


class _IdleStep:
    """The Trainer takes a step before it sees that it has already ended. This makes that void."""

    def __init__(self, state: Any, model: Any, optimizer: Any, **others: Any) -> None:
        self._state, self._place = state, (state.global_step, state.epoch)
        self._buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        for group in optimizer.param_groups:
            group["lr"] = 0.0

    def undo(self, control: Any) -> None:
        self._state.global_step, self._state.epoch = self._place
        with torch.no_grad():
            for buffer, before in self._buffers:
                buffer.copy_(before)
        control.should_training_stop = True
        control.should_save = control.should_evaluate = control.should_log = False


def _is_not_about_a_moved_best(record: logging.LogRecord) -> bool:
    """The Trainer says that it ignores the best checkpoint, which we then find for it."""
    return "recorded in the resumed state does not exist" not in record.getMessage()
