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
    """The codec that was used, which is `exact` if the one that was asked for could not be."""
    shape: tuple[int, ...]
    """The shape of the values."""
    dtype: str
    """The type of the values: float16, bfloat16, float32 or float64, or any for `lossless`."""
    seed: int = 0
    """The seed that `encode` was given."""


def encode(
    values: Array,
    codec: str = "rot4",
    *,
    seed: int = 0,
    residual: Array | None = None,
    base: Array | None = None,
) -> Packed[Array]:
    """Packs a contiguous NumPy array or tensor, on the device where it is.

        packed = gradwire.encode(values, "rot4", seed=step)
        values = gradwire.decode(packed)

    Values that the codec would ruin, such as a mask of `-inf`, are packed with `exact` instead, and
    the result's `codec` says so. To find that out, a call on a GPU waits for the values.

    The errors of the `rot` codecs average out over calls only if each has a new `seed`.

    `residual` gives error feedback: it is added to the values, and then replaced by what was lost.
    It has their shape, holds float32 (float64 for float64 values), and starts as zeros.

    `lossless` keeps every bit of any type. With `base`, an earlier version of the values that the
    receiver has too, it packs only their changes. On a GPU it waits to learn their size.

    Raises:
        TypeError: If the values have a type that the codec does not take.
        ValueError: If a device, layout, shape or codec is wrong.
    """
    if is_lossless(codec, base):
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
    if is_lossless(packed.codec, base):
        return _decode_lossless(packed, source._replace(dtype=packed.dtype, shape=shape), out, base)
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


def is_lossless(codec: Any, base: Any = None) -> bool:
    is_named = isinstance(codec, str) and codec.lower() == "lossless"
    if base is not None and not is_named:
        raise ValueError(f"only the lossless codec takes a base, not {codec}")
    return is_named


def _check_like(array: Any, role: str, other: _arrays.CheckedArray, write: bool = False) -> None:
    checked = _arrays.inspect(array, role, [other.dtype], write=write)
    _arrays.check_same_device(other, checked, f"{role} and the other arrays")
    _check_shape(checked, other.shape, role)


def _encode_lossless(values: Any, base: Any) -> Packed[Any]:
    source = _arrays.inspect(values, "the input", None)
    if base is not None:
        _check_like(base, "the base", source)
    if isinstance(values, np.ndarray):
        data = np.frombuffer(_lossless.encode(source.dtype, values, base), np.uint8).copy()
    else:
        encoding = _lossless.Encoding(source.dtype, values, base)
        data = encoding.packed(int(encoding.size))
    return Packed(data, "lossless", source.shape, source.dtype)


def _decode_lossless(packed: Packed[Any], wanted: _arrays.CheckedArray, out: Any, base: Any) -> Any:
    out = _arrays.empty(packed.data, wanted.shape, wanted.dtype) if out is None else out
    _check_like(out, "the output", wanted, write=True)
    if base is not None and base is not out:
        _check_like(base, "the base", wanted)
        if wanted.device == "cpu":
            _lossless.bytes_of(out)[:] = _lossless.bytes_of(base)
        else:
            out.detach().copy_(base.detach())
    _lossless.decode(wanted.dtype, packed.data, out, base is not None)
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
