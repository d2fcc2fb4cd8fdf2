"""The adapter for DistributedDataParallel: its communication hook."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from .._arrays import inspect
from . import _private_torch as private
from ._broadcasts import Buffers
from ._channel import Channel
from ._channel.call import Call, Entry, Flat
from ._saved import older
from ._state import State, channel_of
from ._training import TABLES, told

PYTHON_REDUCER = (
    "gradwire needs DDP's usual reducer, which sends buckets; "
    "do not set torch._dynamo.config.optimize_ddp to 'python_reducer'"
)
MOST_HELD_BACK = 2**23
"""That is about one of DDP's buckets, so little overlap with the backward pass is lost."""


def install(state: State, modules: Sequence[Any]) -> None:
    """`modules` are DDPs, or modules that `replicate` will make one for."""
    ddps = [each for each in modules if isinstance(each, DistributedDataParallel)]
    if any(map(private.has_python_reducer, ddps)):
        raise TypeError(PYTHON_REDUCER)
    for module in modules:
        meet(state, module)
        module.register_comm_hook(state, hook)


def meet(state: State, module: Any) -> None:
    told.of_member(module)
    if is_ddp := isinstance(module, DistributedDataParallel):
        private.broadcast_buffers_with(module, Buffers)
    channel_of(state).choices.meet(module.module if is_ddp else module)


# DDP inspects this signature: it wants the name `bucket`, and these annotations as objects.
def hook(state: State, bucket: GradBucket) -> Future[Tensor]:
    """Averages a bucket of gradients. Pass it to `DistributedDataParallel.register_comm_hook`."""
    if isinstance(bucket, tuple):
        raise TypeError(PYTHON_REDUCER)
    channel, parameters = channel_of(state), bucket.parameters()
    replicas = _replicas.setdefault(channel, {})
    replica = replicas.get(id(parameters[0]))
    if replica is None or not replica.is_current(state):
        replica = Replica(channel, _ddp_of(state, parameters[0]), parameters)
        replicas.update(dict.fromkeys(map(id, replica.parameters), replica))
    future = replica.average(channel, bucket, parameters)
    if bucket.is_last():
        channel.end_pass()
    return future


def _ddp_of(state: State, parameter: Tensor) -> DistributedDataParallel | None:
    """None for a DDP that we were not told of, if its group is certain all the same."""
    found = told.ddps_of(parameter)
    # An earlier DDP of the same model may be garbage that is not collected yet.
    found = [ddp for ddp in found if state in private.hooked_states(ddp)][-1:] or found
    groups = len({ddp.process_group for ddp in found}) if found else told.groups_at_import
    if groups > 1 and channel_of(state).settings.group is None:
        raise ValueError(
            "the hook cannot tell which process group its DistributedDataParallel has; call "
            "gradwire.torch.compress(ddp_model) in its place, or make a State(process_group=...)"
        )
    return found[-1] if found else None


