"""What the adapters for training frameworks share."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ._compress import compress
from ._ddp import wrappers_of
from ._state import State


def compress_wrapped(model: torch.nn.Module, optimizer: Any, settings: dict[str, Any]) -> State:
    """A framework may hand out the bare model, so this first looks for the DDP around it."""
    parameter = next(model.parameters(), None)
    wrappers = [] if parameter is None else wrappers_of(parameter)
    if len(wrappers) != 1:
        return compress(model, optimizer, **settings)
    # A trainer that is started again keeps its DDP, which takes only one hook.
    hooked = [state for _, state in wrappers[0]._comm_hooks if isinstance(state, State)]
    return hooked[0] if hooked else compress(wrappers[0], optimizer, **settings)


def save_into(folder: str | Path, state: State) -> None:
    """Every rank writes a file of its own, since hosts need not share a file system."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    torch.save(state.state_dict(), _file(folder, dist.get_rank()))


def load_from(folder: str | Path, state: State) -> None:
    """A rank that has no file, as in a job that has grown, takes another rank's progress."""
    file = _file(folder, dist.get_rank())
    own = torch.load(file, weights_only=True) if file.exists() else None
    everyone = gathered(own and {**own, "residuals": {}})
    saved = own or next(filter(None, everyone), None)
    if saved is None:
        warnings.warn(f"{folder} holds no state of gradwire's, so that starts anew", stacklevel=1)
    else:
        state.load_state_dict(saved)


def gathered(own: Any) -> list[Any]:
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return everyone


def _file(folder: str | Path, rank: int) -> Path:
    return Path(folder) / f"gradwire_{rank}.pt"
