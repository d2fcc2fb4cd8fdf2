"""The settings that follow from an optimizer, and error feedback that suits its momentum."""

import warnings

import pytest
import torch
from gradwire.torch import State, all_reduce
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

MATRICES = [(96, 128), (64, 256)]


class Soap(optim.AdamW):
    """Only its name tells that it is not Adam."""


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
        (Soap, {}, {}, "rot8"),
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
    kept = [b.residuals.tensors[0] for b in loaded._run.hook_buckets.values() if b.residuals]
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


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("kind", "settings", "warnings_expected"),
    [
        (optim.Muon, {}, 1),
        (Soap, {}, 1),
        (optim.AdamW, {}, 0),
        (optim.Muon, {"codec": "rot8"}, 0),
        (optim.Muon, {"codec": "rot5", "error_feedback": True}, 0),
    ],
)
def test_muon_on_noisy_gradients_warns_once_if_no_optimizer_was_given(
    kind, settings, warnings_expected
):
    model = wrap(Probe(MATRICES), State(**settings))
    optimizer, unrelated = kind(model.parameters()), optim.Muon([torch.zeros(2, 2)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(3):
            backward(model, gradients(step, shapes=MATRICES))
            unrelated.step()
            optimizer.step()
    ours = [str(each.message) for each in caught if "pass optimizer=" in str(each.message)]
    assert len(ours) == warnings_expected
    assert all(each.startswith(f"{kind.__name__} amplifies the noise of rot4") for each in ours)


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
