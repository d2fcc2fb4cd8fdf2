"""Compressed gradients for slow networks.

`encode` and `decode` pack NumPy arrays and PyTorch tensors. `gradwire.torch` compresses a training
job, and `gradwire.gpu_select` chooses and locks GPUs on a shared machine. `import gradwire` alone
does not import PyTorch.
"""

from . import gpu_select
from ._gradwire import VERSION as _VERSION
from ._packing import Packed, decode, encode

__all__ = ["Packed", "decode", "encode", "gpu_select"]
__version__ = _VERSION
