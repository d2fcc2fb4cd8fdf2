"""What DiLoCo chooses by itself: the optimizer's settings, and flattened changes."""

import logging
import math
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gradwire.torch import DiLoCo
from gradwire.torch._private_torch import local
from gradwire.torch._sites.arguments import checked
from gradwire.torch._sites.bands import Band, cut
from gradwire.torch._sites.flatten import Layout, flattened
from ranks import DEVICE
from sites import Net, batch, job, through_a_file, train, weights
from support import Probe, assert_error, assert_same_on_all_ranks, noise, subgroup
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

on_ranks = pytest.mark.ranks
ON_THREE_SITES = {"lr": 0.01 / 3**0.5, "betas": (0.81, 0.999 ** (1 / 3))}
USERS = {"lr": 0.01, "betas": (0.9, 0.999)}
FIRST_STEP = 0.8 * (1 + 0.7 / 40)


def with_spectrum(rows, columns, seed=0):
    """A matrix whose singular values fall from 100 to 1, and the one with their mean for each."""
    rank = min(rows, columns)
    left, right = (torch.linalg.qr(noise((n, rank), seed, n).cpu()).Q for n in (rows, columns))
    values = torch.logspace(2, 0, rank)
    return ((left * each @ right.T).to(DEVICE) for each in (values, values.mean()))


def flat_of(*changes):
    found = dict(flattened(changes, [Layout.of(each) for each in changes]))
    return [found[place] for place in range(len(changes))]


@pytest.mark.parametrize("scale", [1e-12, 1, 1e9])
def test_flattening_gives_each_singular_value_their_mean(scale):
    pairs = [tuple(with_spectrum(*sides, i)) for i, sides in enumerate([(70, 200), (90, 64)] * 2)]
    changes, expected = zip(*pairs, strict=True)
    for ours, exact in zip(flat_of(*(each * scale for each in changes)), expected, strict=True):
        assert_error(ours / scale, exact, below=0.05)


def test_a_convolution_is_one_matrix_and_each_expert_its_own():
    (first, flat), (second, other) = with_spectrum(40, 144), with_spectrum(40, 144, 1)
    convolution, experts = first.view(40, 16, 3, 3), torch.stack([first, second / 100, 0 * first])
    convolution, experts = flat_of(convolution, experts)
    for ours, exact in (
        (convolution.flatten(1), flat),
        (experts[0], flat),
        (experts[1], other / 100),
    ):
        assert_error(ours, exact, below=0.05)
    assert not experts[2].any()


@on_ranks(size=4)
@pytest.mark.parametrize(
    "placements",
    [[Shard(0)], [Shard(1)], [Replicate(), Shard(0)], [Shard(0), Shard(0)], [Shard(0), Shard(1)]],
    ids=str,
)
def test_shards_of_any_kind_are_flattened_as_the_whole_is(placements):
    # All ranks share the first GPU, where a mesh would give each its own.
    torch.zeros(1, device=DEVICE)
    mesh = init_device_mesh(DEVICE, (4,) if len(placements) == 1 else (2, 2))
    shapes = [*[(33, 70)] * 5, (3, 50), (9, 6, 3, 3), (5, 40, 41)]
    wholes = [noise(shape, 0, index).double() for index, shape in enumerate(shapes)]
    shards, expected = (
        [distribute_tensor(each, mesh, placements, src_data_rank=None) for each in side]
        for side in (wholes, flat_of(*wholes))
    )
    found = dict(flattened([*map(local, shards)], [*map(Layout.of, shards)]))
    for place, each in enumerate(expected):
        torch.testing.assert_close(found[place], local(each))


def test_a_cut_leaves_matrices_whole():
    bands = [Band(0, 0, (900, 64)), *(Band(i, 0, (100, 100), True) for i in range(1, 7))]
    parts = [[(band.number, band.shape[0]) for band in part] for part in cut(bands, 4)]
    whole = [[(number, 100) for number in range(first, first + 3)] for first in (1, 4)]
    assert parts == [[(0, 459)], [(0, 441)], *whole]


