"""The bytes of an update of weights, which docs/file-formats.md defines."""

import json
import math
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._arrays import whole_number
from ..._lossless import Bytes, checksum

MAGIC, VERSION = b"GWUPDATE", 1
FRAME = struct.Struct("<8sQII")
"""The magic, the checksum of all that follows it, the version, and the size of the header."""
CHECKED_FROM = 16
MOST_HEADER_BYTES = 2**24
DTYPES: dict[str, torch.dtype] = {
    name: each
    for name, each in vars(torch).items()
    if re.fullmatch(r"bool|u?int(8|16|32|64)|(b?float|complex)(16|32|64|128)|float8_\w+", name)
}


class Portion(NamedTuple):
    """A tensor, or the box of it that one rank of a sharded trainer holds."""

    names: list[str]
    """There are several if weights are tied."""
    dtype: str
    shape: list[int]
    box: list[list[int]] | None
    """The start and the end along each axis, or None for the whole tensor."""
    base: int | None
    """The checksum of the values that `packed` changes, if it holds changes."""
    checksum: int
    packed: Any
    """The codec's bytes, or in the header their number."""

    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(*ends) for ends in self.box or [[0, size] for size in self.shape])

    def size(self) -> int:
        return math.prod(each.stop - each.start for each in self.slices())


class Part(NamedTuple):
    """What one rank of the trainer makes. An update is the parts of all its ranks."""

    number: int
    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    portions: Sequence[Portion]


def write(part: Part) -> bytearray:
    listed = [portion._replace(packed=len(portion.packed)) for portion in part.portions]
    header = json.dumps(part._replace(portions=listed), separators=(",", ":")).encode()
    update = bytearray().join([bytes(FRAME.size), header, *(each.packed for each in part.portions)])
    FRAME.pack_into(update, 0, MAGIC, 0, VERSION, len(header))
    whole = checksum(np.frombuffer(update, np.uint8)[CHECKED_FROM:])
    FRAME.pack_into(update, 0, MAGIC, whole, VERSION, len(header))
    return update


def read(update: Any) -> Part:
    """Raises a ValueError unless these are the sound bytes of an update. It copies none of them."""
    data: Bytes = np.frombuffer(update, np.uint8)
    if len(data) < FRAME.size or data[: len(MAGIC)].tobytes() != MAGIC:
        raise ValueError("these bytes are not an update of gradwire's, or are cut short")
    _, expected, version, length = FRAME.unpack_from(data.data)
    if checksum(data[CHECKED_FROM:]) != expected:
        raise ValueError("the update is damaged or cut short: its checksum does not fit")
    if version != VERSION:
        raise ValueError(f"the update has format {version}; this version reads {VERSION}")
    if length > MOST_HEADER_BYTES:
        raise ValueError(f"the update's header has {length} bytes, over {MOST_HEADER_BYTES}")
    try:
        *numbers, listed = json.loads(data[FRAME.size :][:length].tobytes())
        number, index, count = (whole_number(each, "a number") for each in numbers)
        portions, data = [], data[FRAME.size + length :]
        for portion in (_checked(Portion(*fields)) for fields in listed):
            if portion.packed > len(data):
                raise ValueError(f"it lacks bytes of {portion.names[0]!r}")
            portions.append(portion._replace(packed=data[: portion.packed]))
            data = data[portion.packed :]
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"the update's header is wrong: {error}") from None
    return Part(number, index, count, portions)


def _checked(portion: Portion) -> Portion:
    names, shape, box = portion.names, portion.shape, portion.box
    if not isinstance(names, list) or {*map(type, names)} != {str} or portion.dtype not in DTYPES:
        raise ValueError("a tensor has no name, or an unknown type")
    if not isinstance(shape, list) or len(shape) > 64 or any(type(n) is not int for n in shape):
        raise ValueError(f"{names[0]!r} has no shape")
    for size, (start, end) in zip(shape, box or [[0, size] for size in shape], strict=True):
        if not whole_number(start, "a start") <= whole_number(end, "an end") <= size < 2**48:
            raise ValueError(f"a box of {names[0]!r} does not fit its shape {shape}")
    return portion._replace(packed=whole_number(portion.packed, "a size"))
