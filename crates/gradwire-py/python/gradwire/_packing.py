"""Packs and unpacks one array."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar, overload

import numpy as np

from . import _arrays, _lossless
from ._gradwire import Layout, codec_name

Array = TypeVar("Array")
Out = TypeVar("Out")


@dataclass(frozen=True, eq=False)
class Packed(Generic[Array]):
    """An encoded array. A receiver can make one from the same five fields."""

    data: Array
    """Exactly the codec's bytes, as a vector of uint8."""
    codec: str
    shape: tuple[int, ...]
    dtype: str
    """The type of the values: float16, bfloat16, float32 or float64, or any for `lossless`."""
    seed: int = 0


def encode(
    values: Array,
    codec: str = "rot4",
    *,
    seed: int = 0,
    residual: Array | None = None,
    base: Array | None = None,
) -> Packed[Array]:
    """Packs a contiguous NumPy array or tensor, on the device where it is.

    Values that the codec would ruin, such as a mask of `-inf`, are packed with `exact` instead, and
    the result's `codec` says so. To find that out, a call on a GPU waits for the values.

    The errors of the `rot` codecs average out over calls only if each has a new `seed`.

    `residual` gives error feedback: it is added to the values, and then replaced by what was lost.
    It has their shape, holds float32 (float64 for float64 values), and starts as zeros.

    `lossless` keeps every bit of any type, and runs on the CPU. With `base`, an earlier version of
    the values that the receiver has too, it packs only their changes.
    """
    if _is_lossless(codec, base):
        if residual is not None:
            raise ValueError("the lossless codec loses nothing, so it takes no residual")
        return _encode_lossless(values, base)
    source = _arrays.inspect(values, "the input")
    seed = _arrays.whole_number(seed, "the seed")
    layout = Layout(codec, source.dtype, source.shape)
    feedback = None
    if residual is not None:
        kept = _arrays.inspect(residual, "the residual", [_arrays.wide(source.dtype)], write=True)
        _arrays.check_same_device(source, kept, "the input and the residual")
        _check_shape(kept, source.shape, "the residual")
        feedback = kept.extent
    if not layout.carries(codec, _largest(values, source, layout)):
        codec = "exact"
        layout = Layout(codec, source.dtype, source.shape)
    data = _arrays.empty(values, [layout.packed_bytes], "uint8")
    target = _arrays.inspect(data, "the packed data", ["uint8"])
    with _arrays.running_on(source.device) as place:
        layout.encode(place, seed, source.extent, feedback, target.extent)
    return Packed(data, codec_name(codec), source.shape, source.dtype, seed)


@overload
def decode(packed: Packed[Array], *, out: None = None, base: Array | None = None) -> Array: ...
@overload
def decode(packed: Packed[Any], *, out: Out, base: Out | None = None) -> Out: ...
def decode(packed: Packed[Any], *, out: Any = None, base: Any = None) -> Any:
    """Unpacks into `out`, or into a new array of the same kind and device as the packed data.

    `base` is the one that `encode` was given. It may be `out` too, which is then updated in place.
    """
    if not isinstance(packed, Packed):
        raise TypeError(f"decode takes a gradwire.Packed, not {type(packed).__name__}")
    source = _arrays.inspect(packed.data, "the packed data", ["uint8"])
    seed = _arrays.whole_number(packed.seed, "the seed")
    shape = tuple(_arrays.whole_number(axis, "an axis") for axis in packed.shape)
    if _is_lossless(packed.codec, base):
        return _decode_lossless(packed, shape, out, base)
    layout = Layout(packed.codec, packed.dtype, shape)
    if source.extent[1] != layout.packed_bytes:
        raise ValueError(
            f"the packed data has {source.extent[1]} bytes, "
            f"but {packed.codec} packs shape {shape} into {layout.packed_bytes}"
        )
    if out is None:
        out = _arrays.empty(packed.data, shape, packed.dtype)
    target = _arrays.inspect(out, "the output", [packed.dtype], write=True)
    _arrays.check_same_device(source, target, "the packed data and the output")
    _check_shape(target, shape, "the output")
    with _arrays.running_on(source.device) as place:
        layout.decode(place, seed, source.extent, target.extent)
    return out


def _is_lossless(codec: Any, base: Any) -> bool:
    is_lossless = isinstance(codec, str) and codec.lower() == "lossless"
    if base is not None and not is_lossless:
        raise ValueError(f"only the lossless codec takes a base, not {codec}")
    return is_lossless


def _bytes_like(array: Any, role: str, dtype: str, shape: tuple[int, ...]) -> _lossless.Bytes:
    _check_shape(_arrays.inspect(array, role, [dtype]), shape, role)
    return _lossless.bytes_of(array)


def _encode_lossless(values: Any, base: Any) -> Packed[Any]:
    _, dtype, shape, _ = _arrays.inspect(values, "the input", None)
    earlier = None if base is None else _bytes_like(base, "the base", dtype, shape)
    packed = _lossless.encode(dtype, _lossless.bytes_of(values), earlier)
    data = _arrays.empty(values, [len(packed)], "uint8")
    _lossless.fill(data, np.frombuffer(packed, np.uint8))
    return Packed(data, "lossless", shape, dtype)


def _decode_lossless(packed: Packed[Any], shape: tuple[int, ...], out: Any, base: Any) -> Any:
    out = _arrays.empty(packed.data, shape, packed.dtype) if out is None else out
    _arrays.inspect(out, "the output", None, write=True)
    values = _bytes_like(out, "the output", packed.dtype, shape)
    if base is not None and base is not out:
        values[:] = _bytes_like(base, "the base", packed.dtype, shape)
    _lossless.decode(packed.dtype, _lossless.bytes_of(packed.data), values, base is not None)
    _lossless.fill(out, values)
    return out


def _largest(values: Any, source: _arrays.CheckedArray, layout: Layout) -> float:
    """The largest magnitude, or NaN if there is one."""
    if source.device == "cpu":
        return layout.largest(_arrays.host(), source.extent)
    if values.numel() == 0:
        return 0.0
    lowest, highest = values.detach().aminmax()
    return float(highest.maximum(-lowest))


def _check_shape(memory: _arrays.CheckedArray, shape: tuple[int, ...], role: str) -> None:
    if memory.shape != shape:
        raise ValueError(f"{role} must have shape {shape}, not {memory.shape}")
