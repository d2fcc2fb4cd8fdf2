"""Compressed gradients for PyTorch.

`compress` serves a DDP, FSDP2 or HSDP model, and the collectives serve hand-written loops. `DiLoCo`
trains between sites, and `WeightSender` brings a trainer's weights to its inference workers.
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .._gradwire import codec_name
from .._packing import Packed, decode, encode, is_lossless
from . import _ddp, _fsdp, _zero
from ._channel.call import Rule
from ._collectives import all_gather, all_reduce, reduce_scatter
from ._ddp import hook
from ._saved import older
from ._sites import DiLoCo
from ._state import (
    DEFAULT_LEVELS,
    DEFAULT_ROW_SCALES,
    DEFAULT_SEED,
    DEFAULT_WARMUP_STEPS,
    State,
    channel_of,
)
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
    *,
    codec: str | None = None,
    rule: Rule | None = None,
    warmup_steps: int = DEFAULT_WARMUP_STEPS,
    gather_codec: str | None = None,
    exact_below: int | None = None,
    error_feedback: bool | None = None,
    scaler: torch.amp.GradScaler | None = None,
    seed: int = DEFAULT_SEED,
    levels: str = DEFAULT_LEVELS,
    row_scales: bool = DEFAULT_ROW_SCALES,
    feedback_decay: float | None = None,
    residual_dtype: torch.dtype | None = None,
    process_group: None = None,
) -> State:
    """Compresses the gradients that a DDP, FSDP2 or HSDP model sends, and returns its state.

        model = fully_shard(model)  # or DistributedDataParallel(model)
        optimizer = torch.optim.AdamW(model.parameters())
        state = gradwire.torch.compress(model, optimizer)

    Call it on every rank, after wrapping the model and before its first step. The model may be
    compiled. In a job of one process it changes nothing.

    Args:
        model: The wrapped model, which also gives the process groups.
        optimizer: One optimizer or a list, which decides each parameter's codec. Without it, a
            parameter's optimizer is known only from its first step on.
        weight_codec: How the weights of FSDP2 and ZeroRedundancyOptimizer cross between hosts.
            With `lossless`, each host keeps a copy of the model, and only changes cross. `exact`
            sends them whole and needs no copy. A lossy codec, such as `rot8`, packs FSDP2's
            trained matrices.
        weight_copy: Where that copy is: in `host` memory, or on the `gpu`, which is faster.
        codec: One codec for all tensors, such as `rot2` or `exact`. By default each gradient gets
            the codec that suits its optimizer: `rot4` for Adam and SGD, `rot5` with error feedback
            for Muon, and `rot8` for one that gradwire does not know.
        rule: Other codecs for some parameters: a mapping from modules or parameters to codecs, or
            a function from a parameter to a codec or None.
        warmup_steps: The number of steps that are sent exactly before compression begins. In the
            collectives, each `name` has its own count.
        gather_codec: Another codec of the same family, for the mean on its way back and for
            `all_gather`. With `levels="auto"`, an all-reduce between two hosts or two ranks uses it
            only if it is narrower than `codec`.
        exact_below: Tensors with fewer values are sent exactly, unless the rule names them. By
            default that is 4,096, but many small matrices, such as LoRA's, are packed together.
        error_feedback: Whether to keep what a step loses, as a residual, and add it to the next
            step. By default the `cntk` codecs do, and so do the parameters of Muon. The residuals
            take at most 1 + 1/ranks float32 copies of the gradients.
        scaler: A `GradScaler` whose scale all residuals follow. The residuals of gradients follow
            the scaler in use even without this.
        seed: Picks the random signs of the `rot` codecs.
        levels: With `auto`, the ranks of a host sum their values without loss, and send one packed
            copy to the other hosts. With `flat`, every rank packs and sends its own.
        row_scales: Whether the `rot` codecs scale each row and column of a matrix first. A strong
            row or column then adds no noise to the others, and a row of zeros stays zero.
        feedback_decay: The share of a residual that is kept for the next step. By default it is 1,
            or for `rot` codecs the optimizer's momentum, in which the noise then cancels.
        residual_dtype: `torch.float32`, or `torch.bfloat16` for half the memory. By default it is
            float32, or bfloat16 for `rot` codecs and an optimizer with a momentum.
        process_group: Must be None, since the groups are the model's. Only `State` takes one.

    Raises:
        TypeError: If the model is not wrapped, or is under FSDP1 or DeepSpeed.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if process_group is not None:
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
    state = State(
        codec,
        rule=rule,
        warmup_steps=warmup_steps,
        gather_codec=gather_codec,
        exact_below=exact_below,
        error_feedback=error_feedback,
        scaler=scaler,
        seed=seed,
        levels=levels,
        row_scales=row_scales,
        optimizer=optimizer,
        feedback_decay=feedback_decay,
        residual_dtype=residual_dtype,
    )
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
