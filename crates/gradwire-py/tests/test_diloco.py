"""DiLoCo's outer steps, with one rank on each site."""

import copy
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gradwire.torch import DiLoCo
from gradwire.torch._sites.bands import Band, cut
from gradwire.torch._sites.reading import Reading
from ranks import DEVICE
from sites import Net, batch, everything, job, train, weights
from support import Probe, assert_error, assert_same_on_all_ranks, flat, noise, subgroup
from torch import nn

on_ranks = pytest.mark.ranks
PLAIN = {"codec": "exact", "fragments": 1, "delay": 0}


def mean_of(tensor):
    dist.all_reduce(total := tensor.clone())
    return total / dist.get_world_size()


def plain_diloco(model, inner, periods, every, **outer_settings):
    shared = [each.detach().clone() for each in model.parameters()]
    outer = torch.optim.SGD(shared, nesterov=True, **outer_settings)
    for period in range(periods):
        train(model, inner, range(period * every, (period + 1) * every))
        for anchor, own in zip(shared, model.parameters(), strict=True):
            anchor.grad = mean_of(anchor - own.detach())
        outer.step()
        for anchor, own in zip(shared, model.parameters(), strict=True):
            own.data.copy_(anchor)


def muon_and_adamw(model):
    matrices, vectors = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
    return [torch.optim.Muon(matrices, 1e-2), torch.optim.AdamW(vectors, 1e-2)]


@on_ranks
@pytest.mark.parametrize("several", [False, True])
def test_without_coding_or_overlap_it_is_the_plain_loop(several):
    def optimizer_of(model):
        if several:
            return [torch.optim.SGD([each], 0.5, momentum=0.5) for each in model.parameters()]
        return torch.optim.AdamW(model.parameters(), 1e-2)

    ours, plain, start = Net().double(), Net().double(), weights(Net())
    optimizer = optimizer_of(ours)
    sites = DiLoCo(ours, optimizer, 3, outer_lr=0.6, outer_momentum=0.8, **PLAIN)
    train(ours, optimizer, range(9))
    sites.synchronize()
    plain_diloco(plain, optimizer_of(plain), 3, 3, lr=0.6, momentum=0.8)
    assert sites.step == 9
    assert_error(weights(ours) - start, weights(plain) - start, below=1e-12)


def drift(model, optimizer, steps):
    """Every weight of a `Probe` falls by its rank plus one in each step: by 2 in the mean."""
    for _ in range(steps):
        model.zero_grad()
        model([torch.full_like(w, dist.get_rank() + 1) for w in model.weights]).backward()
        optimizer.step()


def probe(shapes, dtype=torch.float32, rate=1.0, **settings):
    model = Probe(shapes).to(DEVICE, dtype)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    return model, optimizer, DiLoCo(model, optimizer, **settings)


@on_ranks
def test_fragments_take_turns_and_keep_what_was_learned_meanwhile():
    settings = {"every": 6, "fragments": 3, "delay": 1, "outer_lr": 1, "outer_momentum": 0}
    model, optimizer, _ = probe([(300, 64)], codec="exact", **settings)
    own = dist.get_rank() + 1
    for step in range(1, 15):
        drift(model, optimizer, 1)
        for third, phase in zip(model.weights[0].split(100), [2, 4, 6], strict=True):
            sent = max([0, *range(phase, step, 6)])
            expected = -2 * sent - own * (step - sent)
            torch.testing.assert_close(third, torch.full_like(third, expected))


@on_ranks
def test_the_usual_momentum_rises_over_twenty_periods():
    model, optimizer, _ = probe([(5,)], every=2, outer_lr=1, **PLAIN)
    expected = velocity = 0
    for period in range(1, 24):
        drift(model, optimizer, 2)
        velocity = min(0.04 * period, 0.8) * (velocity + 4)
        expected -= velocity + 4
        assert weights(model).tolist() == pytest.approx([expected] * 5, rel=1e-4)


