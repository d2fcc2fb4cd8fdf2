"""What each way to train sends in one step, made with the calls that it really uses.

Each function takes a stand-in for a model's gradients, and returns the work to time.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from ..torch import DiLoCo, State, all_gather, all_reduce, compress, reduce_scatter
from ..torch._channel.transport import plain_all_gather
from .model import LAST_SHARE

Work = Callable[[], object]
Group = dist.ProcessGroup | None
ROWS_OF_A_LAYER = 1024
# PyTorch 2.13 renamed this collective, and warns of the old name.
plain_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Weights(torch.nn.Module):
    """A model that computes nothing: its outputs are its parameters."""

    def __init__(self, layers: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.layers = torch.nn.ParameterList(layers)

    def forward(self) -> list[torch.Tensor]:
        return [layer.view_as(layer) for layer in self.layers]


def ddp(gradients: torch.Tensor, hook: str | None = None, group: Group = None) -> Work:
    # As in a language model, the last gradient to be ready is one large tensor.
    embedding, rest = gradients.tensor_split([math.ceil(LAST_SHARE * len(gradients))])
    layers = [embedding, *rest.split(ROWS_OF_A_LAYER)]
    model = DistributedDataParallel(
        Weights(layers), process_group=group, gradient_as_bucket_view=True, init_sync=False
    )
    if hook == "bf16":
        model.register_comm_hook(group, bf16_compress_hook)
    elif hook == "gradwire":
        compress(model)

    def step() -> None:
        # Autograd then hands the layers over without a pass of its own, which would be timed too.
        model.zero_grad()
        torch.autograd.backward(model(), layers)

    # DDP cuts its buckets anew after its first step.
    step()
    return step


def fsdp2(gradients: torch.Tensor, compressed: bool = False, group: Group = None) -> Work:
    """The weights are gathered for each pass, and the gradients scattered, all in bf16."""
    whole = gradients.bfloat16()
    shard = whole.chunk(dist.get_world_size(group))[0].clone()
    gathered, reduced = torch.empty_like(whole), torch.empty_like(shard)
    if compressed:
        gather: Work = partial(all_gather, gathered, shard, State("exact", group))
        scatter: Work = partial(reduce_scatter, reduced, whole, State(process_group=group))
    else:
        gather = partial(plain_all_gather, gathered, shard, group=group)
        scatter = partial(plain_reduce_scatter, reduced, whole, group=group)
    return lambda: (gather(), gather(), scatter())


def hsdp(gradients: torch.Tensor, inside: Group, across: Group, compressed: bool = False) -> Work:
    """FSDP2 inside each host, and a mean of the float32 shards between hosts."""
    sharded = fsdp2(gradients, group=inside)
    shard = gradients.chunk(dist.get_world_size(inside))[0].clone()
    if compressed:
        replicated: Work = partial(all_reduce, shard, State(process_group=across))
    else:
        replicated = partial(dist.all_reduce, shard, group=across)
    return lambda: (sharded(), replicated())


def outer_step(gradients: torch.Tensor) -> Work:
    """What DiLoCo does once in each period, with its arithmetic, which is slow on a CPU."""
    # Weights that start alike on all ranks need not cross the link first.
    model = Weights(torch.zeros_like(gradients).split(ROWS_OF_A_LAYER))
    for layer, gradient in zip(model.layers, gradients.split(ROWS_OF_A_LAYER), strict=True):
        layer.grad = gradient
    optimizer = torch.optim.SGD(model.parameters())
    # It hooks into the optimizer, each of whose steps is now a whole outer step.
    DiLoCo(model, optimizer, every=1, delay=0)
    return optimizer.step


def ring(values: torch.Tensor, group: Group) -> Work:
    """Each rank of the group sends the values to the next, which measures a link by itself."""
    if group is None:
        return lambda: None
    rank, ranks = group.rank(), group.size()
    # The receive goes first, because gloo sends only once the receiver has asked.
    messages = [
        dist.P2POp(dist.irecv, values.clone(), group=group, group_peer=(rank - 1) % ranks),
        dist.P2POp(dist.isend, values, group=group, group_peer=(rank + 1) % ranks),
    ]
    return lambda: [message.wait() for message in dist.batch_isend_irecv(messages)]
