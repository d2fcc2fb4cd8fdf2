"""Checks arrays and tensors before the native module, which trusts addresses, gets theirs."""

import functools
import operator
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ._gradwire import Processor

FLOATS = ("float16", "bfloat16", "float32", "float64")

Place = tuple[Processor, int]


class CheckedArray(NamedTuple):
    """A dense array that has been checked."""

    extent: tuple[int, int]
    dtype: str
    shape: tuple[int, ...]
    device: str


def inspect(
    array: Any, role: str, dtypes: Sequence[str] | None = FLOATS, *, write: bool = False
) -> CheckedArray:
    """Describes `array`, or raises an error that calls it `role`."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        memory = _inspect_tensor(torch, array, role)
    elif isinstance(array, np.ndarray):
        memory = _inspect_array(array, role, write)
    else:
        raise TypeError(f"{role} must be a tensor or a NumPy array, not {type(array).__name__}")
    if dtypes is not None and memory.dtype not in dtypes:
        raise TypeError(f"{role} must hold {' or '.join(dtypes)}, not {memory.dtype}")
    return memory


def _inspect_array(array: Any, role: str, write: bool) -> CheckedArray:
    if not array.flags.c_contiguous:
        raise ValueError(f"{role} must be C-contiguous; pass numpy.ascontiguousarray of it")
    if array.dtype.hasobject:
        raise TypeError(f"{role} must hold numbers, not objects")
    if write and not array.flags.writeable:
        raise ValueError(f"{role} is read-only")
    return CheckedArray(extent(array), str(array.dtype), array.shape, "cpu")


def _inspect_tensor(torch: Any, tensor: Any, role: str) -> CheckedArray:
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{role} must be on the CPU or a CUDA GPU, not on {tensor.device}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError(f"{role} must be a dense tensor, not a sparse or nested one")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{role} must be a plain tensor, not a {type(tensor).__name__}")
    if not tensor.is_contiguous():
        raise ValueError(f"{role} must be contiguous; pass its .contiguous()")
    if tensor.is_neg():
        raise ValueError(f"{role} is a negated view; pass its .resolve_neg()")
    end = tensor.storage_offset() * tensor.element_size() + tensor.nbytes
    if tensor.nbytes and end > tensor.untyped_storage().nbytes():
        raise ValueError(f"the storage of {role} has been freed or shrunk")
    return CheckedArray(
        extent(tensor), dtype_name(tensor.dtype), tuple(tensor.shape), str(tensor.device)
    )


def extent(array: Any) -> tuple[int, int]:
    """The address and size of an array or a tensor that is known to be dense."""
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr(), array.nbytes


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def wide(dtype: str) -> str:
    """The type of the residuals of `dtype` values."""
    return "float64" if dtype == "float64" else "float32"


def check_same_device(first: CheckedArray, second: CheckedArray, roles: str) -> None:
    if first.device != second.device:
        raise ValueError(f"{roles} must be on one device, not {first.device} and {second.device}")


def whole_number(value: Any, role: str) -> int:
    """`value` as an int that fits 64 unsigned bits."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{role} must be an integer, not {type(value).__name__}") from None
    if not 0 <= number < 2**64:
        raise ValueError(f"{role} must be from 0 to 2**64 - 1, not {number}")
    return number


def empty(like: Any, shape: Sequence[int], dtype: str) -> Any:
    """New memory from the library and on the device of `like`."""
    if not isinstance(like, np.ndarray):
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))
    if dtype == "bfloat16" and dtype not in np.sctypeDict:
        raise TypeError("NumPy has no bfloat16; decode into a tensor with out=")
    return np.empty(shape, dtype)


def host() -> Place:
    """As many threads as PyTorch may use, or every core if it has not been imported."""
    torch = sys.modules.get("torch")
    return _threads(torch.get_num_threads() if torch else 0, os.getpid()), 0


@functools.cache
def _threads(count: int, _process: int) -> Processor:
    # A forked child lacks its parent's threads, so it starts its own.
    return Processor.cpu(count)


gpu = functools.cache(Processor.cuda)


@functools.cache
def own_stream(index: int, _purpose: str) -> Any:
    """The package's stream for one purpose on a GPU. Its priority lets our short kernels go first.

    The codecs keep a little memory for each stream that they have run on, so they never run on a
    stream of the caller's, which might be destroyed.
    """
    return sys.modules["torch"].cuda.Stream(index, priority=-1)


@contextmanager
def running_on(device: str) -> Iterator[Place]:
    """PyTorch's threads, or a stream of that GPU that is kept in order with the current one."""
    if device == "cpu":
        yield host()
        return
    cuda = sys.modules["torch"].cuda
    # A native call makes its GPU current; the guard puts the caller's back.
    with cuda.device(device):
        index, current = cuda.current_device(), cuda.current_stream()
        # The default stream lasts as long as the process.
        if current.cuda_stream == 0:
            yield gpu(index), 0
            return
        own = own_stream(index, "packing")
        own.wait_stream(current)
        try:
            yield gpu(index), own.cuda_stream
        finally:
            current.wait_stream(own)