class Replica:
    """What the hook knows of one DDP. It keeps neither that nor the channel alive."""

    def __init__(
        self, channel: Channel, ddp: DistributedDataParallel | None, presented: Sequence[Tensor]
    ) -> None:
        self.is_known, self.news = ddp is not None, told.news
        self.ddp = (lambda: None) if ddp is None else weakref.ref(ddp)
        self.parameters = list(presented if ddp is None else ddp.parameters())
        self.buckets: dict[tuple[int, ...], tuple[Sequence[Tensor], tuple[int, ...]]] = {}
        """Each bucket's parameters and their keys, by the parameters' identities."""
        self.begins = False
        """Whether the next buffer that is sent begins a step."""
        self.waiting: dict[int, tuple[Tensor, Tensor]] | None = None
        """If buckets are held back, each parameter and its gradient by its key."""
        self.done: Future[Tensor] = Future()
        for parameter in reversed(self.parameters):
            channel.choices.key_of(parameter)
        if ddp is not None:
            channel.choices.meet(ddp.module)
            private.broadcast_buffers_with(ddp, Buffers)
            small = _entries(channel, _parameters_of_small_model(ddp))
            if small and len(Flat(channel.settings.policy, small).entries) < len(small):
                self.waiting = {}

    def is_current(self, state: State) -> bool:
        if self.news == told.news:
            return not self.is_known or self.ddp() is not None
        self.news = told.news
        return _ddp_of(state, self.parameters[0]) is self.ddp()

    def average(
        self, channel: Channel, bucket: GradBucket, parameters: Sequence[Tensor]
    ) -> Future[Tensor]:
        buffer, ddp = bucket.buffer(), self.ddp()
        _check_join(ddp, bucket)
        group = channel.group(None if ddp is None else ddp.process_group)
        # To hash each parameter, as `key_of` does, would be a third of the hook's time.
        if (ids := tuple(map(id, parameters))) not in self.buckets:
            self.buckets[ids] = parameters, tuple(map(channel.choices.key_of, parameters))
        keys = self.buckets[ids][1]
        self.begins |= channel.enter_pass(keys, group, buffer)
        if buffer.is_sparse:
            # A sparse gradient is small already, so it goes as DDP would send it.
            work = dist.all_reduce(buffer.div_(group.size()), group=group, async_op=True)
            mean: Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
            return mean
        if self.waiting is None:
            return self._reduce(channel, group, parameters, keys, [buffer])

        # Matrices that share a block affect each other's rounding. DDP cuts its buckets anew in
        # every run, so a resumed run gives the same bits only if the blocks ignore those buckets.
        if not self.waiting or not self.waiting.keys().isdisjoint(keys):
            self.waiting = {}
            self.done = Future(devices=[buffer.device] if buffer.is_cuda else None)
        gradients = buffer.split([each.numel() for each in parameters])
        self.waiting.update(zip(keys, zip(parameters, gradients, strict=True), strict=True))
        if bucket.is_last():
            keys = tuple(sorted(self.waiting, reverse=True))
            parameters, vectors = zip(*map(self.waiting.pop, keys), strict=True)
            reduced = self._reduce(channel, group, parameters, keys, vectors)
            reduced.add_done_callback(functools.partial(_pass_on, self.done))
        # Asking for the value raises the error, if there was one.
        return self.done.then(lambda done: (done.value(), buffer)[1])

    def _reduce(
        self,
        channel: Channel,
        group: dist.ProcessGroup,
        parameters: Sequence[Tensor],
        keys: tuple[int, ...],
        buffers: Sequence[Tensor],
    ) -> Future[Tensor]:
        """`buffers` are one of DDP's buckets, or all the gradients that were held back."""
        is_whole, first = self.waiting is not None, buffers[0]

        def describe() -> Call:
            dtypes = {each.dtype for each in buffers if inspect(each, "a bucket of gradients")}
            entries, known = _entries(channel, parameters), channel.choices.names
            pairs = zip(parameters, keys, strict=True)
            names = tuple(known.get(each) or f"parameter {key}" for each, key in pairs)
            older.name_by_model(channel.progress, keys)
            if flat := Flat(channel.settings.policy, entries) if is_whole else None:
                entries, names = flat.entries, flat.names(names)
            dtype = functools.reduce(torch.promote_types, dtypes)
            return Call("all_reduce", dtype, entries, False, True, keys, names, flat=flat)

        plan = channel.plan((keys, first.dtype, is_whole), describe, group, first)
        begins, self.begins, flat = self.begins, False, plan.call.flat

        # Unquoted, this annotation would take microseconds for each bucket.
        def send(buffer: Tensor) -> "Future[Tensor] | None":
            return channel.reduce(plan, buffer, buffer, begins, in_background=True)

        future = flat.through(buffers, send) if flat else send(first)
        assert future is not None
        return future


def _pass_on(target: Future[Tensor], done: Future[Tensor]) -> None:
    try:
        target.set_result(done.value())
    except Exception as error:
        target.set_exception(error)  # type: ignore[arg-type]


def _check_join(ddp: DistributedDataParallel | None, bucket: object) -> None:
    if ddp is not None and private.divides_by_ranks_not_joined(ddp):
        raise ValueError(
            "a communication hook is not told how many ranks have joined, so gradwire needs "
            "join(divide_by_initial_world_size=True)"
        )
    # A rank that has joined presents its buckets outside any backward pass.
    if ddp is None and isinstance(bucket, GradBucket) and not private.is_in_backward():
        raise ValueError("with join(), call gradwire.torch.compress(ddp_model) in the hook's place")


_replicas: weakref.WeakKeyDictionary[Channel, dict[int, Replica]] = weakref.WeakKeyDictionary()
"""For each channel, by the identity of each parameter."""


def _entries(channel: Channel, parameters: Sequence[Tensor]) -> tuple[Entry, ...]:
    choices = channel.choices
    return tuple(
        choices.of_parameter(each, (*each.shape, *[2] * each.is_complex()), choices.key_of(each))
        for each in parameters
    )


def _parameters_of_small_model(ddp: DistributedDataParallel) -> Sequence[Tensor]:
    """The parameters that are trained, or none if they cannot wait for DDP's last bucket."""
    parameters = private.reduced_parameters(ddp)
    tables = [each for each in ddp.modules() if isinstance(each, TABLES)]
    # In the first step of a static graph, DDP marks the last bucket only if it is the only one.
    has_one_first_bucket = len({each.dtype for each in parameters}) == 1 and not getattr(
        ddp, "bucket_bytes_cap_list", None
    )
    can_wait = (
        (has_one_first_bucket or not ddp.static_graph)
        and not getattr(ddp, "skip_all_reduce_unused_params", False)
        and not any(table.sparse and table.weight.requires_grad for table in tables)
        and len({each.device for each in parameters}) == 1
        and not any(each.is_complex() for each in parameters)
    )
    is_small = sum(each.numel() for each in parameters) <= MOST_HELD_BACK
    return parameters if can_wait and is_small else []
