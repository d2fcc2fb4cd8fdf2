"""FSDP2's collectives: the all-gather of weights and the reduce-scatter of gradients, or under
HSDP the all-reduce between replicas."""

import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.futures import Future

from ._bucket import Bucket, Call, Entry, Policy
from ._channel.transport import connect, plain_all_gather
from ._optimizers import DEFAULT, Setting
from ._run import HOOK, WEIGHTS
from ._state import State, run_of

SMALLEST_CODED_SHARD = 256
"""A smaller shard of a parameter is sent exactly, as it would leave most of a block empty."""
EXACT = Setting("exact")

# FSDP's classes for these are private, and differ between versions of PyTorch.
FsdpParam = Any
FsdpGroup = Any


def install(state: State, modules: Sequence[FSDPModule], weight_codec: str) -> None:
    # Modules that were sharded together, as a list, share one group of parameters.
    found = {id(group): (module, group) for module in modules for group in _groups_of(module)}
    parameters = [parameter for _, group in found.values() for parameter in group.fsdp_params]
    if not parameters:
        raise ValueError("fully_shard manages none of this model's parameters")
    numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
    for module, group in found.values():
        gradients = Gradients(state, group, numbers)
        if getattr(group.mesh_info, "replicate_mesh_size", 1) == 1:
            module.set_custom_all_gather(Weights(state, group, numbers, weight_codec))  # type: ignore[arg-type]
            module.set_custom_reduce_scatter(ReduceScatter(gradients))  # type: ignore[arg-type]
        elif hasattr(module, "set_custom_all_reduce"):
            module.set_custom_all_reduce(AllReduce(gradients))  # type: ignore[arg-type]
        else:
            mesh = group.mesh_info
            mesh.replicate_process_group = Replicas(
                gradients, mesh.mesh.get_group(mesh.replicate_mesh_dim)
            )


def _groups_of(module: FSDPModule) -> list[FsdpGroup]:
    state: Any = module._get_fsdp_state()
    groups = (
        state._fsdp_param_groups
        if hasattr(state, "_fsdp_param_groups")
        else [state._fsdp_param_group]
    )
    if len(groups) > 1:
        raise ValueError(
            f"{type(module).__name__} shards its parameters over several meshes, for which "
            "FSDP takes no other collectives; call fully_shard on each mesh's submodules"
        )
    return [group for group in groups if group is not None]


def _entries(
    parameters: Sequence[FsdpParam],
    settings: Sequence[Setting],
    numbers: dict[int, int],
    shards: int,
) -> tuple[Entry, ...]:
    """FSDP's buffer holds every parameter's first shard, then every one's second, and so on.
    Each shard is a tensor of its own here, so that no parameter shares a block with another."""
    return tuple(
        Entry(
            tuple(parameter.padded_sharded_param_size),
            numbers[id(parameter)] * shards + shard,
            *setting,
        )
        for shard in range(shards)
        for parameter, setting in zip(parameters, settings, strict=True)
    )


def _names(parameters: Sequence[FsdpParam], shards: int) -> list[str]:
    return [str(parameter._param_fqn) for parameter in parameters] * shards


class Allocator:
    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class Gradients:
    """Reduces the gradients of one of FSDP's groups of parameters."""

    def __init__(self, state: State, group: FsdpGroup, numbers: dict[int, int]) -> None:
        self.state, self.group, self.numbers = state, group, numbers

    def reduce(
        self,
        collective: str,
        input: torch.Tensor,
        output: torch.Tensor,
        ranks: dist.ProcessGroup,
        op: Any,
    ) -> None:
        run, parameters = run_of(self.state, input), _parameters_being_reduced()
        divides = op != dist.ReduceOp.SUM and op != dist.ReduceOp.AVG
        if divides and self.group.gradient_divide_factor is None:
            raise ValueError(f"FSDP asked for {op}, which gradwire does not know")
        sums, ids = op != dist.ReduceOp.AVG, tuple(map(id, parameters))

        def plan() -> Bucket:
            settings = [self._setting(parameter.sharded_param) for parameter in parameters]
            shards = ranks.size() if collective == "reduce_scatter" else 1
            call = Call(
                collective, sums, input.dtype, _entries(parameters, settings, self.numbers, shards)
            )
            bucket = run.new_bucket(ranks, input.device, call, SMALLEST_CODED_SHARD)
            bucket.names = _names(parameters, shards)
            run.watch_optimizers(bucket, [[parameter.sharded_param] for parameter in parameters])
            return bucket

        run.enter_pass(ids)
        bucket = run.gradient_bucket((input.dtype, input.device, sums), ids, ranks, plan)
        if job := run.job(bucket, HOOK, bucket.link.next_turn(), input, output):
            bucket.link.run(job)
        # FSDP's one other op is a sum whose terms are first divided by the user's factor.
        if divides:
            output.div_(self.group.gradient_divide_factor)

    def _setting(self, parameter: torch.Tensor) -> Setting:
        settings = self.state._run.settings
        setting, is_small = (
            settings.rule.setting_of(parameter),
            parameter.numel() < settings.policy.exact_below,
        )
        return EXACT if is_small and setting == DEFAULT else setting


