"""Compressed gradients for PyTorch.

state = gradwire.torch.compress(model, optimizer)  # a DDP, FSDP2 or HSDP model
"""

from .._packing import Packed, decode, encode
from ._collectives import all_gather, all_reduce, reduce_scatter
from ._compress import compress
from ._diloco import DiLoCo
from ._hook import hook
from ._state import State

__all__ = [
    "DiLoCo",
    "Packed",
    "State",
    "all_gather",
    "all_reduce",
    "compress",
    "decode",
    "encode",
    "hook",
    "reduce_scatter",
]
