"""DDP's buffers end as its own broadcast leaves them, and only those that differ are sent."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gradwire.torch import _broadcasts, compress
from ranks import DEVICE
from support import noise, place_on
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(256)
        self.register_buffer("mask", torch.ones(256, 256, dtype=torch.bool).tril().T)

    def forward(self, x):
        return self.norm(x @ self.mask.float()).square().mean()


def pair():
    place_on("abc")
    plain, ours = (DistributedDataParallel(Masked().to(DEVICE)) for _ in range(2))
    compress(ours)
    return plain, ours


def step(models, number):
    """The names of the buffers that were sent."""
    with mock.patch.object(
        _broadcasts, "plain_broadcast", wraps=_broadcasts.plain_broadcast
    ) as spy:
        for model in models:
            model(noise((4, 256), dist.get_rank(), number)).backward()
    assert all(map(torch.equal, *(model.buffers() for model in models)))
    sent = {*spy.call_args.args[1]}
    return {name.split(".")[-1] for name, each in models[1].named_buffers() if each in sent}


@pytest.mark.ranks
def test_a_buffer_is_sent_only_in_the_step_after_it_has_come_to_differ():
    models = pair()
    assert step(models, 0) == set()
    for number in range(1, 8):
        # No version counter sees this change.
        for model in models if number == 5 and dist.get_rank() == 0 else ():
            model.module.mask.data[0, 1] = False
        sent = step(models, number)
        assert {"running_mean", "running_var"} <= sent and ("mask" in sent) == (number == 5)


@pytest.mark.ranks
def test_a_change_on_another_rank_is_undone_and_the_same_change_on_all_is_not_sent():
    for changed_on, is_sent in ([2], True), ([0, 1, 2], False):
        models = pair()
        step(models, 0)
        for model in models if dist.get_rank() in changed_on else ():
            model.module.mask = ~model.module.mask
        assert ("mask" in step(models, 1)) == is_sent
        assert "mask" not in step(models, 2)


@pytest.mark.ranks
def test_a_buffer_that_keeps_changing_is_sent_unchecked_until_the_period_ends():
    models, sent = pair(), []
    with mock.patch.object(_broadcasts, "PERIOD", 6):
        for number in range(7):
            for model in models if number in (1, 2) else ():
                model.module.mask.logical_not_()
            sent.append("mask" in step(models, number))
    assert sent == [False, False, False, True, True, False, False]


@pytest.mark.ranks
def test_under_join_the_buffers_come_from_a_rank_that_still_trains():
    models = pair()
    for model in models:
        with model.join():
            for number in range(2 + dist.get_rank()):
                if number == 2:
                    model.module.mask[dist.get_rank()] = False
                model(noise((4, 256), 0, number)).backward()
    assert all(map(torch.equal, *(model.buffers() for model in models)))
    assert not models[1].module.mask[2].any()


@pytest.mark.ranks
def test_a_copy_of_the_model_goes_on():
    models = pair()
    step(models, 0)
    assert "mask" not in step(copy.deepcopy(models), 1)


@pytest.mark.ranks
def test_one_bit_on_one_rank_makes_a_weight_unequal():
    tensors = [torch.zeros(size, device=DEVICE) for size in (5, 0, 1000, 1000)]
    tensors[2][999] = -0.0 if dist.get_rank() == 1 else 0.0
    tensors[3] = tensors[3].to_sparse()
    equal = _broadcasts.equal_on_all_ranks(dist.group.WORLD, tensors)
    assert equal == [True, True, False, False]
