"""What `State.report` and PyTorch's profiler show of a run."""

import json
import math

import pytest
import torch
from gradwire.torch import State, all_reduce
from ranks import BACKEND, DEVICE
from support import SHAPES, Probe, backward, flat, gradients, place_on, wrap
from torch.profiler import _ExperimentalConfig, profile


def report_after(state, steps, **options):
    model = wrap(Probe(SHAPES), state, **options)
    for step in range(steps):
        backward(model, gradients(step))
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return state.report()


def test_before_the_first_step_what_is_unknown_is_nan():
    report = State().report()
    assert report["step"] == report["bytes_between_hosts"] == report["bytes_inside_host"] == 0
    assert all(math.isnan(report[key]) for key in ("ratio", "error", "link_seconds"))
    assert "sent between hosts" in str(report)


@pytest.mark.ranks(size=4)
def test_the_report_has_the_bytes_the_ratio_and_the_times_as_plain_numbers():
    place_on("aabb")
    state = State()
    report = report_after(state, 5)
    assert json.loads(json.dumps(report)) == report and report["step"] == 5
    assert report["bytes_between_hosts"] == state.bytes_between_hosts > 0
    assert report["bytes_inside_host"] == state.bytes_inside_host > state.bytes_between_hosts
    # A ring of four sends one and a half gradients out of each host, and here a host has two ranks.
    ring = 1.5 * 4 * sum(map(math.prod, SHAPES))
    assert report["ratio"] == pytest.approx(5 * ring / (2 * state.bytes_between_hosts), rel=0.15)
    assert report["coding_seconds"] > 0 and report["link_seconds"] > 0
    assert f"{report['ratio']:.1f} times fewer bytes" in str(report)


@pytest.mark.ranks
def test_the_worst_parameters_come_first_with_the_errors_of_their_codecs():
    probe = Probe(SHAPES).to(DEVICE)
    state = State(rule={probe.weights[2]: "rot2", probe.weights[5]: "rot8"})
    backward(wrap(probe, state), gradients(0))
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    errors = {key: value for key, value in state.report().items() if key.startswith("error/")}
    first, *middle, last = errors
    assert (first, last) == ("error/weights.2", "error/weights.5")
    assert errors[first] == pytest.approx(0.133, rel=0.15) and errors[last] < 1e-4
    assert [errors[key] for key in middle] == pytest.approx([0.0117] * 3, rel=0.15)


@pytest.mark.ranks
def test_a_warm_up_reports_no_error_and_the_step_after_it_does():
    assert report_after(State(warmup_steps=2), 2)["error"] == 0
    assert report_after(State(warmup_steps=2), 3)["error"] > 0.005


@pytest.mark.ranks
def test_few_steps_are_sampled_and_sampling_changes_no_result():
    state, sampled = State(), 0
    for step in range(520):
        all_reduce(values := flat(gradients(0)), state, name="x")
        sampled += next(iter(state._channel.gauges.values())).is_sampling
        if step == 255:
            at_a_sampled_step = values
    assert sampled == 6
    twin = State()
    twin.load_state_dict({**state.state_dict(), "step": 254})
    for _ in range(2):
        all_reduce(values := flat(gradients(0)), twin, name="x")
    assert torch.equal(values, at_a_sampled_step)


@pytest.mark.ranks
def test_the_stages_are_named_in_the_profiler():
    model = wrap(Probe(SHAPES), State(error_feedback=True))
    config = _ExperimentalConfig(profile_all_threads=BACKEND == "gloo")
    with profile(experimental_config=config) as trace:
        backward(model, gradients(0))
    stages = {"encode", "decode", "send", "wait", "feedback", "sample"}
    assert {f"gradwire::{stage}" for stage in stages} <= {event.name for event in trace.events()}