class Mixed(nn.Module):
    def __init__(self, heads):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.convolution = nn.Embedding(90, 64), nn.Conv2d(16, 40, 3)
        self.linear, self.small = nn.Linear(200, 70), nn.Linear(70, 10, bias=False)
        self.heads = nn.ModuleList(nn.Linear(64, 90, bias=False) for _ in heads)
        for head, is_tied in zip(self.heads, heads, strict=True):
            head.weight = self.table.weight if is_tied else head.weight
        self.to(DEVICE)


def outer_step_of(make, heads=(False,), **settings):
    """What one outer step makes of a step in which all sites change the weights alike."""
    model = Mixed(heads)
    optimizer, before = make(model.parameters()), [p.detach().clone() for p in model.parameters()]
    changes = [
        next(with_spectrum(len(p), p[0].numel())).view_as(p) if p.dim() > 1 else noise(p.shape, 0)
        for p in before
    ]
    optimizer.register_step_post_hook(
        lambda *_: [p.data.sub_(e) for p, e in zip(model.parameters(), changes, strict=True)]
    )
    DiLoCo(model, optimizer, 1, "exact", **settings)
    optimizer.step()
    names = dict(model.named_parameters())
    return {
        name: (change, old - new.detach())
        for (name, new), old, change in zip(names.items(), before, changes, strict=True)
    }


@on_ranks
@pytest.mark.parametrize("adapts", [True, False])
def test_under_adam_matrices_go_flat_and_embeddings_and_vectors_only_further(adapts):
    gain = 2 * 3**0.5 if adapts else 2
    factors = {"table.weight": gain, "small.weight": 1}
    for name, (change, step) in outer_step_of(torch.optim.AdamW, adapt_optimizer=adapts).items():
        if name in ("linear.weight", "convolution.weight", "heads.0.weight"):
            _, flat = with_spectrum(len(change), change[0].numel())
            assert_error(step.flatten(1), FIRST_STEP * gain * flat, below=0.05)
        else:
            factor = factors.get(name, 1.5 * 3**0.5) if adapts else 1
            assert_error(step, FIRST_STEP * factor * change, below=1e-10)


@on_ranks
@pytest.mark.parametrize("heads", [[], [True], [True, False, False]], ids=str)
def test_an_embedding_that_may_also_be_the_head_goes_less_far(heads):
    change, step = outer_step_of(torch.optim.AdamW, heads)["table.weight"]
    assert_error(step, FIRST_STEP * 1.5**0.5 * change, below=1e-10)


@on_ranks
def test_under_muon_a_change_goes_flat_and_less_far():
    steps = outer_step_of(lambda all: torch.optim.Muon([p for p in all if p.dim() == 2]))
    (_, step), (_, flat) = steps["linear.weight"], with_spectrum(70, 200)
    assert_error(step, FIRST_STEP * 0.7 * 3**0.5 * flat, below=0.05)


@on_ranks
@pytest.mark.parametrize(("share", "further"), [(1e-3, (1 - 0.7 / 40) / 0.3), (5e-3, 2), (0.02, 1)])
def test_a_slight_change_does_not_wait_for_the_momentum_to_rise(share, further):
    model = nn.Linear(96, 64, bias=False, device=DEVICE)
    model.weight.data.copy_(before := torch.eye(64, 96, device=DEVICE))
    optimizer = torch.optim.Muon(model.parameters())
    optimizer.register_step_post_hook(lambda *_: model.weight.data.sub_(share * before))
    DiLoCo(model, optimizer, 1, "exact")
    optimizer.step()
    expected = FIRST_STEP * 0.7 * 3**0.5 * further * share * before
    assert_error(before - model.weight.detach(), expected, below=1e-3)