@on_ranks
@pytest.mark.parametrize(
    ("lossy", "bits", "errors"), [({}, 3, (0.04, 0.1)), ({"codec": "rot4"}, 4, (0.01, 0.03))]
)
def test_a_codec_sends_its_bits_and_leaves_its_noise(lossy, bits, errors):
    changes, sent = [], []
    for settings in [{"codec": "exact"}, lossy]:
        model, optimizer, sites = probe([(1024, 1024)], every=2, delay=0, **settings)
        for step in range(2):
            model.zero_grad()
            model([noise((1024, 1024), dist.get_rank(), step)]).backward()
            optimizer.step()
        sites.synchronize()
        assert_same_on_all_ranks(weights(model))
        changes.append(weights(model))
        sent.append(sites.bytes_sent)
    assert_error(changes[1], changes[0], above=errors[0], below=errors[1])
    assert bits < 32 * sent[1] / sent[0] < bits + 0.1


@pytest.mark.ranks(size=2)
def test_steps_go_on_while_the_other_site_has_not_answered():
    meeting = dist.new_group([0, 1], backend="gloo")
    model, optimizer, sites = job(fragments=1, delay=3)
    train(model, optimizer, range(7))
    # Rank 0 sends after step 8, and takes two more steps before rank 1 takes its eighth.
    if dist.get_rank() == 0:
        train(model, optimizer, range(7, 10))
    dist.barrier(meeting)
    train(model, optimizer, range(sites.step, 12))
    sites.synchronize()
    assert_same_on_all_ranks(everything(model))


@on_ranks
def test_sites_that_are_out_of_step_fail_and_do_not_decode_noise():
    model, optimizer, sites = job(fragments=1, delay=0)
    train(model, optimizer, range(8))
    sites._timetable.outer_steps += dist.get_rank() == 1
    with pytest.raises(RuntimeError, match="outer step failed") as error:
        train(model, optimizer, range(8, 12))
    # The first site to notice hangs up, which may be all that another sees.
    dist.all_gather_object(texts := [None] * 3, str(error.value))
    assert any("the sites are out of step" in text for text in texts)


@on_ranks
def test_synchronize_gives_the_mean_and_the_momentum_keeps_the_change():
    model, optimizer, sites = probe([(5,)], every=4, outer_lr=1, outer_momentum=0.5, **PLAIN)
    drift(model, optimizer, 3)
    for _ in range(2):
        sites.synchronize()
        torch.testing.assert_close(weights(model), torch.full([5], -6.0, device=DEVICE))
    drift(model, optimizer, 1)
    torch.testing.assert_close(weights(model), torch.full([5], -8 * 1.5, device=DEVICE))


@on_ranks
def test_a_second_synchronize_adds_no_noise_even_in_inference_mode():
    model, optimizer, sites = job(delay=2)
    train(model, optimizer, range(5))
    sites.synchronize()
    first = everything(model)
    with torch.inference_mode():
        sites.synchronize()
    assert torch.equal(everything(model), first)
    train(model, optimizer, range(5, 9))


@on_ranks
def test_sites_may_take_different_numbers_of_steps():
    model, optimizer, sites = job(delay=1)
    for steps in [0, 3, 10], [5, 4, 4]:
        train(model, optimizer, range(steps[dist.get_rank()]))
        sites.synchronize()
        assert_same_on_all_ranks(everything(model))
    assert sites.step == 15


@on_ranks
def test_muon_beside_adamw_learns_with_a_scheduler():
    model = Net()
    optimizers = muon_and_adamw(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)
    sites, before = DiLoCo(model, optimizers, every=2, outer_momentum=0.7), model(batch(0))
    for _ in range(4):
        train(model, optimizers, [0])
        scheduler.step()
    sites.synchronize()
    assert (sites.step, optimizers[0].param_groups[0]["lr"]) == (4, 1e-2 / 16)
    assert model(batch(0)) < 0.97 * before
    assert_same_on_all_ranks(weights(model))


@on_ranks
def test_nested_steps_count_once_and_an_unused_optimizer_stops_nothing():
    class Child(torch.optim.SGD):
        def step(self):
            super().step()

    model = Net()
    unused = torch.optim.SGD(model.layers[0].parameters())
    child = Child(model.layers[3].parameters())
    for optimizers, counted in ([child], 4), ([child, unused], 3):
        sites = DiLoCo(model, optimizers, every=2, delay=0)
        train(model, child, range(4))
        assert sites.step == counted


