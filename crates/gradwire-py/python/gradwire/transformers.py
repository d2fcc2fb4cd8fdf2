"""Compression and local steps for the `Trainer` of transformers, under DDP or FSDP2.

Give the trainer one of the two callbacks:

    trainer = Trainer(model, arguments, callbacks=[gradwire.transformers.Compression()])

A callback is not told where checkpoints are. So importing this module wraps the methods with which
`Trainer` saves and loads its optimizer.
"""

import functools
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from . import _frameworks
from .torch import DiLoCo as Sites
from .torch import State

__all__ = ["Compression", "DiLoCo"]


class _Saved(TrainerCallback):
    """A callback whose state is saved and loaded whenever the trainer's optimizer's is."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self._resumed_from: str | None = None

    def _save(self, _trainer: Any, output_dir: str | Path) -> None:
        raise NotImplementedError

    def _save_for_ray(self, trainer: Any, checkpoint_dir: str) -> None:
        self._save(trainer, Path(checkpoint_dir) / f"checkpoint-{trainer.state.global_step}")

    def _load(self, _trainer: Any, checkpoint: str | None) -> None:
        self._resumed_from = checkpoint


class Compression(_Saved):
    """Takes the arguments of `gradwire.torch.compress`, apart from the model and the optimizer.

    Its state is saved and loaded whenever the trainer saves or loads its optimizer's.
    """

    state: State | None = None
    """The state of the collectives, once training has begun."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # The trainer has wrapped the model only just before this call.
        self.state = _frameworks.compressed(parts["model"], parts["optimizer"], self._settings)
        folder, self._resumed_from = self._resumed_from, None
        if folder is not None:
            _frameworks.load_from(folder, self.state)

    def _save(self, _trainer: Any, output_dir: str | Path) -> None:
        if self.state is not None:
            _frameworks.save_into(output_dir, self.state)


class DiLoCo(_Saved):
    """Makes the trainer's job a site. It takes the arguments of `gradwire.torch.DiLoCo`, apart from
    the model and the optimizer, and its state goes into the trainer's checkpoints.

    The schedule follows the job's step. When that reaches the trainer's last step, the sites
    synchronize and training ends.
    """

    sites: Sites | None = None
    """The sites, once training has begun."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        given = parts["model"], parts["optimizer"], [parts["lr_scheduler"]]
        self.sites = _frameworks.between_sites(*given, self._settings)
        self._is_synchronized = False
        folder, self._resumed_from = self._resumed_from, None
        if folder is not None:
            _frameworks.load_sites_from(folder, self.sites)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self.sites and (self.sites.step >= state.max_steps or control.should_training_stop):
            # The last checkpoint is written before `on_train_end`, and should have the mean.
            self.on_train_end(args, state, control)
            control.should_training_stop = True
            control.should_save |= args.save_strategy != "no"

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self.sites and not self._is_synchronized:
            self._is_synchronized = True
            self.sites.synchronize()

    def _save(self, _trainer: Any, output_dir: str | Path) -> None:
        if self.sites is not None:
            _frameworks.save_sites_into(output_dir, self.sites)


def _follow(method: str, with_this: str) -> None:
    """A callback is not told where a checkpoint is, and is not called for all of them."""
    plain = getattr(Trainer, method)

    @functools.wraps(plain)
    def followed(trainer: Any, *args: Any, **kwargs: Any) -> None:
        plain(trainer, *args, **kwargs)
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, _Saved):
                getattr(callback, with_this)(trainer, *args, **kwargs)

    setattr(Trainer, method, followed)


_follow("_save_optimizer_and_scheduler", "_save")
_follow("_tune_save_checkpoint", "_save_for_ray")
_follow("_load_optimizer_and_scheduler", "_load")
