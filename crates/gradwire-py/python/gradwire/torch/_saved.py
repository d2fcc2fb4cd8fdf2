"""A run's progress, and its saved forms.

`torch.distributed.checkpoint` loads only the keys that a new `State` has, fails on a key that the
checkpoint lacks, keeps one rank's value for each key, and looks inside dictionaries and lists but
not inside tuples. So format 2 has no keys but those of format 1, apart from one for each rank's
residuals, and it puts whatever can grow inside a tuple.
"""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from .._arrays import whole_number
from ._feedback import OWNER, SENDER, Kept, Part

FORMAT = 2


@dataclass
class Progress:
    seed: int
    flat: bool
    row_scales: bool
    numbers_by_model: bool = True
    """Whether parameters are numbered by their order in the model, or as DDP presents them."""
    step: int = 0
    bytes_sent: int = 0
    bytes_saved: int = 0
    bytes_between_hosts: int = 0
    warmed: dict[str, int] = field(default_factory=dict)
    """The exact steps that the hook and each named tensor have had."""
    all_warmed: int = 0
    """Exact steps that count for all. Format 1 has only this."""
    residual_ranks: int = 0
    """The number of ranks that had residuals when this was saved."""
    residuals: dict[int, dict[str, Kept]] = field(default_factory=dict)
    """For each global rank, its residuals by name. A running job has only its own."""


_COUNTS = ("bytes_between_hosts", "all_warmed", "residual_ranks")
_SWITCHES = ("flat", "row_scales", "numbers_by_model")


def write(progress: Progress) -> dict[str, Any]:
    added = {name: getattr(progress, name) for name in _COUNTS + _SWITCHES}
    return {
        "format": (FORMAT, {**added, "warmed": dict(progress.warmed)}),
        "seed": progress.seed,
        "step": progress.step,
        "bytes_sent": progress.bytes_sent,
        "bytes_saved": progress.bytes_saved,
        "residuals": {
            f"rank {rank}": ({name: _write_kept(each.settled()) for name, each in kept.items()},)
            for rank, kept in progress.residuals.items()
        },
    }


def read(saved: Mapping[str, Any], group: dist.ProcessGroup | None) -> Progress:
    """Raises a ValueError if `saved` is not a saved state."""
    try:
        version, added = (
            saved["format"] if isinstance(saved["format"], tuple) else (saved["format"], {})
        )
        if whole_number(version, "format") not in (1, FORMAT):
            raise ValueError(f"it has format {version!r}; this version reads 1 to {FORMAT}")
        progress = Progress(
            whole_number(saved["seed"], "seed"),
            flat=True,
            row_scales=False,
            step=whole_number(saved["step"], "step"),
            bytes_sent=operator.index(saved["bytes_sent"]),
            bytes_saved=operator.index(saved["bytes_saved"]),
        )
        if version == 1:
            _add_format_1(progress, saved, group)
        else:
            _add_format_2(progress, saved, added)
        return progress
    except KeyError as missing:
        raise ValueError(f"cannot load the state: it has no {missing}") from None
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load the state: {error}") from None


def _add_format_1(
    progress: Progress, saved: Mapping[str, Any], group: dist.ProcessGroup | None
) -> None:
    progress.numbers_by_model, progress.all_warmed = False, progress.step
    if not saved["residuals"].items():
        return
    rank, progress.residual_ranks = (whole_number(n, "a rank") for n in saved["rank_and_ranks"])
    if isinstance(group, dist.ProcessGroup) and rank < group.size():
        rank = dist.get_global_rank(group, rank)
    for old in saved["residuals"].values():
        if len(old["sender"]) != math.prod(old["shape"]):
            raise ValueError(f"a saved residual does not fit its shape {old['shape']}")
    progress.residuals[rank] = {
        name: _read_kept(
            {**old, "parts": [(SENDER, 0, old["sender"]), (OWNER, old["start"], old["owner"])]}
        )
        for name, old in saved["residuals"].items()
    }


def _add_format_2(progress: Progress, saved: Mapping[str, Any], added: Mapping[str, Any]) -> None:
    for name in _COUNTS:
        setattr(progress, name, whole_number(added[name], name))
    for name in _SWITCHES:
        if not isinstance(added[name], bool):
            raise ValueError(f"{name} must be True or False")
        setattr(progress, name, added[name])
    progress.warmed = {
        name: whole_number(steps, "a count") for name, steps in added["warmed"].items()
    }
    for key, (kept,) in saved["residuals"].items():
        rank = whole_number(int(key.removeprefix("rank ")), "a rank")
        progress.residuals[rank] = {name: _read_kept(each) for name, each in kept.items()}


def _write_kept(kept: Kept) -> dict[str, Any]:
    parts = [[kind, start, _host_copy(values, 1)] for kind, start, values in kept.parts]
    return {"shape": list(kept.shape), "scale": _host_copy(kept.scale, 0), "parts": parts}


def _read_kept(saved: Mapping[str, Any]) -> Kept:
    shape, parts = [whole_number(size, "a size") for size in saved["shape"]], []
    for kind, start, values in saved["parts"]:
        part = Part(
            whole_number(kind, "a kind"), whole_number(start, "start"), _host_copy(values, 1)
        )
        if part.kind not in (SENDER, OWNER) or part.start + len(part.values) > math.prod(shape):
            raise ValueError(f"a saved residual does not fit its shape {shape}")
        parts.append(part)
    return Kept(shape, _host_copy(saved["scale"], 0), parts)


def _host_copy(tensor: torch.Tensor, axes: int) -> torch.Tensor:
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    if not is_dense or tensor.is_meta or not tensor.is_floating_point() or tensor.dim() != axes:
        role = "residual must be a vector" if axes else "loss scale must be a scalar"
        raise ValueError(f"a saved {role}, as a dense floating-point tensor")
    return tensor.detach().to("cpu", copy=True)
