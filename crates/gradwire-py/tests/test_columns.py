"""One strong column must not drown the others, and the report must show it if one does."""

import math

import pytest
import torch
import torch.distributed as dist
from gradwire.torch import State, all_reduce, compress
from ranks import DEVICE
from support import noise
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.ranks(size=3)
STEPS = 250


def final_loss(sharded, **settings):
    """A linear layer learns a noisy linear map. One of its inputs is 1,000 times the rest."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(128, 64, bias=False).to(DEVICE)
    sizes = torch.ones(128, device=DEVICE)
    sizes[0] = 1000
    truth = noise((128, 64), 0) / math.sqrt(128) / sizes[:, None]
    if sharded:
        model = fully_shard(layer, mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))
    else:
        model = DistributedDataParallel(layer)
    compress(model, **settings)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for step in range(STEPS):
        inputs = noise((64, 128), dist.get_rank(), step + 1) * sizes
        targets = inputs @ truth + 0.02 * noise((64, 64), dist.get_rank(), step + 1, 1)
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
        schedule.step()
    inputs = noise((4096, 128), 0, 0, 2) * sizes
    with torch.no_grad():
        return float((model(inputs) - inputs @ truth).square().mean()) + 0.02**2


@pytest.mark.parametrize("sharded", [False, True])
def test_a_layer_with_one_raw_input_ends_within_a_tenth_of_its_exact_loss(sharded):
    exact, scaled, unscaled = (
        final_loss(sharded, **settings)
        for settings in ({"codec": "exact"}, {}, {"row_scales": False})
    )
    assert scaled < 1.1 * exact and unscaled > 10 * exact, (exact, scaled, unscaled)


@pytest.mark.parametrize("line", ["row", "column"])
def test_the_report_names_the_worst_row_or_column(line):
    def report(**settings):
        # The matrix is longer than what the report packs at a time, and does not start the buffer.
        matrix, state = noise((1100, 1000), dist.get_rank()), State(**settings)
        (matrix if line == "row" else matrix.T)[998] /= 10
        all_reduce([noise(5000, 0), matrix], state)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return state.report()

    healthy, drowned = report(), report(row_scales=False)
    assert healthy["worst_error"] < 0.1 and healthy["error"] < 0.013
    assert 0.5 < drowned["worst_error"] < 2 and drowned["error"] < 0.013
    assert drowned.worst.startswith(f"{line} 998 of ") and drowned.worst in str(drowned)
