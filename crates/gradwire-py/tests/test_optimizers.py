"""The settings that follow from an optimizer, and error feedback that suits its momentum."""

import pytest
import torch
from gradwire.torch import State, all_reduce
from gradwire.torch._state import channel_of
from ranks import DEVICE
from support import (
    SHAPES,
    Probe,
    assert_error,
    backward,
    flat,
    gradients,
    mean_gradients,
    noise,
    reloaded,
    wrap,
)
from torch import optim
from torch.distributed.optim import ZeroRedundancyOptimizer

MATRICES = [(96, 128), (64, 256)]


class Whitening(optim.SGD):
    """Only its own `step` tells that it is not SGD."""

    def step(self, closure=None):
        return super().step(closure)


class Tuned(optim.AdamW):
    """It steps as AdamW does."""


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("kind", "options", "settings", "expected"),
    [
        (optim.AdamW, {}, {}, "rot4"),
        (optim.SGD, {"momentum": 0.9}, {}, "rot4"),
        (optim.Muon, {}, {}, "rot5 with error feedback"),
        (optim.Muon, {"momentum": 0.5}, {}, "rot8"),
        (optim.Muon, {}, {"error_feedback": False}, "rot8"),
        (optim.Muon, {}, {"codec": "rot2"}, "rot2"),
        (optim.Adagrad, {}, {}, "rot8"),
        (Whitening, {}, {}, "rot8"),
        (Tuned, {}, {}, "rot4"),
    ],
)
def test_the_report_shows_what_was_chosen_for_an_optimizer(kind, options, settings, expected):
    probe = Probe([*MATRICES, (8, 8)]).to(DEVICE)
    first, second, small = probe.parameters()
    state = State(
        optimizer=kind([first, second, small], **options), rule={second: "rot6"}, **settings
    )
    backward(wrap(probe, state), gradients(0, shapes=[*MATRICES, (8, 8)]))
    report = state.report()
    assert report.settings == {"weights.0": expected, "weights.1": "rot6", "weights.2": "exact"}
    assert (f"for {kind.__name__}" in str(report)) == ("codec" not in settings)


class Foreign(optim.Optimizer):
    """Another library's optimizer, of which only the settings count."""

    def __init__(self, parameters, **settings):
        super().__init__(parameters, {"lr": 0.1, "weight_decay": 0, **settings})

    def step(self, closure=None):
        pass


class Container(optim.Optimizer):
    """Like torchtitan's."""

    def __init__(self, *members):
        self.members = members
        super().__init__([p for m in members for g in m.param_groups for p in g["params"]], {})

    def step(self, closure=None):
        for member in self.members:
            member.step()


class Wrapper:
    """Like the schedule-free one, this is no `Optimizer`."""

    def __init__(self, base):
        self.base, self.step = base, base.step


class Shampoo(Foreign):
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["left"] = torch.eye(len(weight))


ADAM = {"betas": (0.9, 0.99), "eps": 1e-8}
TIMM_MUON = {**ADAM, "momentum": 0.95, "ns_steps": 5, "algo": "muon"}
FOUR, FIVE, EIGHT = "rot4", "rot5 with error feedback", "rot8"


def mixed_muon(a, b):
    groups = [{"params": [a], "use_muon": True, "momentum": 0.95}]
    return Foreign([*groups, {"params": [b], "use_muon": False, **ADAM}])


def with_settings(**settings):
    return lambda a, b: Foreign([a, b], **settings)


