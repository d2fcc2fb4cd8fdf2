"""What the adapters for training frameworks share."""

import json
import warnings
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ._arrays import FLOATS, dtype_name
from .torch import State, compress
from .torch._channel.transport import Link, connect
from .torch._private_torch import hooked_states
from .torch._training import told

PIECE = 2**25
"""The bytes that the first rank takes from all others at a time, which may cross its GPU."""

_states: WeakKeyDictionary[torch.nn.Module, State] = WeakKeyDictionary()


def wrapped(model: torch.nn.Module) -> torch.nn.Module:
    """A framework may hand out the bare model. This gives the newest DDP around it, if any."""
    parameter = next(model.parameters(), None)
    return [model, *([] if parameter is None else told.ddps_of(parameter))][-1]


def state_of(model: torch.nn.Module) -> State | None:
    """The state that serves a model already. A trainer that starts again keeps its wrapper."""
    model = wrapped(model)
    hooked = hooked_states(model) if isinstance(model, DistributedDataParallel) else []
    return next((each for each in hooked if isinstance(each, State)), _states.get(model))


def compressed(model: torch.nn.Module, optimizer: Any, settings: dict[str, Any]) -> State:
    state = state_of(model) or compress(wrapped(model), optimizer, **settings)
    _states[wrapped(model)] = state
    return state


def save_into(folder: str | Path, state: State, number: int = 0) -> None:
    """Every rank writes a file of its own, since hosts need not share a file system."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    torch.save(state.state_dict(), _file(folder, number))


def load_from(folder: str | Path, state: State, number: int = 0) -> None:
    """A rank that has no file, as in a job that has grown, takes another rank's progress."""
    file, text = _file(folder, number), b""
    if file.exists():
        state.load_state_dict(torch.load(file, weights_only=True))
        text = json.dumps({**state.state_dict(), "residuals": {}}).encode()
    texts = _world().gather_bytes(text) if dist.is_initialized() else [text]
    if not any(texts):
        warnings.warn(f"{folder} holds no state of gradwire's, so that starts anew", stacklevel=1)
    elif not text:
        state.load_state_dict(json.loads(max(texts)))


def with_all_residuals(saved: dict[str, Any]) -> dict[str, Any]:
    """Gives the first rank's saved state the residuals of all ranks, in host memory."""
    if not dist.is_initialized():
        return saved
    link, (outline, values) = _world(), _taken_apart(saved["residuals"])
    sizes = [
        json.loads(each) for each in link.gather_bytes(b"[%d, %d]" % (len(outline), len(values)))
    ]
    own = torch.cat([torch.frombuffer(bytearray(outline), dtype=torch.uint8), values])
    theirs = [own.new_empty(sum(size) * (link.rank == 0 < i)) for i, size in enumerate(sizes)]
    step, others = PIECE // link.ranks, [None] * (link.ranks - 1)
    for start in range(0, max(map(sum, sizes)), step):
        sent, *received = (each[start : start + step] for each in [own, *theirs])
        outgoing = [sent if link.rank and len(sent) else None, *others]
        link.swap(outgoing, [each if len(each) else None for each in received])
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


def _world() -> Link:
    assert dist.group.WORLD is not None
    return connect(dist.group.WORLD)


def _file(folder: str | Path, number: int) -> Path:
    """`number` tells the states of several models apart."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    return Path(folder) / f"gradwire_{rank}{f'_{number}' * bool(number)}.pt"