def _parameters_being_reduced() -> list[FsdpParam]:
    """FSDP's buffer holds only the parameters that got a gradient, and a custom collective is not
    told which. The function that calls it has the list."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "foreach_reduce":
        frame = frame.f_back
    if frame is None or "fsdp_params" not in frame.f_locals:
        raise RuntimeError(
            f"gradwire does not know how the FSDP of PyTorch {torch.__version__} reduces"
        )
    return list(frame.f_locals["fsdp_params"])


class ReduceScatter(Allocator):
    def __init__(self, gradients: Gradients) -> None:
        self.gradients = gradients

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        self.gradients.reduce("reduce_scatter", input_tensor, output_tensor, group, op)


class AllReduce(Allocator):
    def __init__(self, gradients: Gradients) -> None:
        self.gradients = gradients

    def __call__(
        self, tensor: torch.Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        self.gradients.reduce("all_reduce", tensor, tensor, group, op)


class Replicas:
    """Stands in for HSDP's group of replicas, where PyTorch has no `set_custom_all_reduce`.

    `set_all_reduce_hook` cannot serve, since it runs in addition to HSDP's own all-reduce.
    """

    def __init__(self, gradients: Gradients, group: dist.ProcessGroup) -> None:
        self.gradients, self.group = gradients, group

    def allreduce(self, tensors: list[torch.Tensor], options: Any) -> None:
        self.gradients.reduce("all_reduce", tensors[0], tensors[0], self.group, options.reduceOp)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.group, name)


class Arrival(dist.Work):
    def __init__(self, future: Future[torch.Tensor]) -> None:
        super().__init__()
        self.future = future

    def wait(self, timeout: Any = None) -> bool:
        self.future.wait()
        return True


class Weights(Allocator):
    """Gathers the weights of one of FSDP's groups of parameters.

    The seed is the same in every step, so the gathered weights depend on the master weights alone.
    The forward pass, its recomputation, the backward pass and a resumed run thus all see the same.
    """

    def __init__(self, state: State, group: FsdpGroup, numbers: dict[int, int], codec: str) -> None:
        self.state, self.group, self.numbers, self.codec = state, group, numbers, codec
        self.buckets: dict[tuple[Any, ...], Bucket] = {}

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        run, shard, whole = run_of(self.state, input_tensor), input_tensor, output_tensor
        # With a number for `reshard_after_forward`, the backward pass gathers from a smaller group
        # what the forward pass has decoded already. To code that again would change it.
        is_coded = (
            self.codec != "exact"
            and group is self.group.mesh_info.shard_process_group
            and self._holds_plain_weights(shard)
        )
        if not is_coded:
            if shard.nbytes % 4:
                return plain_all_gather(whole, shard, group, async_op=async_op)
            # The exact codec would widen 16-bit values, but it copies 32-bit words as they are.
            shard, whole = shard.view(torch.float32), whole.view(torch.float32)
        progress = run.progress
        identity = (group, is_coded, shard.dtype, len(shard), progress.flat, progress.row_scales)
        bucket = self.buckets.get(identity)
        if bucket is None:
            bucket = self._plan(group, shard, is_coded)
            bucket.hosts = bucket.poll((progress.seed, 0), {}).hosts()
            self.buckets[identity] = bucket
        link = bucket.link
        when, sample = (progress.seed, 0), run.sample(bucket, bucket.coded, WEIGHTS)
        job = bucket.job(bucket.coded, when, link.next_turn(), shard, whole, run.loss_scale, sample)
        run.count(bucket.coded.traffic, bucket.plain_bytes)
        if async_op:
            return Arrival(link.start(job))
        link.run(job)
        return None

    def _holds_plain_weights(self, shard: torch.Tensor) -> bool:
        length = sum(math.prod(each.padded_sharded_param_size) for each in self.group.fsdp_params)
        if shard.is_floating_point() and shard.itemsize > 1 and len(shard) == length:
            return True
        warnings.warn(
            "FSDP gathers some modules' weights as bytes, since they have several types or a "
            "format of their own, so those travel uncompressed; "
            "a MixedPrecisionPolicy(param_dtype=...) gives them one type",
            stacklevel=1,
        )
        return False

    def _plan(self, group: dist.ProcessGroup, shard: torch.Tensor, is_coded: bool) -> Bucket:
        run, parameters = self.state._run, self.group.fsdp_params
        if is_coded:
            # A norm's weights lie close together, and differ by less than a codec's noise.
            least, weights = (
                run.settings.policy.exact_below,
                [each.sharded_param for each in parameters],
            )
            settings = [
                EXACT if each.dim() < 2 or each.numel() < least else DEFAULT for each in weights
            ]
            entries = _entries(parameters, settings, self.numbers, group.size())
        else:
            entries = tuple(Entry((len(shard),), rank, "exact") for rank in range(group.size()))
        policy = Policy(self.codec, None, SMALLEST_CODED_SHARD, False, run.progress.row_scales)
        call = Call("all_gather", False, shard.dtype, entries)
        bucket = Bucket(connect(group, shard.device), policy, run.progress.flat, call)
        bucket.names = _names(parameters if is_coded else parameters[:1], group.size())
        return bucket
