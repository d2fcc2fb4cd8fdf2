"""Compression and local steps for Lightning, under DDP or the FSDP2 of `ModelParallelStrategy`.

Give the trainer one of the two callbacks:

    trainer = Trainer(strategy="ddp", callbacks=[gradwire.lightning.Compression()])
"""

import importlib
import importlib.util
from typing import Any

from . import _frameworks
from .torch import DiLoCo as Sites
from .torch import State

__all__ = ["Compression", "DiLoCo"]

# Lightning is published under two names, and each one's trainer wants a callback of its own class.
_NAMES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_INSTALLED = [module for package, module in _NAMES.items() if importlib.util.find_spec(package)]
_CALLBACKS = [importlib.import_module(module).Callback for module in _INSTALLED or ["lightning"]]


class Compression(*_CALLBACKS):  # type: ignore[misc]
    """Takes the arguments of `gradwire.torch.compress`, apart from the model and the optimizer.

    Its state, with every rank's residuals, goes into each of the trainer's checkpoints. The first
    rank collects those in host memory. A second `fit` of one module goes on with its state.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self._loaded: dict[str, Any] = {}
        self._trained: Any = None
        """The module that the state is for."""
        self.state: State | None = None
        """The state of the collectives, once training has begun."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        before = self.state if pl_module is self._trained else None
        # Lightning's own `ddp_comm_hook` would do nothing on a CPU, and nothing for FSDP2.
        state = _frameworks.compressed(trainer.strategy.model, trainer.optimizers, self._settings)
        if self._loaded:
            state.load_state_dict(self._loaded)
        elif before is not None and before is not state:
            # Each `fit` wraps the module in a new DDP.
            state.load_state_dict(before.state_dict())
        self.state, self._trained, self._loaded = state, pl_module, {}

    def state_dict(self) -> dict[str, Any]:
        """Lightning calls this on every rank, and keeps what the first one returns."""
        if self._loaded or self.state is None:
            return self._loaded
        return _frameworks.with_all_residuals(self.state.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict


class DiLoCo(*_CALLBACKS):  # type: ignore[misc]
    """Makes the trainer's job a site. It takes the arguments of `gradwire.torch.DiLoCo`, apart from
    the model and the optimizer, and its state goes into the trainer's checkpoints.

    Schedulers with `interval="step"` follow the job's step. Training ends when that reaches
    `max_steps`, or with this site's last epoch, and the sites then synchronize.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self._loaded: dict[str, Any] = {}
        self._is_synchronized = False
        self.sites: Sites | None = None
        """The sites, once training has begun."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        configs = trainer.lr_scheduler_configs
        schedulers = [c.scheduler for c in configs if (c.interval, c.frequency) == ("step", 1)]
        given = trainer.strategy.model, trainer.optimizers, schedulers
        self.sites = _frameworks.between_sites(*given, self._settings)
        if self._loaded:
            _frameworks.load_own_shard(self._loaded, self.sites)
        self._loaded, self._is_synchronized = {}, False

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if self.sites and 0 < trainer.max_steps <= self.sites.step:
            # The last checkpoint is written before `on_train_end`, and should have the mean.
            self.on_train_end(trainer, pl_module)
            trainer.should_stop = True

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self.sites and not self._is_synchronized:
            self._is_synchronized = True
            self.sites.synchronize()

    def state_dict(self) -> dict[str, Any]:
        """Lightning calls this on every rank, and keeps what the first one returns."""
        if self._loaded or self.sites is None:
            return self._loaded
        return _frameworks.with_all_shards(self.sites.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict
