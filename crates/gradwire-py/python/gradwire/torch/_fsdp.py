"""The adapter for FSDP2: the all-gather of weights and the reduce-scatter of gradients, or under
HSDP the all-reduce between replicas."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from . import _private_torch as private
from ._channel import Channel
from ._channel.call import Call, Entry, Policy
from ._private_torch import FsdpGroup, Shard


def install(channel: Channel, modules: Sequence[Any], weight_codec: str, copy_on: str) -> None:
    if not hasattr(modules[0], "set_custom_all_gather"):
        raise RuntimeError(
            f"the FSDP2 of PyTorch {torch.__version__} takes no other collectives; "
            "gradwire is tested with 2.11 and later"
        )
    # Modules that were sharded together, as a list, share one group of parameters.
    found = {id(g[0].inner): (each, g) for each in modules if (g := FsdpGroup.all_of(each))}
    if not any(group.shards() for _, groups in found.values() for group in groups):
        raise ValueError("fully_shard manages none of this model's parameters")
    private.watch_fsdp_reductions()
    inner = {each for module in modules for child in module.children() for each in child.modules()}
    for root in (each for each in modules if each not in inner):
        begin, end = (partial(private.untraced(_mark_pass), channel, on) for on in (True, False))
        root.register_forward_pre_hook(begin, prepend=True)
        root.register_forward_hook(end, always_call=True)
    for module, (group, *others) in found.values():
        if others:
            channel.warn(
                "several meshes",
                f"{type(module).__name__} shards its parameters over several meshes, for which "
                "FSDP takes no other collectives, so those travel uncompressed. To compress them, "
                "call fully_shard on each mesh's submodules",
            )
            continue
        gradients = Gradients(channel, group)
        if not group.has_replicas:
            module.set_custom_all_gather(Weights(channel, group, weight_codec, copy_on))
            module.set_custom_reduce_scatter(gradients)
        elif hasattr(module, "set_custom_all_reduce"):
            module.set_custom_all_reduce(gradients)
        else:
            group.stand_in_for_replicas(lambda ranks, own=gradients: Replicas(own, ranks))  # type: ignore[misc]


def _mark_pass(channel: Channel, begins: bool, *_: object) -> None:
    channel.windows.mark_pass(begins)


def _by_rank(entries: Sequence[Entry], ranks: int) -> tuple[Entry, ...]:
    """FSDP's buffer holds every parameter's first shard, then every one's second, and so on.
    Each shard is a tensor of its own here, so that no parameter shares a block with another."""
    return tuple(
        each._replace(key=each.key + rank, matrix=each.key)
        for rank in range(ranks)
        for each in entries
    )


class Allocator:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class Gradients(Allocator):
    """Reduces the gradients of one of FSDP's groups of parameters."""

    def __init__(self, channel: Channel, group: FsdpGroup) -> None:
        self.channel, self.group = channel, group
        self.cuts = 1 if group.has_replicas or not group.shard_group else group.shard_group.size()
        """The shards of each parameter that are in the buffer."""
        for shard in group.shards():
            channel.choices.key_of(shard.identity, self.cuts)

    def __call__(self, *, group: dist.ProcessGroup, op: Any, **tensors: Tensor) -> None:
        """FSDP names one `tensor` to all-reduce, or an `input_tensor` and an `output_tensor`."""
        collective = "all_reduce" if "tensor" in tensors else "reduce_scatter"
        input = tensors["tensor" if "tensor" in tensors else "input_tensor"]
        output = tensors.get("output_tensor", input)
        channel, shards = self.channel, private.shards_being_reduced()
        factor = self.group.divide_factor()
        # FSDP's one other op is a sum whose terms are first divided by the user's factor.
        divides = op != dist.ReduceOp.SUM and op != dist.ReduceOp.AVG
        if divides and factor is None:
            raise ValueError(f"FSDP asked for {op}, which gradwire does not know")
        sums = op != dist.ReduceOp.AVG
        keys = tuple(channel.choices.key_of(shard.identity) for shard in shards)

        def describe() -> Call:
            entries = [
                channel.choices.of_parameter(whole, shape, key)._replace(shard_of=whole.numel())
                for (whole, _, shape, _), key in zip(shards, keys, strict=True)
            ]
            names = tuple(shard.name for shard in shards) * self.cuts
            entries_by_rank = _by_rank(entries, self.cuts)
            return Call(collective, input.dtype, entries_by_rank, sums, True, keys, names)

        begins = channel.enter_pass(keys, group, input)
        plan = channel.plan((keys, input.dtype, sums), describe, group, input)
        channel.reduce(plan, input, output, begins, in_background=False)
        if divides:
            output.div_(factor or 1)


