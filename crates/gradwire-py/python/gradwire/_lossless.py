"""The lossless codec on any array, on the device where that is."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _arrays, _gradwire
from ._arrays import extent

Bytes = NDArray[np.uint8]


def bytes_of(array: Any) -> Bytes:
    """An array's bytes in row-major order. They are a view if it is contiguous and on the host."""
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    import torch

    on_host = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    flat: Bytes = on_host.as_strided((on_host.numel(),), (1,)).view(torch.uint8).numpy()
    return flat


def checksum(values: Bytes) -> int:
    return _gradwire.checksum(extent(values))


def encode(dtype: str, values: Any, base: Any) -> bytes:
    """Packs a dense array in host memory."""
    earlier = None if base is None else extent(base)
    return _gradwire.encode_lossless(_arrays.host(), dtype, extent(values), earlier)


def decode(dtype: str, packed: Any, values: Any, has_base: bool) -> None:
    """Unpacks into a dense array on the device of `packed`, and waits to see if that was sound."""
    if not getattr(values, "is_cuda", False):
        extents = extent(packed), extent(values)
        _gradwire.decode_lossless(_arrays.host(), dtype, *extents, has_base, None)
    elif unpack_each(dtype, [(packed, values)], has_base).item():
        raise ValueError("the packed bytes are damaged, or hold changes and need the base")


def unpack_each(dtype: str, pairs: Sequence[tuple[Any, Any]], has_base: bool) -> Any:
    """Unpacks each pair's first tensor into its second. A GPU is not waited for, and leaves the
    number of blocks that it refuses in the result."""
    if not pairs or not pairs[0][0].is_cuda:
        for pair in pairs:
            decode(dtype, *pair, has_base)
        return None
    refused = pairs[0][0].new_zeros(1, dtype=sys.modules["torch"].int32)
    with _current_stream(refused) as place:
        for packed, values in pairs:
            extents = extent(packed), extent(values)
            _gradwire.decode_lossless(place, dtype, *extents, has_base, extent(refused))
    return refused


class Encoding:
    """Packs a dense tensor in two steps, so that a GPU can tell the size before anyone waits."""

    def __init__(self, dtype: str, values: Any, base: Any) -> None:
        torch = sys.modules["torch"]
        plan_len, self.size_if_unchanged = _gradwire.lossless_sizes(dtype, values.nbytes)
        self._tensors = values, base
        self._arguments = dtype, extent(values), None if base is None else extent(base)
        if values.is_cuda:
            self._plan = values.new_empty(plan_len, dtype=torch.int64)
            with _current_stream(values) as place:
                _gradwire.plan_lossless(place, *self._arguments, extent(self._plan))
        else:
            self._bytes = np.frombuffer(encode(dtype, values, base), np.uint8)
            self._plan = values.new_full([1], len(self._bytes), dtype=torch.int64)
        self.size = self._plan[:1]
        """The number of packed bytes, on the device of the values."""

    def packed(self, size: int) -> Any:
        torch, values = sys.modules["torch"], self._tensors[0]
        if not values.is_cuda:
            return torch.tensor(self._bytes, device="cpu")
        words = values.new_empty(size + -size % 4, dtype=torch.uint8)
        with _current_stream(values) as place:
            _gradwire.write_lossless(place, *self._arguments, extent(self._plan), extent(words))
        return words[:size]


@contextmanager
def _current_stream(tensor: Any) -> Iterator[_arrays.Place]:
    """This codec keeps nothing for a stream, so unlike the others it may run on the caller's."""
    cuda = sys.modules["torch"].cuda
    with cuda.device(tensor.device):
        yield _arrays.gpu(tensor.device.index), cuda.current_stream().cuda_stream
