"""DDP's communication hook."""

from functools import partial

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future

from .._arrays import inspect
from ._bucket import Bucket, Call, Entry
from ._ddp import Wrapper
from ._link import finished
from ._run import HOOK, Run
from ._state import State, run_of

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
    if buffer.is_sparse:
        future = _average_sparse(buffer, group)
    else:
        plan = partial(_plan, run, wrapper, group, parameters, buffer)
        planned = run.gradient_bucket((buffer.dtype, buffer.device), ids, group, plan)
        job = run.job(planned, HOOK, planned.link.next_turn(), buffer, buffer)
        future = planned.link.start(job) if job else finished(buffer)
    if bucket.is_last():
        run.end_pass()
    return future


def _plan(
    run: Run,
    wrapper: Wrapper,
    group: dist.ProcessGroup,
    parameters: list[torch.Tensor],
    buffer: torch.Tensor,
) -> Bucket:
    inspect(buffer, "a bucket of gradients")
    ddp = wrapper.ddp() if wrapper.ddp and run.progress.numbers_by_model else None
    # A parameter's number picks its random signs and names its residual, so it must be the same in
    # a resumed run. Without the model, the order of arrival serves: DDP presents parameters last to
    # first in its first step, whatever bucket_cap_mb is.
    for parameter in [*reversed(list(ddp.parameters()) if ddp else []), *reversed(parameters)]:
        run.keys.setdefault(parameter, len(run.keys))
    rule = run.settings.rule
    entries = tuple(
        Entry((*p.shape, *[2] * p.is_complex()), run.keys[p], rule.codec_of_parameter(p))
        for p in parameters
    )
    return run.new_bucket(group, buffer.device, Call("all_reduce", False, buffer.dtype, entries))


def _average_sparse(gradient: torch.Tensor, group: dist.ProcessGroup) -> Future[torch.Tensor]:
    """A sparse gradient is small already, so it goes as DDP would send it."""
    work = dist.all_reduce(gradient.div_(group.size()), group=group, async_op=True)
    mean: Future[torch.Tensor] = work.get_future().then(lambda done: done.value()[0])
    return mean