@on_ranks
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_on_one_site_still_counts(fused):
    model = Net()
    optimizers = [torch.optim.AdamW(model.layers[i].parameters(), fused=fused) for i in (0, 3)]
    sites, scaler = DiLoCo(model, optimizers, 2, **PLAIN), torch.amp.GradScaler(DEVICE)
    for step in range(4):
        model.zero_grad()
        scaler.scale(model(batch(step))).backward()
        if (dist.get_rank(), step) in [(1, 0), (2, 3)]:
            model.layers[0].bias.grad[0] = math.inf
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        assert sites.step == step + 1
    assert (scaler.get_scale(), sites.skipped) == (2**15 if dist.get_rank() else 2**16, 0)
    assert_same_on_all_ranks(weights(model))


@on_ranks
def test_buffers_are_averaged_exactly_and_constants_stay():
    model = Net(normed=True)
    mask = torch.full((80, 80), -math.inf, device=DEVICE).triu(1) + 0.1
    model.register_buffer("mask", mask.clone())
    model.register_buffer("long", torch.zeros(9000, device=DEVICE))
    model.register_buffer("count", torch.tensor(0, device=DEVICE))
    model.register_buffer("cache", torch.zeros(3, device=DEVICE), persistent=False)
    _, optimizer, sites = job(model, every=2, delay=0)
    norm, unshared = model.layers[1], []
    norm.register_forward_hook(lambda *_: unshared.append(norm.running_var.clone()))
    train(model, optimizer, [0])
    model.long = noise(9000, dist.get_rank())
    model.count += 7 + dist.get_rank()
    model.cache += dist.get_rank()
    train(model, optimizer, [1])
    torch.testing.assert_close(norm.running_var, mean_of(unshared[-1]))
    torch.testing.assert_close(model.long, sum(noise(9000, rank) for rank in range(3)) / 3)
    sites.synchronize()
    assert torch.equal(model.mask, mask) and sites.skipped == 0
    assert (model.count, model.cache[0]) == (7, dist.get_rank())


@on_ranks
def test_weights_that_only_one_site_loads_before_the_first_step_stand():
    model, _, sites = job(Net())
    if dist.get_rank() == 1:
        model.load_state_dict(Net(seed=7).state_dict())
    sites.synchronize()
    assert torch.equal(weights(model), weights(Net(seed=7)))


@on_ranks
def test_all_start_from_the_first_sites_weights_also_if_those_come_late():
    model = Net(seed=dist.get_rank())
    model.layers[3].requires_grad_(False)
    _, optimizer, _ = job(model, every=1)
    assert torch.equal(weights(model), weights(Net(seed=0)))
    model.load_state_dict(Net(seed=10 + dist.get_rank()).state_dict())
    optimizer.param_groups[0]["lr"] = 0
    train(model, optimizer, range(2))
    assert torch.equal(weights(model), weights(Net(seed=10)))


@on_ranks
def test_equal_weights_are_not_broadcast_and_tied_or_frozen_ones_cost_nothing():
    sent = []
    for has_more in False, True:
        model = nn.ModuleList([Net()])
        if has_more:
            model.extend([Net(), Net().requires_grad_(False)])
            model[1].layers = model[0].layers
        _, optimizer, sites = job(model)
        sites.synchronize()
        assert sites.bytes_sent < weights(Net()).nbytes / 4
        train(model[0], optimizer, range(4))
        sites.synchronize()
        sent.append(sites.bytes_sent)
    # A frozen tensor costs a flag in each period.
    assert sent[0] > 0 and 0 <= sent[1] - sent[0] <= 512


@on_ranks
def test_outer_steps_below_the_precision_of_bfloat16_add_up():
    settings = {"every": 1, "outer_lr": 2**-5, "outer_momentum": 0, **PLAIN}
    model, optimizer, _ = probe([(3,)], torch.bfloat16, rate=2, **settings)
    model.weights[0].data.fill_(200)
    drift(model, optimizer, 16)
    assert weights(model).tolist() == [198] * 3


