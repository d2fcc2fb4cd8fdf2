"""ZeroRedundancyOptimizer's weights keep every bit, and cross between hosts as their changes."""

from unittest import mock

import pytest
import torch
from gradwire.torch import _zero, compress
from ranks import DEVICE
from support import Probe, backward, gradients, noise, place_on
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

SHAPES = [(700, 128), (128,), (96, 128), (32, 16, 3, 3), (64, 64)]


def train(dtype, as_buckets=False, last_in_backward=False, **settings):
    """Returns the weights, and the bytes of those that left this rank's host in the last step."""
    probe = Probe(SHAPES).to(DEVICE)
    for index, weight in enumerate(probe.weights):
        weight.data = 0.02 * noise(weight.shape, 0, index=index)
    probe.to(dtype, memory_format=torch.preserve_format if as_buckets else torch.channels_last)
    probe.weights[-1].requires_grad_(False)
    model = DistributedDataParallel(probe)
    state = compress(model, **settings)
    optimizer = ZeroRedundancyOptimizer(
        probe.parameters(), torch.optim.AdamW, lr=1e-5, parameters_as_bucket_view=as_buckets
    )
    for step in range(3):
        backward(model, gradients(step, shapes=SHAPES))
        before = state.bytes_between_hosts
        # The largest parameter then spans two gathers, and in the second only one rank has values.
        with mock.patch.object(_zero, "MOST_GATHERED", 1):
            if step == 2 and last_in_backward:
                leaf = torch.zeros((), device=DEVICE, requires_grad=True)
                leaf.register_hook(lambda _: optimizer.step())
                leaf.backward()
            else:
                optimizer.step()
    return list(probe.parameters()), state.bytes_between_hosts - before


@pytest.mark.ranks
@pytest.mark.parametrize("as_buckets", [False, True])
@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 0.7), (torch.bfloat16, 0.15)])
def test_the_weights_are_those_of_plain_zero_in_fewer_bytes(dtype, share, as_buckets):
    place_on("abb")
    plain, unsent = train(dtype, as_buckets, weight_codec="exact")
    weights, sent = train(dtype, as_buckets)
    assert all(map(torch.equal, weights, plain)) and unsent == 0
    if torch.distributed.get_rank() == 0:
        assert 0 < sent < share * weights[0].nbytes


@pytest.mark.ranks
def test_a_step_in_a_backward_pass_sends_its_changes_too():
    place_on("abb")
    expected, expected_bytes = train(torch.float32)
    weights, sent = train(torch.float32, last_in_backward=True)
    assert all(map(torch.equal, weights, expected)) and sent == expected_bytes


@pytest.mark.ranks
def test_on_one_host_zero_sends_its_weights_itself():
    with mock.patch.object(_zero.Weights, "_gather") as gather:
        train(torch.float32)
    gather.assert_not_called()
