"""What `State.report` and PyTorch's profiler show of a run."""

import json
import math
import os
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gradwire.torch import State, all_reduce
from gradwire.torch._channel import crossings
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


def on_real_hosts():
    """Has the ranks' sockets count, though they are on the loopback interface."""
    place_on("ab")
    return mock.patch.object(crossings, "is_between_hosts", lambda *_: True)


def pipeline(values):
    (dist.recv if dist.get_rank() else dist.send)(values, 1 - dist.get_rank())


def unrecorded(values):
    pipeline(values.repeat(4).view(torch.uint8))


def experts(values):
    dist.all_to_all_single(torch.empty_like(values), values)


@pytest.mark.ranks(size=2)
@pytest.mark.parametrize(
    ("besides", "copies", "named"),
    [
        (torch.clone, 0, "sent between hosts"),
        (pipeline, 0.5, "pipeline stages"),
        (unrecorded, 2, "another library"),
        (experts, 0.5, "experts"),
        (dist.all_reduce, 1, "tensor parallelism"),
    ],
)
def test_the_ratio_counts_and_the_table_names_what_else_crosses(besides, copies, named):
    with on_real_hosts():
        model, values = (
            wrap(Probe([(512, 512)]), state := State()),
            torch.ones(2**18, device=DEVICE),
        )
        for step in range(4):
            backward(model, gradients(step, shapes=[(512, 512)]))
            besides(values)
        dist.barrier()
        report = state.report()
    # DDP begins by sending its weights from one rank to the other.
    other = (4 * copies + 0.5) * values.nbytes
    assert report["other_bytes_between_hosts"] == pytest.approx(other, rel=0.1)
    sent = other + state.bytes_between_hosts
    assert report["ratio"] == pytest.approx((other + 4 * values.nbytes) / sent, rel=0.1)
    assert named in str(report) and "RDMA" not in str(report)


@pytest.mark.ranks(size=2)
def test_it_says_so_where_it_cannot_see_the_traffic():
    place_on("ab")
    report = report_after(State(), 2)
    assert "other_bytes_between_hosts" not in report and "as with RDMA" in str(report)
    place_on("aa")
    assert "RDMA" not in str(report_after(State(), 2))


@pytest.mark.parametrize(
    ("own", "peer", "counts"),
    [
        (("10.0.0.1", 40000), ("10.0.0.2", 29500), True),
        (("10.0.0.1", 40000), ("10.0.0.1", 29500), False),
        (("::ffff:127.0.0.1", 40000), ("::ffff:127.0.1.1", 29500), False),
        (("10.0.0.1", 40000), ("10.0.0.2", 443), False),
    ],
)
def test_only_connections_to_other_hosts_ranks_count(own, peer, counts):
    assert crossings.is_between_hosts(own, peer) == counts


def test_reading_a_sockets_counts_leaves_it_open_and_blocking():
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.setdefaulttimeout(1)
        try:
            crossings.tally()
        finally:
            socket.setdefaulttimeout(None)
        assert os.get_blocking(server.fileno())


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
