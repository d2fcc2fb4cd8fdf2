"""The saved form of a DiLoCo run.

`torch.distributed.checkpoint` loads only the keys that a new object has, keeps one rank's value for
each, and does not look inside tuples. So each shard has one key, and all else is inside a tuple.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._arrays import whole_number

FORMAT = 1


class Unmerged(NamedTuple):
    """An exchange that was under way. It is sent again after loading, with the same seed."""

    start: int
    """Where its fragment starts in the anchor."""
    due: int
    """The step after which it is merged."""
    sent: Tensor


class Saved(NamedTuple):
    step: int
    exchanges: int
    """The number of exchanges that were merged."""
    skipped: int
    unreported: int
    """The skipped outer steps that the run has yet to report and recover from."""
    anchor: Tensor
    momentum: Tensor
    weights: list[Tensor]
    """This site's own trained parameters and buffers."""
    unmerged: list[Unmerged]


def write(saved: Saved, shard: str) -> dict[str, Any]:
    def copy(tensor: Tensor) -> Tensor:
        return tensor.to("cpu", copy=True)

    fields = {
        **saved._asdict(),
        "anchor": copy(saved.anchor),
        "momentum": copy(saved.momentum),
        "weights": [copy(each) for each in saved.weights],
        "unmerged": [[start, due, copy(sent)] for start, due, sent in saved.unmerged],
    }
    return {"format": FORMAT, shard: (fields,)}


def read(given: Mapping[str, Any], shard: str, anchor: Tensor, weights: Sequence[Tensor]) -> Saved:
    """Raises a ValueError unless `given` is the saved state of tensors like these."""
    try:
        if given["format"] != FORMAT:
            raise ValueError(f"it has format {given['format']!r}; this version reads {FORMAT}")
        if shard not in given:
            others = [key for key in given if key != "format"]
            raise ValueError(f"it holds {others}, and this rank needs {shard!r}")
        (fields,) = given[shard]
        if len(fields["weights"]) != len(weights):
            raise ValueError(
                f"it has {len(fields['weights'])} trained parameters and buffers, "
                f"and the model has {len(weights)}"
            )
        step, exchanges, skipped, unreported = (
            whole_number(fields[name], name) for name in Saved._fields[:4]
        )
        return Saved(
            step,
            exchanges,
            skipped,
            unreported,
            weights=[
                _shaped(each, own.shape)
                for each, own in zip(fields["weights"], weights, strict=True)
            ],
            anchor=_shaped(fields["anchor"], anchor.shape),
            momentum=_shaped(fields["momentum"], anchor.shape),
            unmerged=[
                Unmerged(
                    whole_number(start, "a start"),
                    whole_number(due, "a step"),
                    _shaped(sent, [len(sent)]),
                )
                for start, due, sent in fields["unmerged"]
            ],
        )
    except KeyError as missing:
        raise ValueError(f"cannot load DiLoCo's state: it has no {missing}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load DiLoCo's state: {error}") from None


def _shaped(tensor: Any, shape: Sequence[int]) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"it has a {type(tensor).__name__} in the place of a dense tensor")
    if list(tensor.shape) != list(shape):
        raise ValueError(f"a tensor has shape {list(tensor.shape)}, and not {list(shape)}")
    return tensor
