"""Compression for the `Trainer` of Hugging Face's transformers, under DDP or FSDP2.

trainer = Trainer(model, arguments, callbacks=[gradwire.transformers.Compression()], ...)
"""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from .torch import State, _adapter

__all__ = ["Compression"]


class Compression(TrainerCallback):
    """Takes the arguments of `gradwire.torch.compress`, apart from the model and the optimizer.

    Its state goes into each of the trainer's checkpoints. A callback is not told which checkpoint a
    run resumes from, so it looks in `arguments.resume_from_checkpoint`, or else in the checkpoint
    of that step under `arguments.output_dir`.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self.state: State | None = None
        """The state of the collectives, once training has begun."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # The trainer has wrapped the model only just before this call.
        self.state = _adapter.compress_wrapped(parts["model"], parts["optimizer"], self._settings)
        if state.global_step > 0:
            named = args.resume_from_checkpoint
            is_folder = isinstance(named, str) and Path(named).is_dir()
            _adapter.load_from(named if is_folder else _checkpoint(args, state), self.state)

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self.state is not None:
            _adapter.save_into(_checkpoint(args, state), self.state)


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir) / f"checkpoint-{state.global_step}"