@on_ranks
def test_another_optimizer_or_a_named_outer_setting_gets_the_plain_step():
    for make, settings, momentum in [
        (torch.optim.SGD, {}, 0.7 / 40),
        (torch.optim.AdamW, {"outer_lr": 0.8}, 0.8 / 20),
        (torch.optim.AdamW, {"outer_momentum": 0.5}, 0.5),
    ]:
        for change, step in outer_step_of(make, **settings).values():
            assert_error(step, 0.8 * (1 + momentum) * change, below=1e-10)


@pytest.mark.parametrize(
    ("every", "rate", "periods"),
    [(5, None, 40), (20, None, 40), (25, None, 32), (60, None, 20), (20, 1, 20)],
)
def test_the_momentum_rises_over_800_steps_but_20_to_40_periods(every, rate, periods):
    own = checked(every, "rot3", 1, 0, rate, None, True)
    assert own.momentum_after(periods - 2) < own.momentum_after(periods - 1)
    assert own.momentum_after(periods - 1) == own.momentum_after(1000)


@on_ranks
def test_synchronize_under_adam_gives_the_plain_mean():
    model, optimizer, sites = job(Net(), every=30, codec="exact")
    train(model, optimizer, range(3))
    dist.all_reduce(total := weights(model))
    sites.synchronize()
    torch.testing.assert_close(weights(model), total / 3)


def settings_in(group):
    found = {key: group[key] for key in ("lr", "betas", "momentum") if key in group}
    return {key: torch.tensor(value, dtype=torch.float64).tolist() for key, value in found.items()}


def assert_settings(group, expected):
    found = settings_in(group)
    assert found.keys() == expected.keys()
    assert all(found[key] == pytest.approx(value, rel=1e-6) for key, value in expected.items())


def assert_steps_with(optimizer, during, outside):
    def closure():
        calls.append([assert_settings(each, during) for each in optimizer.param_groups])

    calls = []
    for _ in range(2):
        optimizer.step(closure)
        for group in optimizer.param_groups + optimizer.state_dict()["param_groups"]:
            assert_settings(group, outside)
    assert len(calls) == 2


@on_ranks
@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_adam_is_adapted_only_while_it_steps(kind):
    model, rate = Net(), kind(0.01)
    optimizer = torch.optim.AdamW([{"params": [each]} for each in model.parameters()], rate)
    DiLoCo(model, optimizer)
    assert_steps_with(optimizer, ON_THREE_SITES, USERS)
    assert all(group["lr"] is rate for group in optimizer.param_groups)


@on_ranks
def test_muon_is_adapted_and_sgd_is_not():
    model = Net()
    matrices, vectors = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
    muon, sgd = torch.optim.Muon(matrices, 0.01), torch.optim.SGD(vectors, 0.01, momentum=0.9)
    sites = DiLoCo(model, [muon, sgd])
    assert sites.report().settings["flattened and scaled"] == "2 of 4 tensors by 1.21"
    model(batch(0)).backward()
    adapted = {"lr": 0.01 / 3**0.25, "momentum": 0.95}
    assert_steps_with(muon, adapted, {"lr": 0.01, "momentum": 0.95})
    assert_steps_with(sgd, *[{"lr": 0.01, "momentum": 0.9}] * 2)


@on_ranks
@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.Muon])
def test_a_matrix_decays_as_fast_as_under_ddp(make):
    model = nn.Linear(96, 64, bias=False, device=DEVICE)
    optimizer = make([nn.init.orthogonal_(model.weight)], 1e-3, weight_decay=0.5)
    DiLoCo(model, optimizer, every=3, codec="exact")
    model.weight.grad, sizes = torch.zeros_like(model.weight), []
    for _ in range(240):
        optimizer.step()
        sizes.append(float(model.weight.detach().norm()))
    assert math.log(sizes[119] / sizes[239]) == pytest.approx(120 * 1e-3 * 0.5, rel=0.05)
    assert optimizer.param_groups[0]["weight_decay"] == 0.5


