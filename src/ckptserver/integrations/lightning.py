"""Lightning under `ckpt run`.

Trainer(callbacks=[saver := Checkpointer()]).fit(model, ckpt_path=saver.resume_from)
"""

import os
import shutil
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

try:
    import torch

    # The Trainer of either package takes the other's callbacks.
    if TYPE_CHECKING or find_spec("lightning") or not find_spec("pytorch_lightning"):
        from lightning.pytorch import Callback
    else:
        from pytorch_lightning import Callback
except ModuleNotFoundError as error:
    cure = "install it with `pip install 'ckptserver[lightning]'`"
    raise ModuleNotFoundError(f"{__name__} needs {error.name}; {cure}", name=error.name) from error

from .training import journal
from .training.journal import Save
from .training.loops import Loops, can_resume, shared_part
from .training.saver import Saver
from .training.signals import Need, listener

__all__ = ["Checkpointer"]
_MODEL, _RANKS = "lightning.ckpt", "ranks.pt"
_FOLDER_KEY = "ckptserver_folder"


class Checkpointer(Callback):
    """Saves and commits after each of Lightning's saves, and at an eviction, when it exits 85.

    It also saves when `every` has passed without a save. Outside `ckpt run` it does nothing.
    `name` tells this training from the job's others, where its code and arguments do not.
    """

    def __init__(self, every: str | float | None = "10m", *, name: str | None = None) -> None:
        self._saver = Saver(every, name, "ckpt_path")
        self._loops: Loops | None = None
        self._has_news = False

    @property
    def resume_from(self) -> str | None:
        """The checkpoint to resume from, or None at a fresh start."""
        path = self._saver.resume_from()
        return None if path is None else str(path)

    def _acts_in(self, trainer: Any) -> bool:
        return self._saver.is_active and trainer.state.fn == "fit" and not trainer.fast_dev_run

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._acts_in(trainer):
            listener.listen()  # before Lightning takes USR1 under Slurm, to requeue by itself
            numbers = {
                str(k): repr(v) for k, v in pl_module.hparams.items() if type(v) in (int, float)
            }
            root = self._saver.inside(trainer.default_root_dir)
            self._saver.identify([type(pl_module).__name__, root, numbers])
            if last := self._saver.last:
                _trust(trainer.strategy, self._saver.folder / last.path)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._acts_in(trainer) and (last := self._saver.last) and trainer.ckpt_path:
            trainer.should_stop = last.stopped_under == _limits(trainer)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        if self._acts_in(trainer):
            listener.listen()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._acts_in(trainer):
            return
        saver, self._trainer = self._saver, trainer
        last = saver.begin(trainer.strategy.root_device, trainer.global_step)
        self._loops = Loops(trainer, self._between_steps, self._after_training)
        self._saved_step, self._their_saves = trainer.global_step, _their_saves(trainer)
        self._has_news = False
        self._warn_of_gaps(self._loops)
        if last:
            states = torch.load((saver.folder / last.path).with_name(_RANKS), weights_only=False)
            if len(states) == saver.ranks.size:
                self._loops.resume(states[saver.ranks.rank])
            else:
                self._loops.resume(shared_part(states[0]))
                saver.warn(
                    f"the job was saved by {len(states)} processes and has {saver.ranks.size}, so "
                    "its random numbers and the order of its data do not go on where they were"
                )
        self._leave_if_warned()

    def _warn_of_gaps(self, loops: Loops) -> None:
        saver, trainer = self._saver, self._trainer
        if not all(map(can_resume, loops.loaders)):
            saver.warn(
                "the data loader cannot resume within an epoch, so after an eviction it begins "
                "again, and some samples come twice; use torchdata's StatefulDataLoader"
            )
        for each in trainer.checkpoint_callbacks:
            if (folder := getattr(each, "dirpath", None)) and saver.inside(folder) is None:
                saver.warn(
                    f"the checkpoints in {folder}, the best one too, are not stored; give "
                    "ModelCheckpoint a dirpath below os.environ['CKPT_DIR']"
                )
        if type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher":
            saver.warn("processes that Lightning spawns cannot save at an eviction; use 'ddp'")

    def _leave_if_warned(self) -> None:
        if self._saver.need() == Need.STOP:
            # The first process would kill itself on seeing another one exit 85.
            getattr(self._trainer.strategy.launcher, "procs", []).clear()
            self._saver.leave()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._validating_since = time.monotonic()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._saver.validation_seconds = time.monotonic() - self._validating_since

    def _between_steps(self, validates_next: bool) -> None:
        trainer = self._trainer
        if trainer.global_step != self._saved_step:
            has_news = self._has_news or self._their_saves != _their_saves(trainer)
            if self._saver.need(has_news, validates_next):
                self._save(trainer.should_stop)
                self._leave_if_warned()

    def _after_training(self) -> None:
        self._save(has_stopped=True)
        self._leave_if_warned()

    def _save(self, has_stopped: bool) -> None:
        """Lightning's own saves come in the middle of a step's hooks, or hold only the weights."""
        saver, trainer, loops = self._saver, self._trainer, self._loops
        assert loops is not None
        home, prefix = saver.folder / journal.FOLDER, f"fit-{saver.id}-"
        states = saver.ranks.gather(loops.rank_state())
        made = None
        if saver.leads:
            home.mkdir(exist_ok=True)
            made = tempfile.mkdtemp(prefix=f"{prefix}step-{trainer.global_step}-", dir=home)
            torch.save(states, Path(made, _RANKS))
        folder = Path(next(filter(None, saver.ranks.gather(made))))
        trainer.save_checkpoint(folder / _MODEL, weights_only=False)
        if type(writer := trainer.strategy.checkpoint_io).__name__ == "AsyncCheckpointIO":
            writer.teardown()  # which waits for it
            saver.ranks.barrier()
        path = str((folder / _MODEL).relative_to(saver.folder))
        save = Save(path, trainer.global_step, _limits(trainer) if has_stopped else None)
        if saver.leads:
            if not (folder / _MODEL).exists():  # Lightning swallows a PermissionError
                raise FileNotFoundError(f"Lightning has not written {folder / _MODEL} on this host")
            saver.record(save)
            for earlier in set(home.glob(prefix + "*")) - {folder}:
                shutil.rmtree(earlier, ignore_errors=True)
        saver.commit(save)
        self._saved_step, self._their_saves = save.step, _their_saves(trainer)
        self._has_news = False

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._saver.is_active:
            checkpoint[_FOLDER_KEY] = str(self._saver.folder)
            self._has_news = True

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """ModelCheckpoint forgets its best files unless its folder has the same path as before."""
        saver = self._saver
        if not (saver.is_active and (old := checkpoint.get(_FOLDER_KEY))):
            return
        states, last = checkpoint.get("callbacks", {}), saver.last
        resumes = last and saver.inside(trainer.ckpt_path) == last.path
        for each in trainer.checkpoint_callbacks:
            if state := states.get(each.state_key):
                states[each.state_key] = state = _moved(state, old, str(saver.folder))
                if resumes and saver.inside(state.get("dirpath") or os.sep) is not None:
                    each.dirpath = state["dirpath"]  # and not the logger's next version_N

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close()
        if self._acts_in(trainer) and trainer.received_sigterm and _is_exit_0(exception):
            self._saver.leave()  # the signal came while Lightning's own handler was in place

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._acts_in(trainer):
            self._saver.identity.end()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()
        listener.close()
        if self._acts_in(trainer) and Need.STOP in listener.needs:
            self._saver.leave()

    def _close(self) -> None:
        if self._loops:
            self._loops.close()
        self._loops = None


def _trust(strategy: Any, own: Path) -> None:
    """Lightning would refuse the job's own save if a hyperparameter is so much as a Path."""

    def load(path: Any, weights_only: bool | None = None) -> Any:
        del strategy.load_checkpoint
        return strategy.load_checkpoint(path, False if str(path) == str(own) else weights_only)

    strategy.load_checkpoint = load


def _is_exit_0(exception: BaseException) -> bool:
    return isinstance(exception, SystemExit) and not exception.code


def _limits(trainer: Any) -> list[int]:
    return [trainer.max_epochs, trainer.max_steps]


def _their_saves(trainer: Any) -> list[str | None]:
    """A save of the weights alone calls no hook."""
    names = "best_model_path", "kth_best_model_path", "last_model_path"
    return [getattr(each, name, None) for each in trainer.checkpoint_callbacks for name in names]


def _moved(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(each, old, new) for key, each in value.items()}
    if isinstance(value, str) and (value + os.sep).startswith(old + os.sep):
        return new + value[len(old) :]
    return value
