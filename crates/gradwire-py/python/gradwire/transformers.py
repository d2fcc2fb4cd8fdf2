"""Compression for the `Trainer` of Hugging Face's transformers, under DDP or FSDP2.

trainer = Trainer(model, arguments, callbacks=[gradwire.transformers.Compression()], ...)
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from . import _frameworks
from .torch import State

__all__ = ["Compression"]


class Compression(TrainerCallback):
    """Takes the arguments of `gradwire.torch.compress`, apart from the model and the optimizer.

    Its state is saved and loaded whenever the trainer saves or loads its optimizer's.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self._resumed_from: str | None = None
        self.state: State | None = None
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

    def _save_for_ray(self, trainer: Any, checkpoint_dir: str) -> None:
        self._save(trainer, Path(checkpoint_dir) / f"checkpoint-{trainer.state.global_step}")

    def _load(self, _trainer: Any, checkpoint: str | None) -> None:
        self._resumed_from = checkpoint


def _follow(method: str, with_this: Callable[..., None]) -> None:
    """A callback is not told where a checkpoint is, and is not called for all of them."""
    plain = getattr(Trainer, method)

    @functools.wraps(plain)
    def followed(trainer: Any, *args: Any, **kwargs: Any) -> None:
        plain(trainer, *args, **kwargs)
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, Compression):
                with_this(callback, trainer, *args, **kwargs)

    setattr(Trainer, method, followed)


_follow("_save_optimizer_and_scheduler", Compression._save)
_follow("_tune_save_checkpoint", Compression._save_for_ray)
_follow("_load_optimizer_and_scheduler", Compression._load)
