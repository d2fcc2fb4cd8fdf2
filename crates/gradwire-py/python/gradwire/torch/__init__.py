"""Compressed gradients for PyTorch.

state = gradwire.torch.State()
ddp_model.register_comm_hook(state, gradwire.torch.hook)
"""

from .._packing import Packed, decode, encode
from ._collectives import all_gather, all_reduce, reduce_scatter
from ._hook import hook
from ._state import State

__all__ = [
    "Packed",
    "State",
    "all_gather",
    "all_reduce",
    "decode",
    "encode",
    "hook",
    "reduce_scatter",
]
