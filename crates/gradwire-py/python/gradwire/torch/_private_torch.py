"""Every private name of PyTorch's that the package uses. Tested with PyTorch 2.11 and 2.16."""

import functools
import itertools
import math
import pickle
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch._C._distributed_c10d import Store as Store
from torch._compile import _disable_dynamo
from torch.autograd import profiler
from torch.nn.parallel import DistributedDataParallel

norms = torch._foreach_norm
copy_each = torch._foreach_copy_
subtract_each = torch._foreach_sub_
untraced = _disable_dynamo
_UNNAMED = nullcontext()


def named_section(name: str) -> AbstractContextManager[object]:
    """Names a section in PyTorch's profiler. That costs microseconds, so only while one runs."""
    is_profiling = profiler._is_profiler_enabled
    return profiler.record_function(f"gradwire::{name}") if is_profiling else _UNNAMED


def nccl_options_like(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Options for a new NCCL group, which has the timeout of `group`."""
    backend: Any = group._get_backend(device)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = getattr(backend, "wrapped_pg", backend).options._timeout
    return options


_own_groups: WeakSet[dist.ProcessGroup] = WeakSet()


def gloo_group(
    store: Any, rank: int, size: int, timeout: timedelta, host: str | None = None
) -> dist.ProcessGroup:
    """A group that needs no default one, and listens at `host` or where gloo would."""
    c10d: Any = dist
    settings = timeout
    if host is not None:
        settings = options = c10d.ProcessGroupGloo._Options()
        options._timeout, options._devices = timeout, [c10d.ProcessGroupGloo.create_device(host)]
    gloo = c10d.ProcessGroupGloo(store, rank, size, settings)
    group: Any = c10d.ProcessGroup(store, rank, size)
    group._set_default_backend(group.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, gloo)
    _own_groups.add(group)
    return cast(dist.ProcessGroup, group)


def gloo_twin(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """A new group with the same ranks and timeout. `new_group` would need all other ranks too."""
    backend: Any = group._get_backend(group._device_types[0])
    store, size = group.get_group_store(), group.size()
    # No rank can ask for the next twin before all have joined this one.
    number = (store.add("gradwire", 1) - 1) // size
    own = dist.PrefixStore(f"gradwire {number}", store)  # type: ignore[attr-defined]
    return gloo_group(
        own, group.rank(), size, getattr(backend, "wrapped_pg", backend).options._timeout
    )


def backend_config(group: dist.ProcessGroup) -> str:
    return "cpu:gloo,cuda:gloo" if group in _own_groups else dist.get_backend_config(group)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's values of a DTensor, or all those of a plain tensor."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Those of each tensor's `local` values."""
    return [getattr(each, "_local_tensor", each).data_ptr() for each in tensors]


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Counts the writes to each tensor's `local` values, but for those through `.data`."""
    return [getattr(each, "_local_tensor", each)._version for each in tensors]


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

    def replica_group(self) -> dist.ProcessGroup | None:
        return self.inner.mesh_info.replicate_process_group if self.has_replicas else None

    def has_custom_collectives(self) -> bool:
        names = "_all_gather_comm", "_reduce_scatter_comm", "_all_reduce_comm"
        kinds = [type(getattr(self.inner, name)) for name in names if hasattr(self.inner, name)]
        is_torchs = all(kind.__module__.startswith("torch.") for kind in kinds)
        is_stood_in = not isinstance(self.replica_group(), dist.ProcessGroup | None)
        return not is_torchs or is_stood_in or self.inner._all_reduce_hook is not None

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


def default_store(prefix: str) -> Store:
    return PrefixStore(prefix, dist.distributed_c10d._get_default_store())


class RecordedCall(NamedTuple):
    name: str
    group: str
    """Its description, such as `mesh_tp`."""
    ranks: Sequence[int]
    """The global ranks that took part."""
    dtype: str
    size: int
    """In bytes."""
    time: int
    """In nanoseconds since the epoch."""


def recorded_calls() -> Iterator[RecordedCall]:
    """This rank's latest collectives and messages, from the flight recorder that PyTorch keeps."""
    c10d: Any = torch._C._distributed_c10d
    groups = {name: group for group, name in dist.distributed_c10d._world.pg_names.items()}
    members = {name: dist.get_process_group_ranks(group) for name, group in groups.items()}
    dumps = [c10d._dump_fr_trace(True, False, False)]
    # A build without NCCL has no record of it, and 2.16 keeps one for each of its backends.
    with suppress(AttributeError, TypeError):
        dumps.append(c10d._dump_nccl_trace(True, False, False))
        dumps += [c10d._dump_fr_trace(True, False, False, each) for each in ("nccl", "nccl2")]
    for dump in dumps:
        for entry in pickle.loads(dump).get("entries", ()):
            (group, description), name = entry["process_group"], entry["profiling_name"]
            sizes = {s: sum(map(math.prod, entry[f"{s}_sizes"])) for s in ("input", "output")}
            side = max(sizes, key=sizes.__getitem__)
            if group not in members or not entry[f"{side}_dtypes"]:
                continue
            ranks, dtype = members[group], entry[f"{side}_dtypes"][0]
            # A message is named like `send 0->1`, by the ranks in its group.
            if pair := re.search(r"(\d+)(?:->|<-)(\d+)", name):
                ranks = [ranks[int(each)] for each in pair.groups()]
            width = getattr(getattr(torch, dtype.lower(), None), "itemsize", 1)
            size = width * sizes[side]
            yield RecordedCall(name, description, ranks, dtype, size, entry["time_created_ns"])


def plain_broadcast(
    group: dist.ProcessGroup, tensors: Sequence[torch.Tensor], bucket_bytes: int, root: int
) -> None:
    if tensors:
        dist._broadcast_coalesced(group, list(tensors), bucket_bytes, root)  # type: ignore[attr-defined]


def broadcast_buffers_with(
    ddp: DistributedDataParallel, make: Callable[[dist.ProcessGroup], Callable[..., None]]
) -> None:
    """DDP's hook for buffers is not told which rank's count, which under `join` is not the first.
    The function that this replaces takes the buffers, a bucket's bytes, and that rank."""
    if "_distributed_broadcast_coalesced" not in vars(ddp):
        vars(ddp)["_distributed_broadcast_coalesced"] = make(ddp.process_group)


def spare_first_broadcast(
    equal: Callable[[dist.ProcessGroup, Sequence[torch.Tensor]], Sequence[bool]],
) -> None:
    """Has each DDP leave out the tensors that are equal on all ranks, when it sends its model."""
    module: Any = torch.nn.parallel.distributed
    send = module._sync_module_states

    def spare(**given: Any) -> None:
        model, ignored = given["module"], {*given["params_and_buffers_to_ignore"]}
        named = [*model.named_parameters()]
        named += model.named_buffers() if given["broadcast_buffers"] else []
        sent = {name: each for name, each in named if name not in ignored}
        ignored.update(itertools.compress(sent, equal(given["process_group"], [*sent.values()])))
        send(**given | {"params_and_buffers_to_ignore": ignored})

    module._sync_module_states = spare


def at_first_forward(of_ddp: Callable[[Any], None], of_fsdp: Callable[[Any], None]) -> None:
    """Calls back with each DDP, and with the root module of each model under FSDP2. A global
    forward hook would slow every module, and break the graphs of `torch.compile`."""
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    ddp: Any = DistributedDataParallel
    fsdp: Any = FSDPState
    begin_ddp, begin_fsdp = ddp._lazy_init, fsdp._lazy_init
    shadow = ddp._check_and_sync_module_buffers

    def ddp_begins(model: Any) -> None:
        begin_ddp(model)
        of_ddp(model)

    def has_joined(model: Any) -> None:
        # A rank that gets no batch at all runs no forward pass.
        if not model._lazy_init_ran:
            model._lazy_init()
        shadow(model)

    def fsdp_begins(state: Any) -> None:
        is_first = state._is_root is None
        begin_fsdp(state)
        if is_first:
            of_fsdp(state._modules[0])

    ddp._lazy_init, fsdp._lazy_init = untraced(ddp_begins), fsdp_begins
    ddp._check_and_sync_module_buffers = has_joined


def has_comm_hook(ddp: DistributedDataParallel) -> bool:
    """Only the log knows of a hook that is built into PyTorch."""
    return bool(ddp._comm_hooks or ddp._get_ddp_logging_data().get("comm_hook"))


def hook_until_replaced(
    ddp: DistributedDataParallel, state: object, hook: Callable[..., Any], then: Callable[[], None]
) -> None:
    """Registers a hook that gives way to one that the script registers later, and calls `then` if
    it does. PyTorch takes only one. A copy or a pickle of the DDP holds no trace of it."""
    own, hooks = len(ddp._comm_hooks), ddp._comm_hooks

    def latest(_: None, bucket: Any) -> Any:
        function, its_state = hooks[-1] if len(hooks) > own else (hook, state)
        return function(its_state, bucket)

    _let_hooks_be_replaced()
    dist._register_comm_hook(ddp.reducer, None, latest)  # type: ignore[attr-defined]
    _replaceable[ddp] = then


_replaceable: WeakKeyDictionary[DistributedDataParallel, Callable[[], None]] = WeakKeyDictionary()


@functools.cache
def _let_hooks_be_replaced() -> None:
    register = DistributedDataParallel.register_comm_hook

    @functools.wraps(register)
    def replacing(ddp: Any, state: object, hook: Callable[..., Any]) -> None:
        if ddp not in _replaceable:
            return register(ddp, state, hook)
        ddp._comm_hooks.append((hook, state))
        _replaceable.pop(ddp)()

    DistributedDataParallel.register_comm_hook = replacing  # type: ignore[assignment, method-assign]


def is_plain_zero(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this is a ZeroRedundancyOptimizer that hands round its weights after each step."""
    is_zero = hasattr(optimizer, "_sync_params") and hasattr(optimizer, "_partition_parameters")
    return (
        is_zero
        and "_sync_params" not in vars(optimizer)
        and not vars(optimizer)["_overlap_with_ddp"]
    )


def hand_round_zeros_weights_with(
    optimizer: Any, hand_round: Callable[[list[list[torch.Tensor]]], bool]
) -> None:
    """`hand_round` gets the parameters of each rank, and may decline."""
    zero, plain = weakref.proxy(optimizer), type(optimizer)._sync_params

    def sync() -> None:
        # Its buckets leave out the parameters that are frozen.
        sends_all = not zero.parameters_as_bucket_view
        by_rank = [
            [p for group in groups for p in group["params"] if sends_all or p.requires_grad]
            for groups in zero._partition_parameters()
        ]
        if not hand_round(by_rank):
            plain(zero)

    optimizer._sync_params = sync
