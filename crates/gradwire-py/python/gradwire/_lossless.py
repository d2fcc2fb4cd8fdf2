"""The lossless codec on any array. Values on a GPU are coded by way of host memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _arrays, _gradwire

Bytes = NDArray[np.uint8]


def bytes_of(array: Any) -> Bytes:
    """An array's bytes in row-major order. They are a view if it is contiguous and on the host."""
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    import torch

    on_host = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    flat: Bytes = on_host.as_strided((on_host.numel(),), (1,)).view(torch.uint8).numpy()
    return flat


def fill(array: Any, values: Bytes) -> None:
    """Gives a contiguous array these bytes, unless they are its own."""
    if isinstance(array, np.ndarray) or not array.is_cuda:
        if (own := bytes_of(array)).ctypes.data != values.ctypes.data:
            own[:] = values
    else:
        import torch

        array.detach().view(-1).view(torch.uint8).copy_(torch.tensor(values, device="cpu"))


def _extent(values: Bytes) -> tuple[int, int]:
    return values.ctypes.data, values.nbytes


def checksum(values: Bytes) -> int:
    return _gradwire.checksum(_extent(values))


def encode(dtype: str, values: Bytes, base: Bytes | None) -> bytes:
    earlier = None if base is None else _extent(base)
    return _gradwire.encode_lossless(_arrays.host(), dtype, _extent(values), earlier)


def decode(dtype: str, packed: Bytes, values: Bytes, has_base: bool) -> None:
    _gradwire.decode_lossless(_arrays.host(), dtype, _extent(packed), _extent(values), has_base)
