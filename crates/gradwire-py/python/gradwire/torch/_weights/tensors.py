"""A model's tensors by name, however it is wrapped or sharded."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def named(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and saved buffers, with the names that the plain model gives them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
        (model,) = model.children()
    tensors = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.layout != torch.strided:
            raise TypeError(f"the model's {name} is not a dense tensor with values")
        tensors[name.replace("_orig_mod.", "")] = tensor
    return tensors


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def own_box(tensor: Any) -> tuple[Tensor, list[list[int]]] | None:
    """This rank's values of a DTensor and their box. None if another rank sends the same."""
    place = tensor.device_mesh.get_coordinate()
    if place is None or any(
        at and p.is_replicate() for at, p in zip(place, tensor.placements, strict=True)
    ):
        return None
    if any(type(each).__name__ not in ("Shard", "Replicate") for each in tensor.placements):
        raise ValueError(f"cannot send weights that are placed as {tensor.placements}")
    # This is how a DTensor describes itself to torch.distributed.checkpoint.
    (chunk,) = tensor.__create_chunk_list__()
    box = [[start, start + size] for start, size in zip(chunk.offsets, chunk.sizes, strict=True)]
    return tensor.to_local(), box
