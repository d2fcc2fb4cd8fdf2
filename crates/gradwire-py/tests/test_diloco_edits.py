"""What changes a model under DiLoCo besides the optimizer's steps."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from gradwire.torch import DiLoCo
from ranks import DEVICE
from sites import Net, batch, everything, job, through_a_file, train, weights
from support import assert_error, assert_same_on_all_ranks, flat, noise
from torch import nn

pytestmark = pytest.mark.ranks(size=2)


def under_way(model=None, steps=7, **settings):
    """A job with a strong momentum, and with changes on the link."""
    model, optimizer, sites = job(model, delay=2, outer_momentum=0.8, **settings)
    train(model, optimizer, range(steps))
    return model, optimizer, sites


def idle(model, optimizer, steps=12):
    """Steps in which only DiLoCo can move the weights."""
    model.zero_grad()
    for _ in range(steps):
        optimizer.step()


@pytest.mark.parametrize("steps", [5, 6, 7, 8])
@pytest.mark.parametrize("way", ["load_state_dict", "data.copy_", "data ="])
def test_weights_that_all_sites_load_stand(way, steps):
    model, optimizer, sites = under_way(steps=steps)
    other = Net(seed=3, normed=True)
    if way == "load_state_dict":
        model.load_state_dict(other.state_dict())
    for own, new in zip(model.parameters(), other.parameters(), strict=True):
        if way == "data.copy_":
            own.data.copy_(new)
        elif way == "data =":
            own.data = new.detach().clone()
    values = everything if way == "load_state_dict" else weights
    for _ in range(14):
        idle(model, optimizer, 1)
        assert torch.equal(values(model), values(other))
    sites.synchronize()
    assert torch.equal(values(model), values(other))


def test_training_goes_on_well_after_all_sites_roll_back_from_a_spike():
    model, optimizer, sites = job(Net(), delay=1)
    train(model, optimizer, [0] * 40, rank=0)
    saved, good = copy.deepcopy([model.state_dict(), optimizer.state_dict()]), model(batch(0, 0))
    optimizer.param_groups[0]["lr"] = 3
    train(model, optimizer, range(5))
    assert model(batch(0, 0)) > 1000 * good
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    for _ in range(16):
        train(model, optimizer, [0], rank=0)
        assert model(batch(0, 0)) < 3 * good
    sites.synchronize()
    assert_same_on_all_ranks(weights(model))


def test_weights_that_one_site_loads_go_to_all_and_survive_a_restart():
    model, _, sites = under_way(Net())
    if dist.get_rank() == 1:
        model.load_state_dict(Net(seed=3).state_dict())
    saved = through_a_file(sites.state_dict())
    model, optimizer, sites = under_way(Net(), steps=0)
    sites.load_state_dict(saved)
    idle(model, optimizer)
    assert torch.equal(weights(model), weights(Net(seed=3)))


@pytest.mark.parametrize("way", ["requires_grad", "a rate of zero", "out of the optimizer"])
@pytest.mark.parametrize("synchronizes", [False, True])
def test_a_layer_that_is_frozen_only_takes_the_sites_mean(way, synchronizes):
    model = Net()
    layer = model.layers[0]
    optimizer = torch.optim.Adam([{"params": model.layers[i].parameters()} for i in (0, 3)], 1e-2)
    sites = DiLoCo(model, optimizer, 4, delay=2, outer_momentum=0.8)
    train(model, optimizer, range(7))
    if synchronizes:
        sites.synchronize()
    if way == "requires_grad":
        layer.requires_grad_(False)
    elif way == "a rate of zero":
        optimizer.param_groups[0]["lr"] = 0
    else:
        del optimizer.param_groups[0]
    dist.all_reduce(total := weights(layer))
    train(model, optimizer, range(7, 20))
    sites.synchronize()
    assert torch.equal(weights(layer), total / 2)


def test_one_row_that_is_reset_stands():
    model, optimizer, sites = under_way(Net())
    model.layers[0].weight.data[100] = 0
    idle(model, optimizer)
    sites.synchronize()
    assert not model.layers[0].weight[100].any()


def test_a_mask_in_every_step_is_part_of_training_and_has_the_last_word():
    model, optimizer, sites = under_way(Net(), steps=0, codec="rot2")
    matrix, sent = model.layers[0].weight, []
    mask = noise(matrix.shape, 0) > 0
    for step in range(24):
        train(model, optimizer, [step])
        matrix.data.mul_(mask)
        sent.append(sites.bytes_sent)
    assert sent[-1] - sent[-5] < matrix.nbytes / 4
    sites.synchronize()
    assert torch.equal(matrix != 0, mask)
    assert_same_on_all_ranks(weights(model))


def test_to_swap_weights_for_an_evaluation_and_to_save_on_one_site_change_nothing():
    results = []
    for meddles in False, dist.get_rank() == 0:
        model, optimizer, sites = under_way()
        if meddles:
            own = copy.deepcopy(model.state_dict())
            model.load_state_dict(Net(seed=3, normed=True).state_dict())
            sites.state_dict()
            model.load_state_dict(own)
        train(model, optimizer, range(7, 16))
        results.append(everything(model))
    assert torch.equal(*results)


def test_variances_in_a_matrix_are_exact_and_never_negative():
    model = Net()
    model.register_buffer("variance", torch.ones(1, 4096, device=DEVICE))
    _, optimizer, sites = under_way(model, steps=0)
    for step in range(14):
        model.variance.copy_(noise((1, 4096), dist.get_rank(), step) ** 8)
        idle(model, optimizer, 1)
        assert model.variance.min() > 0
    dist.all_reduce(total := model.variance.clone())
    sites.synchronize()
    assert torch.equal(model.variance, total / 2)


def test_a_count_keeps_what_is_added_while_its_average_travels():
    model = Net()
    model.register_buffer("count", torch.zeros(3, device=DEVICE))
    _, optimizer, sites = under_way(model, steps=0)
    for _ in range(14):
        model.count += 1
        idle(model, optimizer, 1)
    sites.synchronize()
    assert model.count.tolist() == [14] * 3


def test_a_teacher_that_the_loop_updates_is_averaged_and_saved():
    def taught(saved=None):
        model = nn.ModuleList([Net(), Net().requires_grad_(False), Net().requires_grad_(False)])
        _, optimizer, sites = job(model, delay=2)
        if saved:
            sites.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        for step in range(sites.step, 15):
            train(model[0], optimizer, [step])
            for own, new in zip(model[1].parameters(), model[0].parameters(), strict=True):
                own.data.lerp_(new.data, 0.1)
            if step == 8:
                saved = through_a_file([sites.state_dict(), optimizer.state_dict()])
        dist.all_reduce(total := weights(model[1]))
        sites.synchronize()
        assert torch.equal(weights(model[1]), total / 2)
        return weights(model), saved

    expected, saved = taught()
    assert torch.equal(taught(saved)[0], expected)
    # The third net never changed.
    assert len(saved[0]["whole model"][0]["weights"]) == 8


def test_buffers_recover_when_all_sites_have_had_a_nan():
    model, optimizer, sites = under_way()
    with pytest.warns(RuntimeWarning, match="not finite"):
        model(batch(0) * math.nan).backward()
        optimizer.step()
        train(model, optimizer, range(12))
    sites.synchronize()
    assert everything(model).isfinite().all()


class Master(torch.optim.Optimizer):
    """Plain SGD on a copy of the weights."""

    def __init__(self, parameters, lr, is_hidden=False):
        super().__init__(parameters, {"lr": lr})
        self.hidden = {} if is_hidden else None

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            kept = self.state[each] if self.hidden is None else self.hidden
            master = kept.setdefault("master" if self.hidden is None else each, each.clone())
            each.copy_(master.sub_(each.grad, alpha=self.param_groups[0]["lr"]))


class ScheduleFree(torch.optim.Optimizer):
    """Schedule-free SGD (Defazio and others, 2024), whose weights lie between `z` and its mean."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "steps": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["steps"] += 1
        for each in group["params"]:
            z = self.state[each].setdefault("z", each.clone())
            mean = (each - 0.1 * z) / 0.9
            z.sub_(each.grad, alpha=group["lr"])
            each.copy_(z.lerp(mean.lerp(z, 1 / group["steps"]), 0.9))


