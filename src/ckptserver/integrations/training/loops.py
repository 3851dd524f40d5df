"""Lightning's loops: the moments at which their state is whole, and going on from just there.

Lightning calls no hook between two batches, when the module's hooks and the validation of the
first are over and the second has not been fetched. So we stand in front of three of its methods.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch


class Loops:
    def __init__(
        self, trainer: Any, between: Callable[[bool], None], after: Callable[[], None]
    ) -> None:
        """`between` is called between two steps, with whether a validation follows the second."""
        self._trainer = trainer
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._between, self._after = between, after
        self._step = trainer.global_step
        self._fetcher: Any = None
        self.is_within_epoch = False
        self._resumed: dict[str, Any] | None = None
        # The first epoch's order has been drawn already.
        seeds = (each.initial_seed() for each in self._generators())
        self._epoch_began = [torch.Generator().manual_seed(seed).get_state() for seed in seeds]
        self._fit.on_advance_start = self._before_epoch
        self._epoch.advance = self._before_batch
        self._fit.on_run_end = self._at_end

    def close(self) -> None:
        del self._fit.on_advance_start, self._epoch.advance, self._fit.on_run_end

    def _before_epoch(self) -> None:
        self.is_within_epoch, self._step = False, self._trainer.global_step
        self._between(False)
        type(self._fit).on_advance_start(self._fit)
        if self._trainer.current_epoch:
            self._epoch_began = [each.get_state() for each in self._generators()]

    def _before_batch(self, fetcher: Any) -> None:
        self._fetcher = fetcher
        if self._resumed:
            self._rejoin_epoch(self._resumed)
        self.is_within_epoch = True
        # Otherwise gradients are being accumulated, which no checkpoint holds.
        if self._step != self._trainer.global_step and not fetcher.done:
            self._step = self._trainer.global_step
            self._between(self._validates_next())
        type(self._epoch).advance(self._epoch, fetcher)

    def _validates_next(self) -> bool:
        trainer, progress = self._trainer, self._epoch.batch_progress
        epochs, batches = trainer.check_val_every_n_epoch, trainer.val_check_batch
        if not (trainer.enable_validation and batches) or (trainer.current_epoch + 1) % (
            epochs or 1
        ):
            return False
        done = (progress.current if epochs else progress.total).ready
        return bool(done % batches + trainer.accumulate_grad_batches >= batches)

    def _at_end(self) -> None:
        type(self._fit).on_run_end(self._fit)
        self.is_within_epoch = False
        self._after()

    @property
    def loaders(self) -> list[Any]:
        return [*_leaves(self._trainer.train_dataloader)]

    def rank_state(self) -> dict[str, Any]:
        """What Lightning saves for no rank, or only for the first."""
        return {
            "is_within_epoch": self.is_within_epoch,
            "loaders": [each.state_dict() if can_resume(each) else None for each in self.loaders],
            "generators": [each.get_state() for each in self._generators()],
            "epoch_began": self._epoch_began,
            "fetched_ahead": getattr(self._fetcher, "batches", []) if self.is_within_epoch else [],
            "metrics": {name: v.cpu() for name, v in self._trainer.callback_metrics.items()},
            "random": _random_state(self._trainer.strategy.root_device),
        }

    def resume(self, state: dict[str, Any]) -> None:
        """When the training begins."""
        device = self._trainer.strategy.root_device
        self._trainer.callback_metrics.update(
            {k: v.to(device) for k, v in state["metrics"].items()}
        )
        if state["is_within_epoch"]:
            self._resumed = state  # the samplers have yet to be told the epoch
            return
        for loader in self._load(state):
            iter(loader)  # only now does it take on the state, which the next epoch starts from
        self._go_on(state)

    def _rejoin_epoch(self, state: dict[str, Any]) -> None:
        fetcher, self._resumed = self._fetcher, None
        fetched = self._epoch.batch_progress.current.ready
        self._epoch_began = state["epoch_began"]
        self._set_generators(self._epoch_began)
        if orders := {*filter(_is_drawn_order, self._sampling())}:
            iter(fetcher)
        for order in orders:  # a loader that takes on its state would have them drawn again
            order.reset = lambda: None
        self._load(state)
        iter(fetcher)
        for order in orders:
            del order.reset
        fetcher.fetched += fetched
        if state["fetched_ahead"]:
            fetcher.batches[:0] = state["fetched_ahead"]
            fetcher.done = False
        self._go_on(state)

    def _load(self, state: dict[str, Any]) -> list[Any]:
        pairs = zip(self.loaders, state["loaders"], strict=False)
        loaded = [(loader, its) for loader, its in pairs if its is not None and can_resume(loader)]
        for loader, its in loaded:
            loader.load_state_dict(its)
        return [loader for loader, _ in loaded]

    def _go_on(self, state: dict[str, Any]) -> None:
        """A loop that knows of a restart guesses what was under way, and skips or repeats that."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()
        self._set_generators(state["generators"])
        if state["random"]:
            _set_random_state(state["random"], self._trainer.strategy.root_device)

    def _sampling(self) -> list[Any]:
        return [part for loader in self.loaders for part in _sampling(loader)]

    def _generators(self) -> list[Any]:
        own = (each for each in self._sampling() if isinstance(each, torch.Generator))
        return [torch.default_generator, *own]

    def _set_generators(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators(), states, strict=False):
            generator.set_state(state)


def _is_drawn_order(part: object) -> bool:
    """For several ranks, Lightning splits a list that it draws from any sampler but PyTorch's."""
    return type(part).__name__ == "_DatasetSamplerWrapper"


def _sampling(part: object) -> Iterator[Any]:
    """A loader's samplers, and their generators."""
    for each in getattr(part, "__dict__", {}).values():
        if isinstance(each, torch.Generator | torch.utils.data.Sampler) or _is_drawn_order(each):
            yield each
            yield from _sampling(each)


def shared_part(state: dict[str, Any]) -> dict[str, Any]:
    """What of one rank's state holds for another number of ranks."""
    return state | {key: [] for key in state.keys() - {"is_within_epoch", "metrics"}}


def can_resume(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _leaves(loaders: Any) -> list[Any]:
    if isinstance(loaders, dict):
        loaders = [*loaders.values()]
    if isinstance(loaders, list | tuple):
        return [leaf for each in loaders for leaf in _leaves(each)]
    return [loaders]


def _random_state(device: Any) -> dict[str, Any]:
    state = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    with suppress(ImportError):
        import numpy

        state["numpy"] = numpy.random.get_state()
    return state


def _set_random_state(state: dict[str, Any], device: Any) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    if "numpy" in state:
        import numpy

        numpy.random.set_state(state["numpy"])
