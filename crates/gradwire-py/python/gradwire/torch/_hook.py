"""DDP's communication hook."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future

from .._arrays import inspect
from ._bucket import Bucket, Call, Entry
from ._channel.transport import finished
from ._ddp import Wrapper
from ._optimizers import Setting
from ._run import HOOK, Run
from ._small import FlatList, repays_sharing
from ._state import State, run_of
from ._whole import WholeModel, embeddings, parameters_of_small_model

PYTHON_REDUCER = (
    "gradwire needs DDP's usual reducer, which sends buckets; "
    "do not set torch._dynamo.config.optimize_ddp to 'python_reducer'"
)


# DDP inspects this signature: it wants the name `bucket`, and these annotations as objects.
def hook(state: State, bucket: GradBucket) -> Future[torch.Tensor]:
    """Averages a bucket of gradients. Pass it to `DistributedDataParallel.register_comm_hook`."""
    if isinstance(bucket, tuple):
        raise TypeError(PYTHON_REDUCER)
    buffer, parameters = bucket.buffer(), bucket.parameters()
    run, ids = run_of(state, buffer), tuple(map(id, parameters))
    wrapper = run.wrappers.of(parameters[0], needs_group=run.settings.group is None)
    group = run.group(wrapper.subgroup)
    run.enter_pass(ids)
    if wrapper not in run.whole_models:
        run.whole_models[wrapper] = _whole_model(run, wrapper)
    reduce = partial(_reduce, run, wrapper, group)
    if buffer.is_sparse:
        future = _average_sparse(buffer, group)
    elif whole := run.whole_models[wrapper]:
        future = whole.add(bucket)
        if bucket.is_last():
            whole.send(reduce)
    else:
        future = reduce(parameters, None, buffer)
    if bucket.is_last():
        run.end_pass()
    return future


def _reduce(
    run: Run,
    wrapper: Wrapper,
    group: dist.ProcessGroup,
    parameters: Sequence[torch.Tensor],
    layout: FlatList | None,
    buffer: torch.Tensor,
) -> Future[torch.Tensor]:
    plan = partial(_plan, run, wrapper, group, parameters, layout, buffer)
    ids = tuple(map(id, parameters))
    bucket = run.gradient_bucket((buffer.dtype, buffer.device), ids, group, plan)
    job = run.job(bucket, HOOK, bucket.link.next_turn(), buffer, buffer)
    return bucket.link.start(job) if job else finished(buffer)


def _whole_model(run: Run, wrapper: Wrapper) -> WholeModel | None:
    """None unless the model has small matrices that should share blocks."""
    ddp = wrapper.ddp and wrapper.ddp()
    parameters = [] if ddp is None else parameters_of_small_model(ddp)
    lengths = [each.numel() for each in parameters]
    if ddp is None or not repays_sharing(lengths, _shared_settings(run, ddp, parameters)):
        return None
    # The run holds the result, and must not keep the DDP alive.
    model = cast(torch.nn.Module, weakref.proxy(ddp))
    return WholeModel(ddp, partial(flat_layout, run, model))


def flat_layout(run: Run, model: torch.nn.Module, parameters: Sequence[torch.Tensor]) -> FlatList:
    """For all of a model's gradients at once."""
    return FlatList(_entries(run, model, parameters), _shared_settings(run, model, parameters))


def _shared_settings(
    run: Run, model: torch.nn.Module, parameters: Sequence[torch.Tensor]
) -> tuple[Setting | None, ...]:
    # In a shared block, an embedding's unused rows would take the noise of the others.
    tables = {table.weight for table in embeddings(model)}
    pairs = zip(parameters, run.shared_settings(parameters), strict=True)
    return tuple(None if parameter in tables else setting for parameter, setting in pairs)


def _entries(
    run: Run, model: torch.nn.Module | None, parameters: Sequence[torch.Tensor]
) -> tuple[Entry, ...]:
    # A parameter's number picks its random signs and names its residual, so it must be the same in
    # a resumed run. Without the model, the order of arrival serves: DDP presents parameters last to
    # first in its first step, whatever bucket_cap_mb is.
    known = list(model.parameters()) if model is not None and run.progress.numbers_by_model else []
    for parameter in [*reversed(known), *reversed(parameters)]:
        run.keys.setdefault(parameter, len(run.keys))
    rule = run.settings.rule
    return tuple(
        Entry((*p.shape, *[2] * p.is_complex()), run.keys[p], *rule.setting_of(p))
        for p in parameters
    )


def _plan(
    run: Run,
    wrapper: Wrapper,
    group: dist.ProcessGroup,
    parameters: Sequence[torch.Tensor],
    layout: FlatList | None,
    buffer: torch.Tensor,
) -> Bucket:
    inspect(buffer, "a bucket of gradients")
    ddp = wrapper.ddp and wrapper.ddp()
    layout = layout or FlatList(_entries(run, ddp, parameters), ())
    call = Call("all_reduce", False, buffer.dtype, layout.entries)
    bucket = run.new_bucket(group, buffer.device, call)
    named = {} if ddp is None else {each: name for name, each in ddp.module.named_parameters()}
    bucket.names = layout.names([named.get(p) or f"parameter {run.keys[p]}" for p in parameters])
    run.watch_optimizers(bucket, [[parameters[i] for i in each] for each in layout.members])
    return bucket


def _average_sparse(gradient: torch.Tensor, group: dist.ProcessGroup) -> Future[torch.Tensor]:
    """A sparse gradient is small already, so it goes as DDP would send it."""
    work = dist.all_reduce(gradient.div_(group.size()), group=group, async_op=True)
    mean: Future[torch.Tensor] = work.get_future().then(lambda done: done.value()[0])
    return mean