class Replicas:
    """Stands in for HSDP's group of replicas, where PyTorch has no `set_custom_all_reduce`.

    `set_all_reduce_hook` cannot serve, since it runs in addition to HSDP's own all-reduce.
    """

    def __init__(self, gradients: Gradients, group: dist.ProcessGroup) -> None:
        self.gradients, self.group = gradients, group

    def allreduce(self, tensors: list[Tensor], options: Any) -> None:
        self.gradients(tensor=tensors[0], group=self.group, op=options.reduceOp)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.group, name)


class Arrival(dist.Work):
    def __init__(self, future: Future[Tensor]) -> None:
        super().__init__()
        self.future = future

    def wait(self, timeout: Any = None) -> bool:
        self.future.wait()
        return True


class Weights(Allocator):
    """Gathers the weights of one of FSDP's groups of parameters."""

    def __init__(self, channel: Channel, group: FsdpGroup, codec: str, copy_on: str) -> None:
        self.channel, self.group, self.codec = channel, group, codec
        self.copy_on = copy_on if codec == "lossless" else None

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        channel, shard, whole = self.channel, input_tensor, output_tensor
        # With a number for `reshard_after_forward`, the backward pass gathers from a smaller group
        # what the forward pass has decoded already. To code that again would change it.
        is_own_group = group is self.group.shard_group
        is_coded = self.codec not in ("exact", "lossless") and is_own_group
        is_coded = is_coded and self._holds_plain_weights(shard)
        copy_on = self.copy_on if is_own_group else None

        def describe() -> Call:
            # The key makes the vote fail unless all ranks keep a copy, or none does.
            shards, exact = self.group.shards(), [Entry((shard.nbytes,), bool(copy_on), "exact")]
            entries = [*map(self._entry, shards)] if is_coded else exact
            names = tuple(each.name for each in shards[: len(entries)]) * group.size()
            own = channel.settings.policy
            codec, dtype = (self.codec, shard.dtype) if is_coded else ("exact", torch.uint8)
            policy = Policy(codec, None, own.exact_below, False, own.row_scales)
            entries_by_rank = _by_rank(entries, group.size())
            return Call("all_gather", dtype, entries_by_rank, names=names, policy=policy)

        # A loaded state may bring another seed, which the ranks must agree on first.
        key = (self, group, shard.dtype, len(shard), is_coded and channel.progress.seed)
        plan = channel.plan(key, describe, group, shard)
        peek, for_backward = self.group.shard_bytes, private.is_in_backward()
        future = channel.gather(plan, shard, whole, async_op, copy_on, peek, for_backward)
        return None if future is None else Arrival(future)

    def _entry(self, shard: Shard) -> Entry:
        # A norm's weights lie close together, and differ by less than a codec's noise. A frozen
        # parameter need not hold numbers at all: QLoRA keeps its 4-bit codes in one.
        weight, key = shard.parameter, self.channel.choices.key_of(shard.identity)
        codec = None if weight.dim() > 1 and weight.requires_grad else "exact"
        return Entry(shard.shape, key, codec, shard_of=weight.numel())

    def _holds_plain_weights(self, buffer: Tensor) -> bool:
        length = sum(math.prod(shard.shape) for shard in self.group.shards())
        if buffer.is_floating_point() and buffer.itemsize > 1 and len(buffer) == length:
            return True
        self.channel.warn(
            "weight_codec",
            "FSDP gathers some modules' weights as bytes, since they have several types or a "
            "format of their own, so those travel uncompressed; "
            "a MixedPrecisionPolicy(param_dtype=...) gives them one type",
        )
        return False