FAMILIES = {
    "NAdam": (lambda *both: optim.NAdam(both), FOUR, FOUR),
    "RAdam": (lambda *both: optim.RAdam(both), FOUR, FOUR),
    "Adafactor": (lambda *both: optim.Adafactor(both), FOUR, FOUR),
    "transformers' Adafactor": (with_settings(decay_rate=-0.8, clip_threshold=1), FOUR, FOUR),
    "8-bit Adam": (with_settings(**ADAM, alpha=0, t_alpha=None, t_beta3=None), FOUR, FOUR),
    "fused Adam": (with_settings(**ADAM, bias_correction=True), FOUR, FOUR),
    "Lion": (with_settings(betas=(0.9, 0.99)), FOUR, FOUR),
    "LAMB": (with_settings(**ADAM, grad_averaging=True, max_grad_norm=1), FOUR, FOUR),
    "schedule-free": (with_settings(**ADAM, r=0, k=0, weight_lr_power=2), FOUR, FOUR),
    "a user's own key": (lambda *both: optim.Adam([{"params": both, "name": "x"}]), FOUR, FOUR),
    "the first Muon": (with_settings(momentum=0.95), FIVE, FIVE),
    "mixed Muon": (mixed_muon, FIVE, FOUR),
    "timm's Muon": (
        lambda a, b: Foreign([{"params": [a]}, {"params": [b], "use_fallback": True}], **TIMM_MUON),
        FIVE,
        FOUR,
    ),
    "AdaMuon": (with_settings(**TIMM_MUON | {"algo": "adamuon"}), EIGHT, EIGHT),
    "SOAP": (with_settings(**ADAM, shampoo_beta=0.95), EIGHT, EIGHT),
    "GaLore": (
        lambda a, b: optim.Adam([{"params": [a], "update_proj_gap": 200}, {"params": [b]}]),
        EIGHT,
        FOUR,
    ),
    "Shampoo with Adam's settings": (lambda *both: Shampoo(both, **ADAM), EIGHT, EIGHT),
    "a container": (lambda a, b: Container(optim.Muon([a]), optim.AdamW([b])), FIVE, FOUR),
    "a wrapper": (lambda *both: Wrapper(optim.AdamW(both)), FOUR, FOUR),
    "ZeRO": (lambda *both: ZeroRedundancyOptimizer(both, optim.AdamW), FOUR, FOUR),
    "ZeRO of Muon": (lambda *both: ZeroRedundancyOptimizer(both, optim.Muon), FIVE, FIVE),
}


@pytest.mark.ranks
@pytest.mark.parametrize("family", FAMILIES)
def test_an_optimizer_is_known_by_what_it_holds(family):
    make, *expected = FAMILIES[family]
    for is_passed in True, False:
        probe = Probe(MATRICES).to(DEVICE)
        optimizer = make(*probe.parameters())
        model = wrap(probe, state := State(optimizer=optimizer if is_passed else None))
        for step in range(3):
            backward(model, gradients(step, shapes=MATRICES))
            optimizer.step()
        assert [state.report().settings[f"weights.{index}"] for index in (0, 1)] == expected


def error_in_momentum(momentum, **settings):
    probe = Probe(MATRICES).to(DEVICE)
    state = State("rot4", optimizer=optim.Muon(probe.parameters(), momentum=momentum), **settings)
    model, got, wanted = wrap(probe, state), 0, 0
    for step in range(40):
        got = momentum * got + flat(backward(model, gradients(step, shapes=MATRICES)))
        wanted = momentum * wanted + flat(mean_gradients(step, shapes=MATRICES))
    return float((got - wanted).square().sum() / wanted.square().sum())


@pytest.mark.ranks
def test_feedback_that_decays_as_the_momentum_does_leaves_only_the_last_steps_noise_in_it():
    without = error_in_momentum(0.8)
    matched = error_in_momentum(0.8, error_feedback=True)
    # The momentum holds 1 / (1 - 0.8**2) steps' worth of signal, and of noise without feedback.
    assert matched == pytest.approx(without * (1 - 0.8**2), rel=0.05)
    assert error_in_momentum(0.8, error_feedback=True, feedback_decay=1) > 1.07 * matched
    in_float32 = error_in_momentum(0.8, error_feedback=True, residual_dtype=torch.float32)
    assert matched != in_float32 and matched == pytest.approx(in_float32, rel=0.02)


@pytest.mark.ranks
@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_a_run_under_muon_and_adamw_resumes_bit_for_bit(dtype):
    def start():
        probe = Probe(SHAPES).to(DEVICE)
        each = list(probe.parameters())
        both = [optim.Muon(each[0:3:2]), optim.AdamW([each[1], *each[3:]])]
        state = State(optimizer=both, residual_dtype=dtype)
        return wrap(probe, state), state

    (model, state), (resumed, loaded) = start(), start()
    for step in range(3):
        backward(model, gradients(step))
    loaded.load_state_dict(reloaded(state.state_dict()))
    for step in range(3, 6):
        results = [flat(backward(each, gradients(step))) for each in (model, resumed)]
        assert torch.equal(*results)
    kept = [each.tensors[0] for each in loaded._channel.residuals.values()]
    assert {each.dtype for each in kept} == {dtype or torch.bfloat16}


