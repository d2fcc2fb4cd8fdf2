"""One call that sets up compression for a model, however it is distributed."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .._gradwire import codec_name
from ._hook import PYTHON_REDUCER, hook
from ._optimizers import Optimizers
from ._state import State

OLDEST_TORCH_FOR_FSDP = "2.11"


def compress(
    model: torch.nn.Module,
    optimizer: Optimizers | None = None,
    weight_codec: str = "rot8",
    **settings: Any,
) -> State:
    """Compresses what a DDP, FSDP2 or HSDP model sends between hosts, and returns its state.

        model = fully_shard(model)  # or DistributedDataParallel(model)
        optimizer = torch.optim.AdamW(model.parameters())
        state = gradwire.torch.compress(model, optimizer)

    Call it on every rank, after wrapping the model and before its first step. The model may be
    compiled. Under HSDP, the shard group's collectives stay exact.

    Args:
        model: The wrapped model, which also gives the process groups.
        optimizer: One optimizer or a list, which decides each parameter's codec; see `State`.
        weight_codec: The codec of the weights that FSDP2 gathers, or `exact`.
        settings: The other arguments of `State`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if settings.get("process_group") is not None:
        raise ValueError(
            "compress takes the process groups from the model; leave process_group out"
        )
    weight_codec, state = codec_name(weight_codec), State(optimizer=optimizer, **settings)
    # Importing FSDP takes a second, so its classes are known by name until one is found.
    kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    replicated = [
        module for module in model.modules() if isinstance(module, DistributedDataParallel)
    ]
    if "FullyShardedDataParallel" in kinds:
        raise TypeError(
            "gradwire cannot serve FullyShardedDataParallel; shard the model with "
            "torch.distributed.fsdp.fully_shard instead"
        )
    if not replicated and "FSDPModule" not in kinds:
        raise TypeError(
            f"this {type(model).__name__} is not distributed; wrap it in DistributedDataParallel, "
            "or call fully_shard on it, and pass the result"
        )
    if any(getattr(ddp, "_use_python_reducer", False) for ddp in replicated):
        raise TypeError(PYTHON_REDUCER)
    if "FSDPModule" in kinds:
        _compress_shards(model, state, weight_codec)
    for ddp in replicated:
        ddp.register_comm_hook(state, hook)
    return state


def _compress_shards(model: torch.nn.Module, state: State, weight_codec: str) -> None:
    if torch.__version__ < OLDEST_TORCH_FOR_FSDP:
        raise RuntimeError(
            f"gradwire needs PyTorch {OLDEST_TORCH_FOR_FSDP} or later for FSDP2, "
            f"not {torch.__version__}"
        )
    from torch.distributed.fsdp import FSDPModule

    from . import _fsdp

    modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
    _fsdp.install(state, modules, weight_codec)
