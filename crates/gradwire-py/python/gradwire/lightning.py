"""Compression for Lightning's `Trainer`, under DDP or the FSDP2 of `ModelParallelStrategy`.

trainer = Trainer(strategy="ddp", callbacks=[gradwire.lightning.Compression()])
"""

import importlib
import importlib.util
from typing import Any

from .torch import State, _adapter

__all__ = ["Compression"]

# Lightning is published under two names, and each one's trainer wants a callback of its own class.
_NAMES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_INSTALLED = [module for package, module in _NAMES.items() if importlib.util.find_spec(package)]
_CALLBACKS = [importlib.import_module(module).Callback for module in _INSTALLED or ["lightning"]]


class Compression(*_CALLBACKS):  # type: ignore[misc]
    """Takes the arguments of `gradwire.torch.compress`, apart from the model and the optimizer.

    Its state, with every rank's residuals, goes into each of the trainer's checkpoints.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self._loaded: dict[str, Any] = {}
        self.state: State | None = None
        """The state of the collectives, once training has begun."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Lightning's own `ddp_comm_hook` would do nothing on a CPU, and nothing for FSDP2.
        self.state = _adapter.compress_wrapped(
            trainer.strategy.model, trainer.optimizers, self._settings
        )
        if self._loaded:
            self.state.load_state_dict(self._loaded)
            self._loaded = {}

    def state_dict(self) -> dict[str, Any]:
        """Lightning calls this on every rank, and keeps what the first one returns."""
        if self.state is None:
            return self._loaded
        saved = self.state.state_dict()
        everyone = _adapter.gathered(saved["residuals"])
        return {
            **saved,
            "residuals": {key: kept for each in everyone for key, kept in each.items()},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict
