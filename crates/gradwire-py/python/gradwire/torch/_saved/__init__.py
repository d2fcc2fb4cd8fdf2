"""The saved form of a channel's progress. `older.py` turns earlier forms into this one.

`torch.distributed.checkpoint` loads only the keys that a new `State` has, fails on a key that the
checkpoint lacks, keeps one rank's value for each key, and looks inside dictionaries and lists but
not inside tuples. So all formats have the same keys, apart from one for each rank's residuals, and
whatever can grow is inside a tuple.
"""

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from ..._arrays import whole_number
from .._channel.progress import OWNER, SENDER, Kept, Part, Progress, Sizes
from .._training import KINDS, Stepper
from . import older

FORMAT = 3


def write(progress: Progress, steppers: Mapping[int, Stepper]) -> dict[str, Any]:
    """Apart from the residuals, the result can be written as JSON."""
    added = {
        "bytes_between_hosts": progress.bytes_between_hosts,
        "residual_ranks": progress.residual_ranks,
        "warmed": dict(progress.warmed),
        "optimizers": [[key, *stepper] for key, stepper in steppers.items()],
    }
    return {
        "format": (FORMAT, added),
        "seed": progress.seed,
        "step": progress.step,
        "bytes_sent": progress.bytes_sent,
        "bytes_saved": progress.bytes_saved,
        "residuals": {
            f"rank {rank}": ({name: _write_kept(each) for name, each in kept.items()},)
            for rank, kept in progress.residuals.items()
        },
    }


def read(
    saved: Mapping[str, Any], group: dist.ProcessGroup | None
) -> tuple[Progress, dict[int, Stepper]]:
    """Raises a ValueError if `saved` is not a saved state."""
    try:
        saved = older.upgraded(saved, group)
        version, added = saved["format"]
        if version != FORMAT:
            raise ValueError(f"it has format {version!r}; this version reads 1 to {FORMAT}")
        progress = Progress(
            whole_number(saved["seed"], "seed"),
            whole_number(saved["step"], "step"),
            operator.index(saved["bytes_sent"]),
            operator.index(saved["bytes_saved"]),
            whole_number(added["bytes_between_hosts"], "bytes_between_hosts"),
            {label: whole_number(steps, "a count") for label, steps in added["warmed"].items()},
            whole_number(added["residual_ranks"], "residual_ranks"),
        )
        for key, (kept,) in saved["residuals"].items():
            rank = whole_number(int(key.removeprefix("rank ")), "a rank")
            # A framework's checkpoint may hold the residuals of all ranks.
            if not dist.is_initialized() or rank == dist.get_rank():
                progress.residuals[rank] = {name: _read_kept(each) for name, each in kept.items()}
        steppers = {
            whole_number(key, "a key"): Stepper(
                KINDS[KINDS.index(kind)], float(momentum), str(name)
            )
            for key, kind, momentum, name in added["optimizers"]
        }
        return progress, steppers
    except KeyError as missing:
        raise ValueError(f"cannot load the state: it has no {missing}") from None
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load the state: {error}") from None


def _write_kept(kept: Kept) -> dict[str, Any]:
    kept.settle()
    scale = kept.sizes.scale
    return {
        "shape": list(kept.shape),
        "scale": None if scale is None else _host_copy(scale, "loss scale", ()),
        "usual": list(kept.sizes.usual),
        "parts": [
            [kind, start, _host_copy(values, "residual")] for kind, start, values in kept.parts
        ],
    }


def _read_kept(saved: Mapping[str, Any]) -> Kept:
    shape, parts = [whole_number(size, "a size") for size in saved["shape"]], []
    for kind, start, values in saved["parts"]:
        values = _host_copy(values, "residual")
        part = Part(whole_number(kind, "a kind"), whole_number(start, "start"), values)
        if part.kind not in (SENDER, OWNER) or part.start + len(values) > math.prod(shape):
            raise ValueError(f"a saved residual does not fit its shape {shape}")
        parts.append(part)
    scale = None if saved["scale"] is None else _host_copy(saved["scale"], "loss scale", ())
    usual = [float(saved["usual"][kind]) for kind in (SENDER, OWNER)]
    if not all(0 <= size < math.inf for size in usual):
        raise ValueError(f"the usual sizes of a residual must be finite, not {usual}")
    return Kept(shape, Sizes(scale, usual), parts)


def _host_copy(tensor: Any, role: str, shape: tuple[int, ...] | None = None) -> torch.Tensor:
    """Without `shape`, any vector will do."""
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    fits = is_dense and (tensor.dim() == 1 if shape is None else tensor.shape == shape)
    if not fits or tensor.is_meta or not tensor.is_floating_point():
        wanted = "a vector" if shape is None else f"of shape {list(shape)}"
        raise ValueError(f"a saved {role} must be {wanted}, as a dense floating-point tensor")
    copy: torch.Tensor = tensor.detach().to("cpu", copy=True)
    return copy