@pytest.mark.ranks
def test_unnamed_gradients_of_one_shape_share_no_residual_under_muon():
    weight = torch.nn.Parameter(torch.zeros(96, 128, device=DEVICE))
    state = State(optimizer=optim.Muon([weight]))
    mean = sum(noise((96, 128), rank) for rank in range(3)) / 3
    for name, bounds in (None, (2e-4,)), ("weight", (0.009, 0.005)):
        weight.grad = noise((96, 128), torch.distributed.get_rank())
        all_reduce(weight.grad, state, name=name)
        assert_error(weight.grad, mean, *bounds)


def job(kind, passed, **settings):
    """`kind` steps the first matrix and AdamW the second. `passed` picks those for the state."""
    probe = Probe(MATRICES).to(DEVICE)
    both = [kind(probe.weights[:1].parameters()), optim.AdamW(probe.weights[1:].parameters())]
    state = State(optimizer=both[passed] or None, **settings)
    model = wrap(probe, state)

    def step(number, size=1):
        result = backward(model, [size * x for x in gradients(number, shapes=MATRICES)])
        for optimizer in both:
            optimizer.step()
        return result

    return state, step


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("kind", "passed", "settings", "expected"),
    [
        (optim.Muon, slice(0), {}, "rot5 with error feedback"),
        (optim.Muon, slice(1, 2), {}, "rot5 with error feedback"),
        (Whitening, slice(0), {}, "rot8"),
        (optim.Muon, slice(0), {"codec": "rot2"}, "rot2"),
    ],
)
def test_an_optimizer_that_was_not_passed_counts_from_its_first_step_and_after_a_resume(
    kind, passed, settings, expected
):
    (state, step), (loaded, resumed) = (job(kind, passed, **settings) for _ in range(2))
    for number in range(3):
        step(number)
        # Another model's optimizer, on one rank, changes nothing.
        if torch.distributed.get_rank() == 0:
            optim.Muon([torch.zeros(2, 2)]).step()
    chosen = state.report().settings
    assert chosen == {"weights.0": expected, "weights.1": settings.get("codec", "rot4")}
    loaded.load_state_dict(reloaded(state.state_dict()))
    for number in range(3, 6):
        assert torch.equal(flat(step(number)), flat(resumed(number)))


@pytest.mark.ranks
@pytest.mark.parametrize("spike_at", [0, 5])
@pytest.mark.parametrize("spiked_ranks", [(0, 1, 2), (1,)], ids=str)
@pytest.mark.parametrize("codec", [None, "cntk1"])
def test_a_spike_does_not_come_back_in_the_next_gradients(codec, spiked_ranks, spike_at):
    errors = []
    for size in 1, 1e4 if torch.distributed.get_rank() in spiked_ranks else 1:
        _, step = job(optim.Muon, slice(2), codec=codec)
        results = [step(n, size if n == spike_at else 1)[0] for n in range(spike_at + 4)][-3:]
        means = [mean_gradients(spike_at + n, shapes=MATRICES)[0] for n in (1, 2, 3)]
        errors.append(torch.stack([(a - b).norm() for a, b in zip(results, means, strict=True)]))
    assert (errors[1] < 1.1 * errors[0]).all(), errors


@pytest.mark.ranks
def test_feedback_takes_up_again_after_the_gradients_have_grown_for_good():
    def error(growth, **settings):
        model, own = (
            wrap(Probe(MATRICES), State("cntk2", **settings)),
            gradients(0, shapes=MATRICES),
        )
        sizes = [1] * 4 + [growth] * 24
        results = [flat(backward(model, [x * size for x in own])) / size for size in sizes]
        return (sum(results[-16:]) / 16 - flat(mean_gradients(0, shapes=MATRICES))).norm()

    assert error(30) < 1.2 * error(1) < 0.7 * error(1, error_feedback=False)


@pytest.mark.parametrize(
    ("settings", "error", "match"),
    [
        ({"feedback_decay": 0}, ValueError, "above 0 and at most 1"),
        ({"feedback_decay": 1.5}, ValueError, "above 0 and at most 1"),
        ({"feedback_decay": float("nan")}, ValueError, "above 0 and at most 1"),
        ({"feedback_decay": "0.9"}, TypeError, "must be a number"),
        ({"residual_dtype": torch.float16}, ValueError, "float32 or torch.bfloat16"),
        ({"optimizer": optim.AdamW}, TypeError, "optimizer must be"),
    ],
)
def test_wrong_settings_of_feedback_are_refused(settings, error, match):
    with pytest.raises(error, match=match):
        State(**settings)


