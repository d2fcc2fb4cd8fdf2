"""The collectives for hand-written loops."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar, overload

import torch
import torch.distributed as dist
from torch.futures import Future

from .. import _arrays
from ._bucket import Call, Entry
from ._direct import start
from ._small import flat_list
from ._state import State, run_of

Op = str | dist.ReduceOp | dist.ReduceOp.RedOpType
Tensors = TypeVar("Tensors", bound=torch.Tensor | Sequence[torch.Tensor])


@overload
def all_reduce(
    tensor: Tensors,
    state: State,
    op: Op = "mean",
    *,
    name: str | None = None,
    async_op: Literal[False] = False,
) -> None: ...
@overload
def all_reduce(
    tensor: Tensors,
    state: State,
    op: Op = "mean",
    *,
    name: str | None = None,
    async_op: Literal[True],
) -> Future[Tensors]: ...
def all_reduce(
    tensor: Any, state: State, op: Op = "mean", *, name: str | None = None, async_op: bool = False
) -> Future[Any] | None:
    """Replaces a tensor, or each of a list, with its mean over ranks, to the same bits on all.

    Tensors must be contiguous or channels-last. Those of a list travel in one exchange, by way of
    one flat copy, in which many small matrices are packed together. `op` may also be "sum", or
    torch's `ReduceOp.SUM` or `ReduceOp.AVG`.

    `name` says whose residual and warm-up to use; unnamed tensors of one shape share theirs.
    With `async_op`, leave the tensors alone until you have waited for the future that is returned.
    """
    is_list = isinstance(tensor, list | tuple)
    tensors = list(tensor) if is_list else [tensor]
    views = [_in_memory_order(each) for each in tensors]
    memories = [_inspect(view, "each tensor" if is_list else "the tensor") for view in views]
    for memory in memories[1:]:
        _arrays.check_same_device(memories[0], memory, "the tensors")
    if not tensors:
        raise ValueError("the list of tensors is empty")
    run, sums = run_of(state, tensors[0]), _sums(op)
    rule, is_named = run.settings.rule, is_list or name is not None
    parameters = rule.parameters_of(tensors)
    entries = tuple(
        Entry(memory.shape, key, *rule.setting_of(parameter, is_named))
        for key, (parameter, memory) in enumerate(zip(parameters, memories, strict=True))
    )
    order = hash(tuple(view is each for view, each in zip(views, tensors, strict=True))) % 2**64
    if not is_list:
        call = Call("all_reduce", sums, tensor.dtype, entries)
        return start(run, call, name, views[0].shape, tensor, tensor, async_op, order)

    pieces = [view.detach().view(-1) for view in views]
    layout = flat_list(entries, run.shared_settings(parameters))
    flat = layout.flatten(pieces)
    call = Call("all_reduce", sums, flat.dtype, layout.entries)
    future = start(run, call, name, flat.shape, flat, flat, async_op, order)

    def unflatten(values: torch.Tensor) -> Any:
        layout.unflatten(values, pieces)
        return tensor

    if future is not None:
        return future.then(lambda done: unflatten(done.value()))
    unflatten(flat)
    return None


@overload
def reduce_scatter(
    output: torch.Tensor,
    input: torch.Tensor,
    state: State,
    op: Op = "mean",
    *,
    name: str | None = None,
    async_op: Literal[False] = False,
) -> None: ...
@overload
def reduce_scatter(
    output: torch.Tensor,
    input: torch.Tensor,
    state: State,
    op: Op = "mean",
    *,
    name: str | None = None,
    async_op: Literal[True],
) -> Future[torch.Tensor]: ...
def reduce_scatter(
    output: torch.Tensor,
    input: torch.Tensor,
    state: State,
    op: Op = "mean",
    *,
    name: str | None = None,
    async_op: bool = False,
) -> Future[torch.Tensor] | None:
    """Writes the mean over ranks of this rank's shard of `input` to `output`.

    `input` holds one shard for each rank, back to back. The options are those of `all_reduce`.
    """
    entries = _shards(state, (input, "the input"), (output, "the output"), input, name is not None)
    call = Call("reduce_scatter", _sums(op), input.dtype, entries)
    return start(state._run, call, name, input.shape, input, output, async_op)


@overload
def all_gather(
    output: torch.Tensor,
    input: torch.Tensor,
    state: State,
    *,
    name: str | None = None,
    async_op: Literal[False] = False,
) -> None: ...
@overload
def all_gather(
    output: torch.Tensor,
    input: torch.Tensor,
    state: State,
    *,
    name: str | None = None,
    async_op: Literal[True],
) -> Future[torch.Tensor]: ...
def all_gather(
    output: torch.Tensor,
    input: torch.Tensor,
    state: State,
    *,
    name: str | None = None,
    async_op: bool = False,
) -> Future[torch.Tensor] | None:
    """Fills `output` with every rank's `input`, back to back, to the same bits on all ranks.

    Each shard is packed once with the state's `gather_codec`, this rank's own too, and without
    error feedback. The options are those of `all_reduce`.
    """
    entries = _shards(state, (output, "the output"), (input, "the input"), input, False)
    call = Call("all_gather", False, input.dtype, entries)
    return start(state._run, call, name, output.shape, input, output, async_op)


def _shards(
    state: State,
    whole: tuple[torch.Tensor, str],
    shard: tuple[torch.Tensor, str],
    ruled: torch.Tensor,
    has_own_residual: bool,
) -> tuple[Entry, ...]:
    """Checks a tensor that holds one shard for each rank, and one that holds a shard."""
    large = _inspect(*whole)
    small = _inspect(*shard, large.dtype)
    _arrays.check_same_device(large, small, "the input and the output")
    run = run_of(state, ruled)
    ranks, total, each = run.group().size(), whole[0].numel(), shard[0].numel()
    if total != ranks * each:
        raise ValueError(f"{whole[1]} has {total} values, not {each} for each of {ranks} ranks")
    rule = run.settings.rule
    setting = rule.setting_of(rule.parameters_of([ruled])[0], has_own_residual)
    return tuple(Entry(small.shape, rank, *setting) for rank in range(ranks))


def _sums(op: Op) -> bool:
    names = {"sum": dist.ReduceOp.SUM, "mean": dist.ReduceOp.AVG}
    for name, known in names.items():
        if op == (name if isinstance(op, str) else known):
            return name == "sum"
    raise ValueError(f"op must be 'mean', 'sum', ReduceOp.AVG or ReduceOp.SUM, not {op!r}")


def _inspect(tensor: Any, role: str, dtype: str | None = None) -> _arrays.CheckedArray:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{role} must be a torch.Tensor, not {type(tensor).__name__}")
    return _arrays.inspect(tensor, role, [dtype] if dtype else _arrays.FLOATS)


def _in_memory_order(tensor: Any) -> Any:
    """A channels-last tensor as a contiguous view, and anything else as it is."""
    dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    if dense and tensor.dim() in (4, 5) and not tensor.is_contiguous():
        return tensor.movedim(1, -1)
    return tensor