@on_ranks
def test_a_decay_that_is_part_of_the_gradient_stays():
    optimizer = torch.optim.Adam((model := Net()).parameters(), weight_decay=0.5)
    DiLoCo(model, optimizer)
    assert optimizer.step(lambda: optimizer.param_groups[0]["weight_decay"]) == 0.5


@on_ranks
@pytest.mark.parametrize(("rate", "every", "delay"), [(1e-2, 20, 5), (3e-3, 20, 6), (3e-3, 30, 10)])
def test_a_model_that_converges_within_a_period_does_not_swing(rate, every, delay):
    def furthest_with(**settings):
        model, best = nn.Linear(128, 64, bias=False, device=DEVICE), noise((64, 128), 0) / 10
        optimizer, distances = torch.optim.Adam([nn.init.zeros_(model.weight)], rate), []
        DiLoCo(model, optimizer, every, delay=delay, **settings)
        for step in range(900):
            offset = model.weight.detach() - best
            model.weight.grad = offset + noise(best.shape, 1, step, dist.get_rank()) / 100
            optimizer.step()
            distances.append(float(offset.norm()))
        return max(distances[600:])

    ours, plain = furthest_with(), furthest_with(outer_lr=0.8)
    assert ours < plain, (ours, plain)


@on_ranks
@pytest.mark.parametrize("is_table", [False, True])
def test_it_resumes_bit_for_bit_while_it_holds_a_swing_back(is_table):
    def started():
        model = nn.Embedding(256, 128) if is_table else nn.Linear(128, 256, bias=False)
        model.to(DEVICE)
        optimizer = torch.optim.Adam([nn.init.zeros_(model.weight)], 0.1)
        return model, optimizer, DiLoCo(model, optimizer, every=8)

    def trained(model, optimizer, sites, steps):
        while sites.step < steps:
            model.weight.grad = model.weight.detach() - noise((256, 128), 0) / 10
            optimizer.step()
        return weights(model)

    (model, optimizer, sites), saves = started(), []
    for steps in range(32, 40):
        trained(model, optimizer, sites, steps)
        saves.append(through_a_file([optimizer.state_dict(), sites.state_dict()]))
    assert sites._turns.outer.trust.min() < 0.5
    expected = trained(model, optimizer, sites, 64)
    for inner, outer in saves:
        model, optimizer, sites = started()
        optimizer.load_state_dict(inner)
        sites.load_state_dict(outer)
        assert torch.equal(trained(model, optimizer, sites, 64), expected)


@on_ranks
def test_the_optimizer_can_be_left_alone_and_is_on_one_site():
    alone = [subgroup(rank) for rank in range(3)][dist.get_rank()]
    for settings in {"adapt_optimizer": False}, {"outer_lr": 0.7}, {"process_group": alone}:
        _, optimizer, sites = job(**settings)
        assert_steps_with(optimizer, USERS, USERS)
        assert "group 0" not in sites.report().settings


@on_ranks
def test_it_is_applied_once_after_an_interrupted_step_a_resume_and_a_new_diloco():
    model, optimizer, sites = job()
    train(model, optimizer, range(3))
    for saves in False, True:
        with pytest.raises(KeyboardInterrupt):
            optimizer.step(mock.Mock(side_effect=KeyboardInterrupt))
        if not saves:
            assert_steps_with(optimizer, ON_THREE_SITES, USERS)
    inner, outer = through_a_file([optimizer.state_dict(), sites.state_dict()])
    model, optimizer, sites = job()
    optimizer.load_state_dict(inner)
    sites.load_state_dict(outer)
    assert_steps_with(optimizer, ON_THREE_SITES, USERS)
    sites.synchronize()
    DiLoCo(model, optimizer)
    assert_steps_with(optimizer, ON_THREE_SITES, USERS)