@pytest.mark.ranks
def test_lists_of_layers_with_the_same_shapes_share_no_residual_under_muon():
    layers = [Probe(MATRICES).to(DEVICE) for _ in range(2)]
    state = State(optimizer=optim.Muon([p for layer in layers for p in layer.parameters()]))
    for step in range(3):
        for layer, size in zip(layers, [1, 1e-3], strict=True):
            backward(layer, [size * x for x in gradients(step, shapes=MATRICES)])
            all_reduce(own := [each.grad for each in layer.parameters()], state)
            assert_error(flat(own), size * flat(mean_gradients(step, shapes=MATRICES)), below=0.015)
    assert len(state._channel.residuals) == 2


@pytest.mark.ranks
def test_a_compiled_optimizer_step_is_heard_of():
    probe, state = Probe(MATRICES).to(DEVICE), State()
    model, step = wrap(probe, state), optim.Adagrad(probe.parameters()).step
    step = torch.compile(lambda step=step: step(), backend="eager")
    for number in range(2):
        backward(model, gradients(number, shapes=MATRICES))
        step()
    assert state.report().settings["weights.0"] == "rot8"


@pytest.mark.ranks
@pytest.mark.parametrize("kind", [optim.Muon, optim.Adagrad])
def test_a_graph_is_not_captured_before_the_ranks_have_agreed_on_the_optimizer(kind):
    probe, state = Probe(MATRICES).to(DEVICE), State()
    backward(wrap(probe, state), gradients(0, shapes=MATRICES))
    kind(probe.parameters()).step()
    channel = channel_of(state)
    plan = next(iter(channel._plans.values()))
    # Gloo only stands in for NCCL here, since the capture is refused before it sends anything.
    plan.link.runs_side_by_side = False
    with pytest.raises(RuntimeError, match="before the ranks have chosen their optimizer's codec"):
        channel._begin_capture(plan)


@pytest.mark.ranks
def test_the_gradients_of_a_hand_written_loop_follow_the_loss_scale():
    results = []
    for scales in [1.0] * 4, [1.0, 1024.0, 4.0, 64.0]:
        probe, scaler = Probe(MATRICES).to(DEVICE), torch.amp.GradScaler(DEVICE)
        state = State(optimizer=optim.Muon(probe.parameters()))
        scaler.scale(torch.ones((), device=DEVICE))
        for step, scale in enumerate(scales):
            scaler.update(scale)
            probe.zero_grad()
            scaler.scale(probe(gradients(step, shapes=MATRICES))).backward()
            all_reduce(own := [each.grad for each in probe.parameters()], state)
        results.append(flat(own) / scale)
    assert torch.equal(*results)


@pytest.mark.ranks
def test_ranks_that_each_step_their_own_parameters_agree_on_the_codecs():
    probe, state = Probe([*MATRICES, (64, 64)]).to(DEVICE), State()
    model, own = wrap(probe, state), [probe.weights[torch.distributed.get_rank()]]
    optimizer = [optim.Muon, optim.Adagrad, optim.AdamW][torch.distributed.get_rank()](own)
    # Another library's optimizer may use this name for anything.
    optimizer.optim = "adam"
    for step in range(2):
        backward(model, gradients(step, shapes=[*MATRICES, (64, 64)]))
        optimizer.step()
    chosen = [state.report().settings[f"weights.{index}"] for index in range(3)]
    assert chosen == ["rot5 with error feedback", "rot8", "rot4"]


@pytest.mark.ranks
def test_two_losses_that_are_scaled_before_either_backward_pass_both_follow_the_scale():
    results = []
    for scales in [1.0] * 3, [1.0, 1024.0, 4.0]:
        models = [wrap(Probe(MATRICES), State("cntk1")) for _ in range(2)]
        scaler = torch.amp.GradScaler(DEVICE)
        scaler.scale(torch.ones((), device=DEVICE))
        for step, scale in enumerate(scales):
            scaler.update(scale)
            models[1].zero_grad()
            for loss in [scaler.scale(each(gradients(step, shapes=MATRICES))) for each in models]:
                loss.backward()
        results.append(flat(each.grad for each in models[1].parameters()) / scale)
    assert torch.equal(*results)
