"""Plans and starts a direct call, such as `all_reduce`."""

import warnings
import zlib
from collections.abc import Sequence

import torch
from torch.futures import Future

from ._bucket import Bucket, Call
from ._channel.transport import finished
from ._run import Run

MOST_PLAIN_BUCKETS = 4096
MANY_UNNAMED = 100


def start(
    run: Run,
    call: Call,
    name: str | None,
    shape: Sequence[int],
    input: torch.Tensor,
    output: torch.Tensor,
    async_op: bool,
    memory_format: int = 0,
) -> Future[torch.Tensor] | None:
    """`shape` is that of the whole tensor, which the residuals cover.

    One rank cannot know whether another passed a different shape, so the ranks vote on every call.
    An asynchronous call of a known shape leaves the votes to be counted once they have arrived.
    """
    group, label = run.group(), _label(call, name, shape)
    run.end_pass_if_over()
    bucket = run.named_buckets.get(label)
    if bucket is None or (bucket.call, bucket.link.device) != (call, input.device):
        bucket = run.plain_buckets.get((call, input.device))
    if bucket is None or bucket.link.group is not group:
        bucket = run.new_bucket(group, input.device, call)

    turn, poll, facts = bucket.link.next_turn(), None, {"the memory format": memory_format}
    if async_op and bucket.hosts:
        run.count_votes(wait=False)
        poll = run.poll(bucket, label, facts)
    elif bucket.link.ranks > 1:
        run.prepare(bucket, label, {label: shape}, facts)
    _remember(run, bucket, label)
    job, future = run.job(bucket, label, turn, input, output, poll), None
    if async_op:
        future = bucket.link.start(job) if job else finished(output)
    elif job:
        bucket.link.run(job)
    run.end_step(label)
    run.settings.rule.note_call(label, call.entries[0].shape if name is None else None)
    if name is None and bucket.residuals is not None and label not in run.unnamed:
        _warn_of_unnamed(run, label)
    return future


def _label(call: Call, name: str | None, shape: Sequence[int]) -> str:
    """Saved states know residuals by this text. A sum's are not in the units of a mean's."""
    operation = f"{call.collective} to a sum" if call.sums else call.collective
    if name is not None:
        return f"{operation}: {name}"
    if call.collective == "all_reduce" and len(call.entries) > 1:
        shapes = zlib.crc32(str([entry.shape for entry in call.entries]).encode())
        return f"{operation} of the list {shapes:08x}"
    return f"{operation} of shape {list(shape)}"


def _remember(run: Run, bucket: Bucket, label: str) -> None:
    # A bucket with residuals is never dropped: to make it again costs messages among the ranks.
    if bucket.recipe.has_error_feedback:
        run.named_buckets[label] = bucket
        return
    run.plain_buckets[bucket.call, bucket.link.device] = bucket
    if len(run.plain_buckets) > MOST_PLAIN_BUCKETS:
        del run.plain_buckets[next(iter(run.plain_buckets))]


def _warn_of_unnamed(run: Run, label: str) -> None:
    run.unnamed.add(label)
    # A second unnamed shape suggests a loop over layers, where some shapes will repeat.
    if len(run.unnamed) == 2:
        warnings.warn(
            "with error feedback, unnamed tensors of one shape share a residual; pass name=",
            stacklevel=4,
        )
    elif len(run.unnamed) == MANY_UNNAMED:
        warnings.warn(
            f"error feedback now keeps residuals for {MANY_UNNAMED} unnamed shapes, and memory "
            "grows with each new one; pass error_feedback=False for tensors whose shape "
            "varies, or free them with state.reset_residuals()",
            stacklevel=4,
        )
