"""What each way to train sends in one step, made with the calls that it really uses.

Each function takes a stand-in for a model's gradients, and returns the work to time.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from ..torch import DiLoCo, compress
from ..torch._private_torch import local
from .model import DILOCO_EVERY, LAST_SHARE

Work = Callable[[], object]
Group = dist.ProcessGroup | None
ROWS_OF_A_LAYER = 1024
# FSDP2 waits for the link in each layer. More layers would make the probe slow on a long link.
SHARDED_LAYERS = 4
# FSDP2's weights cross as their changes. These are usual for a transformer under AdamW at 1e-4.
WEIGHT_SIZE, WEIGHT_CHANGE = 0.02, 3e-5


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


class Layer(torch.nn.Module):
    """Like `Weights`, for FSDP2, which frees the weights once the forward pass has left them."""

    def __init__(self, gradient: torch.Tensor) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(WEIGHT_SIZE * torch.randn_like(gradient))
        self.gradient = gradient.bfloat16()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = HandOver.apply(x, self.weight, self.gradient)
        return result


class HandOver(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, _: torch.Tensor, gradient: torch.Tensor) -> Any:
        context.gradient = gradient
        return x.clone()

    @staticmethod
    def backward(context: Any, x: torch.Tensor) -> Any:
        return x, context.gradient, None


def sharded(gradients: torch.Tensor, mesh: DeviceMesh, compressed: bool = False) -> Work:
    """FSDP2 in bf16, or on a mesh of two dimensions HSDP, which averages in float32."""
    model = torch.nn.Sequential(*map(Layer, gradients.chunk(SHARDED_LAYERS)))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32 if mesh.ndim == 2 else None)
    for part in [*model, model]:
        fully_shard(part, mesh=mesh, mp_policy=policy)
    if compressed:
        compress(model)
    changes = [WEIGHT_CHANGE * torch.randn_like(local(each)) for each in model.parameters()]
    signs = itertools.cycle([1, -1])

    def step() -> None:
        model.zero_grad()
        model(gradients.new_zeros((), requires_grad=True)).backward()
        sign = next(signs)
        for weight, change in zip(model.parameters(), changes, strict=True):
            local(weight).add_(change, alpha=sign)

    # The weights cross whole in the first step.
    step()
    return step


def diloco_period(gradients: torch.Tensor, group: Group, senders: int) -> Work:
    """All that DiLoCo does in a period, with its arithmetic, which is slow on a CPU. Each of a
    site's `senders` has a group between the sites, and flattens and sends only its own share."""
    if group is None:
        return lambda: None
    # Weights that start alike on all ranks need not cross the link first.
    model = Weights(torch.zeros_like(gradients.chunk(senders)[0]).split(ROWS_OF_A_LAYER))
    # Adam's changes are flattened, which takes time. Without gradients its own step takes none.
    optimizer = torch.optim.Adam(model.parameters())
    # With no delay, the exchange ends within the timed steps. There is only one fragment, since
    # each would wait for the link's latency.
    DiLoCo(model, optimizer, process_group=group, fragments=1, delay=0, adapt_optimizer=False)
    return lambda: [optimizer.step() for _ in range(DILOCO_EVERY)]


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