def test_an_optimizer_with_master_weights_trains_as_one_without():
    results = []
    for kind in torch.optim.SGD, Master:
        optimizer = kind((model := Net()).parameters(), 0.5)
        sites = DiLoCo(model, optimizer, 4, "exact")
        train(model, optimizer, range(14))
        sites.synchronize()
        results.append(weights(model) - weights(Net()))
    assert_error(*results, below=1e-8)


def test_the_second_sequence_of_a_schedule_free_optimizer_moves_with_the_weights():
    optimizer = ScheduleFree((model := Net()).parameters(), 0.5)
    sites = DiLoCo(model, optimizer, 4)
    train(model, optimizer, range(7))
    leads = []
    for _ in range(2):
        leads.append(flat([optimizer.state[each]["z"] - each for each in model.parameters()]))
        sites.synchronize()
    assert_error(*leads, below=1e-8)


def test_an_optimizer_that_hides_its_master_weights_is_refused_by_the_first_outer_step():
    optimizer = Master((model := Net()).parameters(), 0.5, is_hidden=True)
    DiLoCo(model, optimizer, 2, fragments=1)
    with pytest.raises(RuntimeError, match="Master keeps a copy of the weights"):
        train(model, optimizer, range(2))


@pytest.mark.parametrize("name", ["optimizer", "base"])
def test_a_wrapper_that_skips_the_optimizers_constructor_works_or_is_named(name):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            setattr(self, name, inner)
            self.step = inner.step

    wrapper = Wrapper(torch.optim.SGD((model := Net()).parameters()))
    if name == "base":
        with pytest.raises(TypeError, match="pass the optimizer that it wraps"):
            DiLoCo(model, wrapper)
    else:
        sites = DiLoCo(model, wrapper, 2, delay=0)
        train(model, wrapper, range(2))
        assert sites.step == 2
