"""What the adapters for training frameworks share."""

import io
import json
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ._arrays import FLOATS, dtype_name
from .torch import DiLoCo, State, compress
from .torch._channel.transport import connect
from .torch._private_torch import hooked_states
from .torch._sites.site import WRAPPED_ACROSS_SITES
from .torch._training import told

ATTRIBUTE = "_gradwire_state"


def wrapped(model: torch.nn.Module) -> torch.nn.Module:
    """A framework may hand out the bare model. This gives the newest DDP around it, if any."""
    around = [ddp for ddp in told.ddps if ddp is not model and model in ddp.modules()]
    return around[-1] if around else model


def state_of(model: torch.nn.Module) -> State | None:
    """The state that serves a model already. A trainer that starts again keeps its wrapper."""
    model = wrapped(model)
    own = hooked_states(model) if isinstance(model, DistributedDataParallel) else []
    return next((each for each in own if isinstance(each, State)), getattr(model, ATTRIBUTE, None))


def compressed(model: torch.nn.Module, optimizer: Any, settings: dict[str, Any]) -> State:
    model = wrapped(model)
    state = state_of(model) or compress(model, optimizer, **settings)
    # A model of one process stays as it is, and a DDP holds its hook's state.
    if dist.is_initialized() and not isinstance(model, DistributedDataParallel):
        setattr(model, ATTRIBUTE, state)
    return state


def between_sites(
    model: torch.nn.Module, optimizer: Any, schedulers: list[Any], settings: dict[str, Any]
) -> DiLoCo:
    """`schedulers` are those that the framework steps after each step of the optimizer."""
    model = wrapped(model)
    is_fixed = settings.get("rendezvous") is None and settings.get("process_group") is None
    ranks = model.process_group.size() if isinstance(model, DistributedDataParallel) else 1
    # DiLoCo itself can tell only after a step, which would send all gradients.
    if is_fixed and ranks > 1 and ranks == dist.get_world_size():
        raise ValueError(WRAPPED_ACROSS_SITES)
    by_step = [each for each in schedulers if each and not hasattr(each, "patience")]
    return DiLoCo(model, optimizer, **{"scheduler": by_step, **settings})


def save_sites_into(folder: str | Path, sites: DiLoCo, number: int = 0) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    torch.save(sites.state_dict(), _file(folder, number, "sites_"))


def load_sites_from(folder: str | Path, sites: DiLoCo, number: int = 0) -> None:
    """A DDP site may have grown, and its ranks all have the same state."""
    own, first = _file(folder, number, "sites_"), _file(folder, number, "sites_", rank=0)
    if file := next(filter(Path.exists, [own, first]), None):
        sites.load_state_dict(torch.load(file, weights_only=True))
    else:
        warnings.warn(f"{folder} holds no state of DiLoCo's, so that starts anew", stacklevel=1)


def with_all_shards(saved: dict[str, Any]) -> dict[str, Any]:
    """For the first rank, each shard's saved state as the bytes of a file, which it never opens."""
    (shard,) = saved.keys() - {"format"}
    torch.save(saved, file := io.BytesIO())
    own = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    if not dist.is_initialized():
        return {shard: own}
    link = connect()
    shards, sizes = zip(*link.gather_json([shard, len(own)]), strict=True)
    senders = {*map(shards.index, shards)}
    theirs = [own.new_empty(n * (link.rank == 0 < r and r in senders)) for r, n in enumerate(sizes)]
    link.swap([own if link.rank in senders - {0} else None], theirs)
    return {shard: own} | {name: t for name, t in zip(shards, theirs, strict=True) if len(t)}


def load_own_shard(files: dict[str, torch.Tensor], sites: DiLoCo) -> None:
    shard = sites._site.shard
    # With another shard's state, DiLoCo names what is missing.
    file = files.get(shard, next(iter(files.values()))).cpu().numpy().tobytes()
    sites.load_state_dict(torch.load(io.BytesIO(file), weights_only=True))


def save_into(folder: str | Path, state: State, number: int = 0) -> None:
    """Every rank writes a file of its own, since hosts need not share a file system."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    torch.save(state.state_dict(), _file(folder, number))


def load_from(folder: str | Path, state: State, number: int = 0) -> None:
    """A rank that has no file, as in a job that has grown, takes another rank's progress."""
    file, own = _file(folder, number), None
    if file.exists():
        state.load_state_dict(torch.load(file, weights_only=True))
        own = {**state.state_dict(), "residuals": {}}
    found = [*filter(None, connect().gather_json(own) if dist.is_initialized() else [own])]
    if not found:
        warnings.warn(f"{folder} holds no state of gradwire's, so that starts anew", stacklevel=1)
    elif own is None:
        state.load_state_dict(found[0])


def with_all_residuals(saved: dict[str, Any]) -> dict[str, Any]:
    """Gives the first rank's saved state the residuals of all ranks, in host memory."""
    if not dist.is_initialized():
        return saved
    link, (outline, values) = connect(), _taken_apart(saved["residuals"])
    sizes = link.gather_json([len(outline), len(values)])
    own = torch.cat([torch.frombuffer(bytearray(outline), dtype=torch.uint8), values])
    theirs = [own.new_empty(sum(size) * (link.rank == 0 < i)) for i, size in enumerate(sizes)]
    link.swap([own if link.rank else None], theirs)
    residuals = dict(saved["residuals"])
    for blob, (length, _) in zip(theirs, sizes, strict=True):
        if len(blob):
            residuals |= _put_together(blob[:length].numpy().tobytes(), blob[length:])
    return {**saved, "residuals": residuals}


def _taken_apart(residuals: dict[str, Any]) -> tuple[bytes, torch.Tensor]:
    """JSON, and the bytes of the tensors. Nothing that another rank sends is ever unpickled."""
    pieces = [torch.empty(0, dtype=torch.uint8)]

    def set_aside(tensor: torch.Tensor) -> dict[str, Any]:
        pieces.append(tensor.reshape(-1).view(torch.uint8))
        return {"tensor": [FLOATS.index(dtype_name(tensor.dtype)), tensor.shape]}

    return json.dumps(residuals, default=set_aside).encode(), torch.cat(pieces)


def _put_together(outline: bytes, values: torch.Tensor) -> dict[str, Any]:
    def take(fields: dict[str, Any]) -> Any:
        nonlocal values
        if fields.keys() != {"tensor"}:
            return fields
        tensor = torch.empty(fields["tensor"][1], dtype=getattr(torch, FLOATS[fields["tensor"][0]]))
        tensor.view(-1).view(torch.uint8).copy_(values[: tensor.nbytes])
        values = values[tensor.nbytes :]
        return tensor

    return {rank: tuple(kept) for rank, kept in json.loads(outline, object_hook=take).items()}


def _file(folder: str | Path, number: int, kind: str = "", rank: int | None = None) -> Path:
    """`number` tells the states of several models apart."""
    if rank is None:
        rank = dist.get_rank() if dist.is_initialized() else 0
    return Path(folder) / f"gradwire_{kind}{rank}{f'_{number}' * bool(number)}.pt"
