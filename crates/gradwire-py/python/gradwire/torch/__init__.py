"""Compressed gradients for PyTorch.

state = gradwire.torch.compress(model, optimizer)  # a DDP, FSDP2 or HSDP model
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .._gradwire import codec_name
from .._packing import Packed, decode, encode, is_lossless
from . import _ddp, _fsdp, _zero
from ._collectives import all_gather, all_reduce, reduce_scatter
from ._ddp import hook
from ._saved import older
from ._sites import DiLoCo
from ._state import State, channel_of
from ._training import Optimizers, told
from ._weights import WeightReceiver, WeightSender

__all__ = [
    "DiLoCo",
    "Packed",
    "State",
    "WeightReceiver",
    "WeightSender",
    "all_gather",
    "all_reduce",
    "compress",
    "decode",
    "encode",
    "hook",
    "reduce_scatter",
]

older.let_pickles_find(hook)


def compress(
    model: torch.nn.Module,
    optimizer: Optimizers | None = None,
    weight_codec: str = "lossless",
    weight_copy: str = "host",
    **settings: Any,
) -> State:
    """Compresses the gradients that a DDP, FSDP2 or HSDP model sends, and returns its state.

        model = fully_shard(model)  # or DistributedDataParallel(model)
        optimizer = torch.optim.AdamW(model.parameters())
        state = gradwire.torch.compress(model, optimizer)

    Call it on every rank, after wrapping the model and before its first step. The model may be
    compiled. In a job of one process it changes nothing.

    Args:
        model: The wrapped model, which also gives the process groups.
        optimizer: One optimizer or a list, which decides each parameter's codec; see `State`.
        weight_codec: How the weights of FSDP2 and ZeroRedundancyOptimizer cross between hosts.
            With `lossless`, each host keeps a copy of the model, and only changes cross. `exact`
            sends them whole and needs no copy. A lossy codec, such as `rot8`, packs FSDP2's
            trained matrices.
        weight_copy: Where that copy is: in `host` memory, or on the `gpu`, which is faster.
        settings: The other arguments of `State`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if settings.get("process_group") is not None:
        raise ValueError(
            "compress takes the process groups from the model; leave process_group out"
        )
    # Importing FSDP takes a second, so classes are known by name.
    kinds = {each: {kind.__name__ for kind in type(each).__mro__} for each in model.modules()}
    sharded = [each for each in kinds if "FSDPModule" in kinds[each]]
    # `DDP` is the class that the composable `replicate` gives to a module.
    replicated = [e for e in kinds if isinstance(e, DistributedDataParallel) or "DDP" in kinds[e]]
    if dist.is_initialized() and dist.get_world_size() > 1:
        _check_wrappers(model, set().union(*kinds.values()), bool(sharded or replicated), optimizer)
    if weight_copy not in ("host", "gpu"):
        raise ValueError(f"weight_copy must be 'host' or 'gpu', not {weight_copy!r}")
    weight_codec = "lossless" if is_lossless(weight_codec) else codec_name(weight_codec)
    state = State(optimizer=optimizer, **settings)
    if sharded:
        told.of_model(model)
        _fsdp.install(channel_of(state), sharded, weight_codec, weight_copy)
    if replicated:
        _ddp.install(state, replicated)
        if weight_codec == "lossless":
            _zero.serve(channel_of(state), weight_copy)
    return state


def _check_wrappers(model: object, kinds: set[str], is_wrapped: bool, optimizer: object) -> None:
    if "FullyShardedDataParallel" in kinds:
        raise TypeError(
            "gradwire cannot serve FullyShardedDataParallel; shard the model with "
            "torch.distributed.fsdp.fully_shard instead"
        )
    if "DeepSpeedEngine" in kinds or "DeepSpeed" in type(optimizer).__name__:
        raise TypeError(
            "gradwire cannot serve DeepSpeed, which takes no other collectives; "
            "train with FSDP2 or DistributedDataParallel instead"
        )
    if not is_wrapped:
        raise TypeError(
            f"this {type(model).__name__} is not distributed; wrap it in DistributedDataParallel, "
            "or call fully_shard on it, and pass the result"
        )