@on_ranks
def test_the_change_of_the_optimizer_is_logged_once():
    model, optimizer, _ = job()
    with mock.patch.object(logging.getLogger("gradwire"), "warning") as log:
        train(model, optimizer, range(6))
    ((text,),) = (call.args for call in log.call_args_list)
    assert "on 3 sites, the optimizer steps with lr times 0.577, betas 0.81 and 0.9997" in text


@on_ranks
def test_a_mask_in_every_step_does_not_make_the_outer_steps_swing():
    model, optimizer, sites = job(Net(), every=4, delay=0, fragments=1)
    matrix, sent = model.layers[0].weight, []
    mask = noise(matrix.shape, 0) > 0
    for step in range(160):
        train(model, optimizer, [step])
        matrix.data.mul_(mask)
        sent.append(sites.bytes_sent)
    # A swing that has grown is taken for an edit, and the matrix then travels exactly.
    assert (sent[-1] - sent[39]) / 30 < weights(model).nbytes / 4


@on_ranks
def test_it_resumes_bit_for_bit_though_some_fragments_are_empty():
    def started():
        return job(Net(), every=6, delay=4)

    def finished(model, optimizer, sites):
        train(model, optimizer, range(sites.step, 16))
        return weights(model)

    (model, optimizer, sites), saves = started(), []
    for step in range(9):
        train(model, optimizer, [step])
        saves.append(through_a_file([optimizer.state_dict(), sites.state_dict()]))
    expected = finished(model, optimizer, sites)
    for inner, outer in saves[3:]:
        model, optimizer, sites = started()
        optimizer.load_state_dict(inner)
        sites.load_state_dict(outer)
        assert torch.equal(finished(model, optimizer, sites), expected)


@on_ranks
@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("codec", ["rot4", "exact"])
@pytest.mark.parametrize("count", [2, 3])
def test_sites_on_a_cpu_and_on_a_gpu_have_the_same_bits(count, codec):
    group, device = subgroup(*range(count)), "cuda" if dist.get_rank() else "cpu"
    if dist.get_rank() < count:
        model, optimizer, sites = job(Net(normed=True).to(device), codec=codec, process_group=group)
        for step in range(14):
            model.zero_grad()
            model(batch(step).to(device)).backward()
            optimizer.step()
        sites.synchronize()
        outer = sites._turns.outer
        for each in weights(model), model.layers[1].running_var, outer.anchor, outer.momentum:
            assert_same_on_all_ranks(each.to(DEVICE), group)


@on_ranks
def test_the_report_gives_the_bytes_the_waiting_the_disagreement_and_the_settings():
    for seed, disagreement in (0, 0), (dist.get_rank(), 2 / 3):
        model = Probe([(1024, 256)]).to(DEVICE)
        optimizer = torch.optim.Adam(model.parameters())
        sites = DiLoCo(model, optimizer, every=5, delay=0, fragments=1)
        for step in range(10):
            model.zero_grad()
            model([noise((1024, 256), seed, step)]).backward()
            if step == 9:
                early = sites.report()["waiting_seconds"]
                time.sleep(0 if dist.get_rank() else 1)
            optimizer.step()
        weights(model).cpu()
        report = sites.report()
        assert report["disagreement"] == pytest.approx(disagreement, abs=0.03)
        assert (report["step"], report["members"], report["skipped"]) == (10, 3, 0)
        assert report["bytes_between_sites"] == sites.bytes_sent
        assert report["ratio"] * sites.bytes_sent == pytest.approx(10 * 4 / 3 * 2**20)
        assert dist.get_rank() == 0 or report["waiting_seconds"] - early > 0.5
    assert report.settings["flattened and scaled"] == "1 of 1 tensors by 3.46"
    assert report.settings["group 0"] == "lr times 0.577, betas 0.81 and 0.9997"
    assert all(text in str(report) for text in [*report.settings.values(), "waiting for sites"])