@on_ranks
def test_scalars_empty_tensors_and_channels_last_are_synchronised():
    model = Probe([(), (0, 4), (64, 16, 3, 3), (1, 5000)]).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), 1)
    sites = DiLoCo(model, optimizer, 9, "exact", fragments=9, outer_lr=1, outer_momentum=0)
    model([noise(w.shape, dist.get_rank()) for w in model.weights]).backward()
    optimizer.step()
    expected = mean_of(flat([-w.grad for w in model.weights]))
    sites.synchronize()
    torch.testing.assert_close(weights(model), expected)


@on_ranks
def test_a_change_that_is_not_finite_skips_the_outer_step_for_all():
    model, optimizer, sites = probe([(5000,)], every=2, outer_lr=1, outer_momentum=0.5, **PLAIN)
    drift(model, optimizer, 3)
    if dist.get_rank() == 1:
        model.weights[0].data[7] = math.inf
    with pytest.warns(RuntimeWarning, match="skipped an outer step on all sites"):
        drift(model, optimizer, 1)
        assert (sites.skipped, set(weights(model).tolist())) == (1, {-6})
        drift(model, optimizer, 2)
    # The momentum is that of the first period and the third.
    assert (sites.skipped, set(weights(model).tolist())) == (1, {-6 - 4 - 0.5 * (2 + 4)})


@on_ranks
@pytest.mark.parametrize("codec", ["exact", "rot3"])
@pytest.mark.parametrize("rate", [1e17, 1e38])
def test_changes_that_are_finite_but_huge_on_all_sites_are_skipped(codec, rate):
    model, optimizer, sites = probe([(5000,)], every=2, **PLAIN | {"codec": codec})
    optimizer.param_groups[0]["lr"] = rate / 3
    with pytest.warns(RuntimeWarning, match="skipped an outer step on all sites"):
        drift(model, optimizer, 2)
    assert (sites.skipped, set(weights(model).tolist())) == (1, {0})


@on_ranks
def test_a_site_whose_weights_and_moments_are_nan_recovers():
    model, optimizer, sites = job(delay=2)
    with pytest.warns(RuntimeWarning, match="not finite"):
        train(model, optimizer, range(5))
        model(batch(5) * (math.nan if dist.get_rank() == 2 else 1)).backward()
        optimizer.step()
        train(model, optimizer, range(6, 13))
    skipped, before = sites.skipped, model(batch(0, 0))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(model, optimizer, [0] * 8, rank=0)
        sites.synchronize()
    assert sites.skipped == skipped > 0
    assert model(batch(0, 0)) < 0.7 * before
    assert_same_on_all_ranks(everything(model))


@on_ranks
def test_no_step_reads_a_tensor_and_so_waits_for_a_gpu():
    model, optimizer, _ = job(every=6, fragments=2, delay=1)
    train(model, optimizer, range(13))
    # Without gradients, the optimizer itself does nothing.
    model.zero_grad()

    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.add(function.__name__)
            return function(*args, **(kwargs or {}))

    def on_the_host(reading):
        with torch._C.DisableTorchFunction():
            return read(reading).numpy()

    # A reading is of the host's copy, and on a GPU only made at a later outer step.
    names, read = set(), Reading.value
    with mock.patch.object(Reading, "value", on_the_host), Calls():
        for _ in range(6):
            optimizer.step()
    assert "where" in names
    assert not names & {"item", "__bool__", "__float__", "__int__", "tolist", "cpu"}


@on_ranks
def test_offloading_changes_no_bit():
    results = []
    for offload in False, True:
        model, optimizer, sites = job(delay=1, offload=offload)
        train(model, optimizer, range(9))
        results.append(
            flat([everything(model), sites.state_dict()["whole model"][0]["anchor"].to(DEVICE)])
        )
    assert torch.equal(*results)
    anchor = sites._turns.outer.anchor
    assert anchor.device.type == "cpu" and anchor.is_pinned() == (DEVICE == "cuda")


