"""The adapter for hand-written loops: the collectives."""

import zlib
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.futures import Future

from .. import _arrays
from ._channel import Channel
from ._channel.call import Call, flat_of
from ._state import State, channel_of

Op = str | dist.ReduceOp | dist.ReduceOp.RedOpType
_first_unnamed: WeakKeyDictionary[Channel, str] = WeakKeyDictionary()


def all_reduce(
    tensor: torch.Tensor | Sequence[torch.Tensor],
    state: State,
    op: Op = "mean",
    *,
    name: str | None = None,
    async_op: bool = False,
) -> Future[Any] | None:
    """Replaces a tensor, or each of a list, with its mean over ranks, to the same bits on all.

    Tensors must be contiguous or channels-last. Those of a list travel in one exchange, by way of
    one flat copy, in which many small matrices are packed together. `op` may also be "sum", or
    torch's `ReduceOp.SUM` or `ReduceOp.AVG`.

    Unless the state names a codec, a model's parameters and buffers travel exactly.
    `name` says whose residual and warm-up to use; unnamed tensors of one shape share theirs.

    With `async_op`, leave the tensors alone until you have waited for the future that is returned.
    The first such call of a shape (with error feedback, of a name) waits until the ranks have
    compared their arguments, and later ones return at once. If the ranks then disagree, gloo fails
    the future, and NCCL raises in a later call or in `state_dict`. If their packed sizes differed,
    NCCL itself also fails or times out, and the process group is lost.
    """
    is_list = isinstance(tensor, list | tuple)
    tensors: list[Any] = list(tensor) if is_list else [tensor]
    views = [_in_memory_order(each) for each in tensors]
    memories = [_inspect(view, "each tensor" if is_list else "the tensor") for view in views]
    for memory in memories[1:]:
        _arrays.check_same_device(memories[0], memory, "the tensors")
    if not tensors:
        raise ValueError("the list of tensors is empty")
    channel, sums, is_named = channel_of(state), _sums(op), is_list or name is not None
    described = (
        channel.choices.of_tensor(each, memory.shape, key, is_named)
        for key, (each, memory) in enumerate(zip(tensors, memories, strict=True))
    )
    entries, owners = zip(*described, strict=True)
    order = hash(tuple(view is each for view, each in zip(views, tensors, strict=True))) % 2**64

    def reduce(buffer: torch.Tensor, entries: Any) -> Future[torch.Tensor] | None:
        call = Call("all_reduce", buffer.dtype, entries, sums, all(o is not None for o in owners))
        return _start(channel, call, name, buffer, buffer, async_op, order, owners)

    if is_list:
        flat, vectors = flat_of(channel.settings.policy, entries), [v.view(-1) for v in views]
        future = flat.through([v.detach() for v in vectors], lambda own: reduce(own, flat.entries))
    else:
        future = reduce(views[0], entries)
    if future is None or (not is_list and views[0] is tensor):
        return future
    return future.then(lambda done: (done.value(), tensor)[1])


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
    channel = channel_of(state)
    keys = _shards(channel, (input, "the input"), (output, "the output"))
    entry, owner = channel.choices.of_tensor(input, tuple(output.shape), 0, name is not None)
    entries = tuple(entry._replace(key=key) for key in keys)
    call = Call("reduce_scatter", input.dtype, entries, _sums(op), owner is not None)
    return _start(channel, call, name, input, output, async_op)


def all_gather(
    output: torch.Tensor,
    input: torch.Tensor,
    state: State,
    *,
    name: str | None = None,
    async_op: bool = False,
) -> Future[torch.Tensor] | None:
    """Fills `output` with every rank's `input`, back to back, to the same bits on all ranks.

    Every bit arrives, unless the state names a `codec` or a `gather_codec`. Each shard is then
    packed once, this rank's own too, and without error feedback.
    The options are those of `all_reduce`.
    """
    channel = channel_of(state)
    keys = _shards(channel, (output, "the output"), (input, "the input"))
    entry, _ = channel.choices.of_tensor(input, tuple(input.shape), 0, False)
    policy = channel.settings.policy
    # What is gathered is usually weights, whose noise would not average out.
    if policy.codec is None and policy.gather_codec is None:
        entry = entry._replace(codec=entry.codec or "exact")
    call = Call("all_gather", input.dtype, tuple(entry._replace(key=key) for key in keys))
    return _start(channel, call, name, input, output, async_op)


def _start(
    channel: Channel,
    call: Call,
    name: str | None,
    input: torch.Tensor,
    output: torch.Tensor,
    async_op: bool,
    memory_order: int = 0,
    owners: Sequence[torch.Tensor | None] = (),
) -> Future[torch.Tensor] | None:
    # Saved states know residuals by this label. A sum's are not in the units of a mean's.
    label = f"{call.collective} to a sum" if call.sums else call.collective
    is_list = call.collective == "all_reduce" and len(call.entries) > 1
    if name is not None:
        label += f": {name}"
    elif is_list:
        label += f" of the list {zlib.crc32(str([e.shape for e in call.entries]).encode()):08x}"
    else:
        label += f" of shape {list((output if call.collective == 'all_gather' else input).shape)}"
    is_told_apart = name is not None
    if not is_told_apart and any(entry.optimizer == "muon" for entry in call.entries):
        label, is_told_apart = channel.choices.label_of_list(label, owners), True
    future = channel.call(call, label, input, output, async_op, memory_order)
    channel.choices.note_round(label, is_named=name is not None or is_list)
    # A second unnamed shape suggests a loop over layers, where some shapes will repeat.
    is_shared = not is_told_apart and label in channel.residuals
    if is_shared and _first_unnamed.setdefault(channel, label) != label:
        channel.warn(
            "unnamed",
            "with error feedback, unnamed tensors of one shape share a residual, and memory grows "
            "with each new shape; pass name=, or error_feedback=False for tensors whose shape "
            "varies. state.reset_residuals() frees the memory",
        )
    return future


def _shards(
    channel: Channel, whole: tuple[torch.Tensor, str], shard: tuple[torch.Tensor, str]
) -> range:
    """Checks a tensor that holds one shard for each rank, and one that holds a shard."""
    large = _inspect(*whole)
    small = _inspect(*shard, large.dtype)
    _arrays.check_same_device(large, small, "the input and the output")
    ranks, total, each = channel.group().size(), whole[0].numel(), shard[0].numel()
    if total != ranks * each:
        raise ValueError(f"{whole[1]} has {total} values, not {each} for each of {ranks} ranks")
    return range(ranks)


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
