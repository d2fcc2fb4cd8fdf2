"""Every private name of PyTorch's that the package uses. Tested with PyTorch 2.11 and 2.16."""

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo
from torch.autograd import profiler
from torch.nn.parallel import DistributedDataParallel

norms = torch._foreach_norm
copy_each = torch._foreach_copy_
untraced = _disable_dynamo
_UNNAMED = nullcontext()


def named_stage(name: str) -> AbstractContextManager[object]:
    """Names a stage in PyTorch's profiler. That costs microseconds, so only while one runs."""
    is_profiling = profiler._is_profiler_enabled
    return profiler.record_function(f"gradwire::{name}") if is_profiling else _UNNAMED


def nccl_options_like(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Options for a new NCCL group, which has the timeout of `group`."""
    backend: Any = group._get_backend(device)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = getattr(backend, "wrapped_pg", backend).options._timeout
    return options


_gloo_twins: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()


def over_gloo(group: dist.ProcessGroup, device: torch.device) -> dist.ProcessGroup:
    """The group, if gloo serves both the CPU and this device in it, and otherwise one of gloo's
    with the same ranks and timeout. `new_group` would need the ranks outside the group too."""
    if {"cpu:gloo", f"{device.type}:gloo"} <= {*dist.get_backend_config(group).split(",")}:
        return group
    if group not in _gloo_twins:
        c10d: Any = dist
        backend: Any = group._get_backend(group._device_types[0])
        place = c10d.PrefixStore("gradwire", group.get_group_store()), group.rank(), group.size()
        twin, gloo = (
            c10d.ProcessGroup(*place),
            c10d.ProcessGroupGloo(*place, backend.options._timeout),
        )
        twin._set_default_backend(twin.BackendType.GLOO)
        twin._register_backend(torch.device("cpu"), twin.BackendType.GLOO, gloo)
        _gloo_twins[group] = twin
    return _gloo_twins[group]


def backend_config(group: dist.ProcessGroup) -> str:
    return "cpu:gloo,cuda:gloo" if group in _gloo_twins.values() else dist.get_backend_config(group)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's values of a DTensor, or all those of a plain tensor."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Those of each tensor's `local` values."""
    return [getattr(each, "_local_tensor", each).data_ptr() for each in tensors]


def persistent_buffers(model: torch.nn.Module) -> list[Callable[[], torch.Tensor]]:
    """For each buffer that a state_dict holds, a function that gives its present tensor."""
    getters: dict[int, Callable[[], torch.Tensor]] = {
        id(buffer): functools.partial(getattr, module, name)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }
    return list(getters.values())


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether PyTorch holds this tensor elsewhere, as it does a gradient, or has a view of it."""
    storage = tensor.untyped_storage()
    return tensor._use_count() > 1 or torch._C._storage_Use_Count(storage._cdata) > 2


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def after_backward(callback: Callable[[], None]) -> None:
    """Calls back when the running backward pass ends, unless it runs inside another one, as those
    of reentrant activation checkpointing do."""
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def unless_nested() -> None:
        if torch._C._current_autograd_node() is None:
            callback()

    # FSDP reduces its last gradients in callbacks too. Queueing twice puts this one after them.
    if is_in_backward():
        queue(lambda: queue(unless_nested))


def hooked_states(ddp: DistributedDataParallel) -> list[object]:
    return [state for _, state in ddp._comm_hooks]


def reduced_parameters(ddp: DistributedDataParallel) -> list[torch.nn.Parameter]:
    return [each for each in ddp._module_parameters if each.requires_grad]


def has_python_reducer(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._use_python_reducer)


def divides_by_ranks_not_joined(ddp: DistributedDataParallel) -> bool:
    return ddp._join_config.enable and not getattr(ddp, "_divide_by_initial_world_size", True)


class Shard(NamedTuple):
    """This rank's part of a parameter under FSDP2."""

    parameter: torch.Tensor
    name: str
    shape: tuple[int, ...]
    """With the padding that makes it as large on every rank."""
    identity: object
    """Stays the same when FSDP replaces `parameter`, as it does for a model that gets its memory
    after it was sharded."""


def _shards(managed: Sequence[Any]) -> list[Shard]:
    return [
        Shard(each.sharded_param, str(each._param_fqn), tuple(each.padded_sharded_param_size), each)
        for each in managed
    ]


class FsdpGroup:
    """The parameters that FSDP2 gathers and reduces together."""

    def __init__(self, group: Any) -> None:
        self.inner, mesh = group, group.mesh_info
        self.has_replicas: bool = getattr(mesh, "replicate_mesh_size", 1) > 1
        self.shard_group: dist.ProcessGroup | None = getattr(mesh, "shard_process_group", None)

    @staticmethod
    def all_of(module: Any) -> list["FsdpGroup"]:
        """A module has several only if its parameters are on different meshes."""
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None)
        if groups is None:
            groups = [state._fsdp_param_group]
        return [FsdpGroup(group) for group in groups if group is not None]

    def shards(self) -> list[Shard]:
        return _shards(self.inner.fsdp_params)

    def shard_bytes(self) -> torch.Tensor | None:
        """What this rank would give to a gather now. None if no gather is due, or if a tensor
        subclass makes that itself, which may take collectives."""
        from torch.distributed.fsdp._fully_shard import _fsdp_collectives

        managed = self.inner.fsdp_params
        is_extended = any(hasattr(p._sharded_local_tensor, "fsdp_pre_all_gather") for p in managed)
        if is_extended or not self.inner.is_sharded:
            return None
        inputs = _fsdp_collectives._get_param_all_gather_inputs(managed)
        return torch.cat([each.view(torch.uint8) for own in inputs for each in own])

    def divide_factor(self) -> float | None:
        factor: float | None = self.inner.gradient_divide_factor
        return factor

    def stand_in_for_replicas(self, stand_in: Callable[[dist.ProcessGroup], object]) -> None:
        """For a PyTorch that has no `set_custom_all_reduce`."""
        mesh = self.inner.mesh_info
        mesh.replicate_process_group = stand_in(mesh.mesh.get_group(mesh.replicate_mesh_dim))


_reducing = threading.local()


@functools.cache
def watch_fsdp_reductions() -> None:
    """FSDP's buffer holds only the parameters that got a gradient, and it has no way to tell a
    custom collective which. So this wraps the function that is given that list."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group

    module: Any = _fsdp_param_group
    reduce = module.foreach_reduce

    @functools.wraps(reduce)
    def noting(fsdp_params: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        _reducing.managed = fsdp_params
        try:
            return reduce(fsdp_params, *args, **kwargs)
        finally:
            del _reducing.managed

    module.foreach_reduce = noting


def shards_being_reduced() -> list[Shard]:
    return _shards(_reducing.managed)
