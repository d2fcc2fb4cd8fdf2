"""`state_dict` and `load_state_dict`."""

import collections
import contextlib
import copy
import math
import os
import random
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from gradwire.torch import State, all_reduce
from ranks import DEVICE, Ranks
from support import SHAPES, Probe, assert_error, backward, flat, gradients, noise, wrap

SETTINGS = [{}, {"codec": "cntk1"}, {"codec": "rot2", "error_feedback": True, "warmup_steps": 5}]


def train(folder, resume):
    """Steps 4 to 7 of each setting, after saving or loading."""
    results = []
    for index, settings in enumerate(SETTINGS):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=8.0, growth_interval=2)
        state = State(**settings, scaler=scaler)
        model = wrap(Probe(SHAPES), state)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        parts, path = [state, model, optimizer, scaler], folder / f"{index}-{dist.get_rank()}.pt"
        if resume:
            for part, saved in zip(parts, torch.load(path, weights_only=True), strict=True):
                part.load_state_dict(saved)
        for step in range(4 * resume, 8):
            if step == 4 and not resume:
                torch.save([part.state_dict() for part in parts], path)
            optimizer.zero_grad()
            scaler.scale(model(gradients(step))).backward()
            scaler.step(optimizer)
            scaler.update()
            loose = noise(5000, dist.get_rank(), step)
            all_reduce(loose, state, name="outer")
        results.append(flat([*model.parameters(), loose]).detach().cpu().numpy().tobytes())
    return results


def test_new_processes_continue_bit_for_bit(tmp_path):
    runs = []
    for resume in [False, True]:
        with contextlib.closing(Ranks(3)) as ranks:
            runs.append(ranks.run(train, folder=tmp_path, resume=resume))
    assert runs[0] == runs[1]


@pytest.mark.ranks
def test_a_saved_state_is_a_snapshot_that_a_running_state_can_return_to():
    state = State("cntk1")
    model = wrap(Probe(SHAPES), state)
    backward(model, gradients(0))
    saved = state.state_dict()
    first = [flat(backward(model, gradients(step))) for step in (1, 2)]
    state.load_state_dict(saved)
    assert state.step == 1
    assert torch.equal(flat(first), flat([flat(backward(model, gradients(s))) for s in (1, 2)]))


@pytest.mark.ranks
def test_residuals_of_another_model_are_refused():
    state = State("cntk1")
    backward(wrap(Probe(SHAPES), state), gradients(0))
    saved, fresh = state.state_dict(), State("cntk1")
    fresh.load_state_dict(saved)
    with pytest.raises(ValueError, match=r"has shape \[96, 128\], not \[128, 96\]"):
        backward(wrap(Probe([(128, 96)]), fresh), gradients(0, shapes=[(128, 96)]))


def test_what_is_not_a_saved_state_is_refused():
    good = State().state_dict()
    long = {"shape": [8], "scale": None, "usual": [1, 1], "parts": [[0, 2, torch.zeros(7)]]}
    short = {"shape": [8], "sender": torch.zeros(7), "owner": torch.zeros(0), "start": 0}
    first = {**good, "format": 1, "rank_and_ranks": [0, 1]}
    for match, saved in [
        ("no 'format'", {}),
        ("has format 4", {**good, "format": 4}),
        ("has format 4", {**good, "format": (4, {})}),
        ("step must be", {**good, "step": -1}),
        ("does not fit", {**good, "residuals": {"rank 0": ({"x": long},)}}),
        ("does not fit", {**first, "residuals": {"x": {**short, "scale": torch.ones(())}}}),
        ("cannot load", None),
    ]:
        with pytest.raises(ValueError, match=match):
            State().load_state_dict(saved)


@pytest.mark.ranks
def test_the_state_saved_by_version_0_1_0_still_continues():
    """Each rank's state after two steps, its next gradients and their result. Keep the file."""
    fixture = torch.load(Path(__file__).parent / "data/state-0.1.0.pt", weights_only=True)
    inputs = [x.float().to(DEVICE) for x in fixture["gradients"][dist.get_rank()]]
    state = State("rot2", error_feedback=True, exact_below=100)
    state.load_state_dict(fixture["states"][dist.get_rank()])
    result = backward(wrap(Probe([x.shape for x in inputs]), state), inputs)
    # That version had no row scales, so its noise was another.
    assert_error(flat(result), fixture["result"].to(DEVICE), below=0.6)
    assert state.step == 3


def slots(container):
    """Every place in nested dictionaries, lists and tuples that can be changed."""
    for key in container if isinstance(container, dict) else range(len(container)):
        if not isinstance(container, tuple):
            yield container, key
        if isinstance(container[key], dict | list | tuple):
            yield from slots(container[key])


def damage(saved, rng):
    container, key = rng.choice(list(slots(saved)))
    old = container[key]
    choices = [None, True, -1, 0, 1, 7, 2**63, 2**64, 0.5, math.inf, math.nan, "", "a", [], [1], {}]
    choices += [torch.ones(()), torch.ones(1), torch.ones(2, dtype=torch.int64), torch.ones(0, 2)]
    if isinstance(old, torch.Tensor) and rng.random() < 0.7:
        vector = old.to_dense().flatten()
        choices = [vector[1:], vector.repeat(2), vector[:, None], vector.tolist()[:3]]
        choices += [vector.to_sparse(), vector.to("meta"), vector * math.nan, vector * 0]
        choices += [old.to(dtype) for dtype in (torch.bool, torch.float16, torch.complex64)]
    if rng.random() < 0.1:
        del container[key]
    else:
        container[key] = rng.choice(choices)


@pytest.mark.ranks
def test_a_damaged_state_is_refused_or_goes_on():
    """It fails only with a ValueError. GRADWIRE_FUZZ_ROUNDS makes this a fuzzer."""
    warnings.filterwarnings("ignore", message="the loaded state has no residuals")
    state, values = State("cntk1"), noise(5000, dist.get_rank())
    all_reduce(values.clone(), state, name="outer")
    good, outcomes = state.state_dict(), collections.Counter()
    for seed in range(int(os.environ.get("GRADWIRE_FUZZ_ROUNDS", "300"))):
        saved, rng = copy.deepcopy(good), random.Random(seed)
        with contextlib.suppress(NotImplementedError, RuntimeError):
            for _ in range(rng.choice([1, 1, 2, 3])):
                damage(saved, rng)
        state.load_state_dict(good)
        refused = torch.zeros((), device=DEVICE)
        try:
            state.load_state_dict(saved)
        except ValueError as error:
            assert str(error).startswith("cannot load the state"), seed
            assert state.step == good["step"], seed
            refused += 1
        dist.all_reduce(refused)
        outcomes[bool(refused)] += 1
        if not refused:
            with contextlib.suppress(ValueError):
                all_reduce(values.clone(), state, name="outer")
            state.load_state_dict(state.state_dict())
    assert outcomes[True] > outcomes[False] > 10
