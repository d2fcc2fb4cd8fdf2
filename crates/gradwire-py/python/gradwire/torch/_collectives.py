"""DDP's hook, and the collectives for hand-written loops."""

import warnings
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future

from .. import _arrays
from ._bucket import Bucket, Entry
from ._link import finished
from ._state import State


# DDP inspects this signature: it wants the name `bucket`, and these annotations as objects.
def hook(state: State, bucket: GradBucket) -> Future[torch.Tensor]:
    """Averages a bucket of gradients. Pass it to `DistributedDataParallel.register_comm_hook`."""
    _check_state(state)
    buffer = bucket.buffer()
    state._enter_bucket(bucket.index())
    if buffer.is_sparse:
        future = _average_sparse(state, buffer)
    else:
        planned = state._bucket_of(bucket.parameters(), buffer)
        if planned.link.ranks == 1 or not planned.length:
            future = finished(buffer)
        else:
            future = planned.link.start(state._job(planned, buffer))
    if bucket.is_last():
        state._end_step()
    return future


def _average_sparse(state: State, gradient: torch.Tensor) -> Future[torch.Tensor]:
    """A sparse gradient is small already, so it goes as DDP would send it."""
    share = gradient.div_(dist.get_world_size(state._group))
    work = dist.all_reduce(share, group=state._group, async_op=True)
    mean: Future[torch.Tensor] = work.get_future().then(lambda done: done.value()[0])
    return mean


@overload
def all_reduce(
    tensor: torch.Tensor, state: State, *, name: str | None = None, async_op: Literal[False] = False
) -> None: ...
@overload
def all_reduce(
    tensor: torch.Tensor, state: State, *, name: str | None = None, async_op: Literal[True]
) -> Future[torch.Tensor]: ...
def all_reduce(
    tensor: torch.Tensor, state: State, *, name: str | None = None, async_op: bool = False
) -> Future[torch.Tensor] | None:
    """Replaces a contiguous or channels-last tensor with its mean over ranks, the same bits on all.

    With error feedback, `name` says whose residual to use; unnamed tensors of one shape share one.
    With `async_op`, leave the tensor alone until you have waited for the future that is returned.
    """
    _check_state(state)
    values, order = _in_memory_order(tensor)
    entries = [Entry(_inspect(values, "the tensor").shape, 0, state._codec_of(tensor))]
    bucket = state._loose_bucket(values, entries, _label("all_reduce", name, values), True, order)
    _warn_of_shared_residuals(state, bucket, name)
    return _reduce(state, bucket, tensor, None, async_op)


@overload
def reduce_scatter(
    output: torch.Tensor,
    input: torch.Tensor,
    state: State,
    *,
    name: str | None = None,
    async_op: Literal[False] = False,
) -> None: ...
@overload
def reduce_scatter(
    output: torch.Tensor,
    input: torch.Tensor,
    state: State,
    *,
    name: str | None = None,
    async_op: Literal[True],
) -> Future[torch.Tensor]: ...
def reduce_scatter(
    output: torch.Tensor,
    input: torch.Tensor,
    state: State,
    *,
    name: str | None = None,
    async_op: bool = False,
) -> Future[torch.Tensor] | None:
    """Writes the mean over ranks of this rank's shard of `input` to `output`.

    `input` holds one shard for each rank, back to back. The options are those of `all_reduce`.
    """
    _check_state(state)
    whole = _inspect(input, "the input")
    shard = _inspect(output, "the output", whole.dtype)
    _arrays.check_same_device(whole, shard, "the input and the output")
    ranks = dist.get_world_size(state._group)
    if ranks > 0 and input.numel() != ranks * output.numel():
        raise ValueError(
            f"the input has {input.numel()} values, not {output.numel()} for each of {ranks} ranks"
        )
    codec = state._codec_of(input)
    entries = [Entry(shard.shape, rank, codec) for rank in range(ranks)]
    bucket = state._loose_bucket(input, entries, _label("reduce_scatter", name, input), False, 0)
    _warn_of_shared_residuals(state, bucket, name)
    return _reduce(state, bucket, input, output, async_op)


def _reduce(
    state: State, bucket: Bucket, values: torch.Tensor, shard: torch.Tensor | None, async_op: bool
) -> Future[torch.Tensor] | None:
    future = None
    if bucket.link.ranks == 1 or not bucket.length:
        if shard is not None:
            shard.detach().copy_(values.detach().view_as(shard))
        future = finished(values if shard is None else shard) if async_op else None
    elif async_op:
        future = bucket.link.start(state._job(bucket, values, shard))
    else:
        bucket.link.run(state._job(bucket, values, shard))
    state._end_step()
    return future


def _check_state(state: Any) -> None:
    if not isinstance(state, State):
        raise TypeError(f"the state must be a gradwire.torch.State, not {type(state).__name__}")


def _inspect(tensor: Any, role: str, dtype: str | None = None) -> _arrays.Memory:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{role} must be a torch.Tensor, not {type(tensor).__name__}")
    return _arrays.inspect(tensor, role, [dtype] if dtype else _arrays.FLOATS)


def _in_memory_order(tensor: Any) -> tuple[torch.Tensor, int]:
    """A channels-last tensor as a contiguous view, and 1; anything else as it is, and 0."""
    dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    if dense and tensor.dim() in (4, 5) and not tensor.is_contiguous():
        return tensor.movedim(1, -1), 1
    return tensor, 0


def _label(operation: str, name: str | None, values: torch.Tensor) -> str:
    return f"{operation} of shape {list(values.shape)}" if name is None else f"{operation}: {name}"


def _warn_of_shared_residuals(state: State, bucket: Bucket, name: str | None) -> None:
    """A second unnamed shape suggests a loop over layers, where some shapes will repeat."""
    if name is not None or bucket.residuals is None:
        return
    state._unnamed.add(bucket.entries[0].shape)
    if len(state._unnamed) > 1:
        warnings.warn(
            "with error feedback, unnamed tensors of one shape share a residual; pass name=",
            stacklevel=3,
        )