@on_ranks
def test_a_parameter_that_is_unfrozen_later_needs_a_new_diloco():
    model = Net()
    model.layers[0].requires_grad_(False)
    _, optimizer, old = job(model)
    model.requires_grad_(True)
    with pytest.raises(RuntimeError, match=r"shape \[161, 128\] was unfrozen"):
        train(model, optimizer, [0])
    new = DiLoCo(model, optimizer, every=2, **PLAIN)
    train(model, optimizer, range(2))
    assert_same_on_all_ranks(weights(model))
    assert (old.step, new.step) == (1, 2)
    with pytest.raises(RuntimeError, match="a newer DiLoCo"):
        old.synchronize()
    copy.deepcopy((model, optimizer))[1].step()
    assert new.step == 2


@on_ranks
def test_sites_that_differ_all_get_an_error_that_says_how():
    for name, odd in {"every": 5, "codec": "rot2", "delay": 3, "outer_lr": 0.1}.items():
        with pytest.raises(ValueError, match=f"differ in {name}: .* rank 2 has {odd}"):
            job(**({name: odd} if dist.get_rank() == 2 else {}))
    with pytest.raises(ValueError, match=r"differ in tensor 0: .* rank 1 has torch.float32 \[6\]"):
        probe([(5 + dist.get_rank(),)])


@on_ranks
def test_bad_arguments_are_named():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters())
    meta, complex_ = nn.Linear(2, 2, device="meta"), nn.Linear(2, 2, dtype=torch.complex64)
    for error, text, arguments in [
        (TypeError, "must be a torch.nn.Module", {"model": optimizer}),
        (TypeError, "must be an optimizer", {"optimizer": [optimizer, None]}),
        (ValueError, "optimizers is empty", {"optimizer": []}),
        (ValueError, "trains none of the model's", {"model": Net()}),
        (ValueError, "meta", {"model": meta, "optimizer": torch.optim.SGD(meta.parameters())}),
        (TypeError, "real", {"model": complex_, "optimizer": torch.optim.SGD([complex_.bias])}),
        (ValueError, "every must be at least 1", {"every": 0}),
        (TypeError, "every must be an integer", {"every": 2.5}),
        (ValueError, r"fragments must be from 1 to every \(20\)", {"fragments": 21}),
        (ValueError, "delay must be less than every", {"delay": 20}),
        (ValueError, "outer_lr must be positive", {"outer_lr": math.nan}),
        (TypeError, "outer_lr must be a number", {"outer_lr": "1"}),
        (ValueError, "outer_momentum must be", {"outer_momentum": 1}),
        (TypeError, "adapt_optimizer must be True or False", {"adapt_optimizer": "no"}),
        (ValueError, "rot9", {"codec": "rot9"}),
        (ValueError, "no error feedback", {"codec": "cntk1"}),
        (TypeError, "not a group or a mesh", {"process_group": [0, 1]}),
    ]:
        with pytest.raises(error, match=text):
            DiLoCo(**{"model": model, "optimizer": optimizer, **arguments})
    group = subgroup(0, 1)
    if dist.get_rank() == 2:
        with pytest.raises(ValueError, match="not in process_group"):
            DiLoCo(model, optimizer, process_group=group)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        job(nn.Linear(2, 2))


@pytest.mark.parametrize("count", [1, 2, 7, 40])
def test_a_cut_covers_every_value_once_in_even_parts_without_slivers(count):
    shapes = [(3000, 64), (), (5,), (9001,), (2, 5000), (0, 3), (70, 70), (3,)]
    values = torch.arange(sum(map(math.prod, shapes)))
    tensors = map(torch.Tensor.view, values.split(list(map(math.prod, shapes))), shapes)
    tensors = [torch.atleast_1d(tensor) for tensor in tensors]
    parts = cut([Band(i, 0, tuple(each.shape)) for i, each in enumerate(tensors)], count)
    bands = [band for part in parts for band in part]
    assert torch.equal(flat([tensors[band.number][band.rows] for band in bands]), values)
    assert max(sum(band.size for band in part) for part in parts) < len(values) / count + 8192
    assert sorted(band.size for band in bands if band.size < 4096) == [1, 3, 5]
