"""The saved form of a DiLoCo run, and the one-way migration from its first format.

`torch.distributed.checkpoint` loads only the keys that a new object has, keeps one rank's value for
each, and does not look inside tuples. So each shard has one key, and all else is inside a tuple.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._arrays import whole_number

FORMAT = 2
NO_SITE = 2**32


class Saved(NamedTuple):
    """A tensor is known by its number in `Site`."""

    step: int
    outer_steps: int
    skipped: int
    unreported: int
    """The skipped outer steps that the run has yet to report and recover from."""
    site: int
    anchor: Tensor
    momentum: Tensor
    weights: dict[int, Tensor]
    """This site's trained parameters and buffers, and the other parameters that have changed."""
    unmerged: list[tuple[int, int, Tensor]]
    """The changes under way, each after its start in the anchor and the step that it is due."""
    edited: list[int]
    frozen: list[int]
    wanted: list[int]
    calm: list[int]
    trust: list[float]
    """That in each band of each fragment."""
    missed: int
    """The job's steps that the site's loop has not counted."""


class Model(NamedTuple):
    """What a state must fit. The trained parameters come before the buffers."""

    tensors: list[Tensor]
    buffers: range
    fragments: int


def write(saved: Saved, shard: str) -> dict[str, Any]:
    def copy(tensor: Tensor) -> Tensor:
        return tensor.to("cpu", copy=True)

    saved = saved._replace(
        anchor=copy(saved.anchor),
        momentum=copy(saved.momentum),
        weights={number: copy(each) for number, each in saved.weights.items()},
        unmerged=[(start, due, copy(sent)) for start, due, sent in saved.unmerged],
    )
    return {"format": FORMAT, shard: ({**saved._asdict(), "has_nan": _has_nan(saved)},)}


def read(given: Mapping[str, Any], shard: str, model: Model) -> Saved:
    """Raises a ValueError unless `given` is a sound state of this model."""
    try:
        if given["format"] not in (1, FORMAT):
            raise ValueError(f"it has format {given['format']!r}; this version reads 1 to {FORMAT}")
        if shard not in given:
            others = [key for key in given if key != "format"]
            raise ValueError(f"it holds {others}, and this rank needs {shard!r}")
        (fields,) = given[shard]
        fields = _from_1(fields, model) if given["format"] == 1 else fields
        saved = Saved(*(fields[name] for name in Saved._fields))
        _check(saved, model)
        # A site that is saved after its loss was NaN says so, and recovers once it is loaded.
        is_damaged = not fields["has_nan"] and _has_nan(saved)
        if is_damaged or not (saved.anchor.isfinite().all() and saved.momentum.isfinite().all()):
            raise ValueError("it has values that are not finite")
        return saved
    except KeyError as missing:
        raise ValueError(f"cannot load DiLoCo's state: it has no {missing}") from None
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load DiLoCo's state: {error}") from None


def _check(saved: Saved, model: Model) -> None:
    for name in Saved._fields[:5]:
        whole_number(getattr(saved, name), name)
    whole_number(abs(saved.missed), "missed")
    numbers = {*saved.weights, *saved.edited, *saved.frozen, *saved.wanted}
    fits = (
        {*range(model.buffers.stop)} <= {*saved.weights} <= numbers <= {*range(len(model.tensors))}
    )
    if (
        not fits
        or len([whole_number(each, "a count") for each in saved.calm]) != model.buffers.start
    ):
        raise ValueError(
            f"it has {len(saved.weights)} trained parameters and buffers, "
            f"and the model has {model.buffers.stop}"
        )
    if not all(0 <= each <= 1 for each in saved.trust):
        raise ValueError("its trust is not between 0 and 1")
    for number, each in saved.weights.items():
        _check_shape(each, model.tensors[number].shape)
    for each in saved.anchor, saved.momentum:
        _check_shape(each, [_length(model.tensors[: model.buffers.start])])
    for start, due, sent in saved.unmerged:
        whole_number(start + 1, "a start"), whole_number(due, "a step")
        _check_shape(sent, [len(sent)])


def _check_shape(tensor: Any, shape: Sequence[int]) -> None:
    if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"it has a {type(tensor).__name__} in the place of a dense tensor")
    if list(tensor.shape) != list(shape):
        raise ValueError(f"a tensor has shape {list(tensor.shape)}, and not {list(shape)}")


def _has_nan(saved: Saved) -> bool:
    tensors = [*saved.weights.values(), *(sent for *_, sent in saved.unmerged)]
    return any(each.isnan().any() for each in tensors)


def _length(tensors: Sequence[Tensor]) -> int:
    return sum(each.numel() for each in tensors)


def _from_1(old: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """Format 1 treated the floating-point buffers as one more fragment, at the anchor's end. Their
    values are among the weights too, so they only have to be averaged in the next period."""
    length = _length(model.tensors[: model.buffers.start])
    buffers = [each for each in model.buffers if model.tensors[each].is_floating_point()]
    _check_shape(old["anchor"], [length + _length([model.tensors[each] for each in buffers])])
    periods, rest = divmod(old["exchanges"], model.fragments + bool(buffers))
    return {
        **old,
        "outer_steps": periods * model.fragments + rest,
        "site": NO_SITE,
        "anchor": old["anchor"][:length],
        "momentum": old["momentum"][:length],
        "weights": dict(enumerate(old["weights"])),
        "unmerged": [each for each in old["unmerged"] if each[0] < length],
        "edited": buffers,
        "frozen": [],
        "wanted": buffers,
        "calm": [2**32] * model.buffers.start,
        "trust": [],
        "missed": 0,
        "has_nan": True,
    }
