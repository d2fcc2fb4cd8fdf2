"""Steps that are captured in a CUDA graph, and replayed."""

import contextlib
import io
import re

import pytest
import torch
import torch.distributed as dist
from gradwire._run import job, models
from gradwire.torch import State, all_reduce, compress
from gradwire.torch._channel import crossings
from support import (
    SHAPES,
    Probe,
    assert_same_on_all_ranks,
    flat,
    gradients,
    needs_nccl,
    noise,
    place_on,
    reloaded,
    wrap,
)
from test_compress import Net, batch, sharded
from torch.distributed.fsdp import MixedPrecisionPolicy

pytestmark = [pytest.mark.ranks(size=3), needs_nccl]


@pytest.mark.parametrize("hosts", ["abc", "aab"])
def test_replays_give_the_bits_and_the_counts_of_the_same_steps_without_a_graph(hosts):
    place_on(hosts)
    given = [noise(shape, dist.get_rank(), 0, index) for index, shape in enumerate(SHAPES)]
    tensors = [each.clone() for each in given]

    def step(state):
        for tensor, values in zip(tensors, given, strict=True):
            tensor.copy_(values)
        all_reduce(tensors, state)

    plain, state, before = State(), State(), crossings.tally()
    expected = [step(plain) or flat(tensors) for _ in range(6)]
    assert not torch.equal(expected[1], expected[2])

    step(state)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(state)
    assert state.step == 1
    for index in range(1, 6):
        step(state) if index == 3 else graph.replay()
        assert torch.equal(flat(tensors), expected[index]), f"step {index}"
    assert (state.step, state.bytes_sent) == (6, plain.bytes_sent)
    assert crossings.tally().since(before).sent == 2 * plain.bytes_between_hosts

    saved = reloaded(state.state_dict())
    graph.replay()
    seventh = flat(tensors)
    state.load_state_dict(saved)
    graph.replay()
    assert torch.equal(flat(tensors), seventh) and state.step == 7
    graph.reset()


def test_a_backward_pass_of_ddp_is_captured():
    inputs, stream = gradients(0), torch.cuda.Stream()

    def warmed_up(state):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            model = wrap(Probe(SHAPES), state)
            # PyTorch asks for 11 steps of DDP before a capture.
            for _ in range(11):
                model.zero_grad()
                model(inputs).backward()
        torch.cuda.current_stream().wait_stream(stream)
        model.zero_grad()
        return model

    plain, state, graph = warmed_up(State()), State(), torch.cuda.CUDAGraph()
    model = warmed_up(state)
    with torch.cuda.graph(graph, stream=stream):
        model(inputs).backward()
    for _ in range(3):
        graph.replay()
        plain.zero_grad()
        plain(inputs).backward()
        actual, expected = (flat([p.grad for p in each.parameters()]) for each in (model, plain))
        assert torch.equal(actual, expected)
        assert_same_on_all_ranks(actual)
    assert state.step == 14
    graph.reset()


@pytest.mark.ranks(size=4)
def test_fsdp2_is_captured_and_the_report_of_run_counts_the_replays_and_names_the_weights():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    plain, model = (sharded(Net(), "fsdp", mp_policy=policy) for _ in range(2))
    inputs, stream, graph = batch(0), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    compress(plain)
    run = job.Job(None)
    run.adopt(models.Fsdp(model))

    def local_gradients(of):
        return flat([each.grad.to_local() for each in of.parameters()])

    # As torchtitan does: two steps on the graph's stream, and then the capture.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for each in plain, plain, model, model:
            each(inputs).backward()
            each.zero_grad()
    torch.cuda.synchronize()
    with (
        pytest.warns(UserWarning, match="disable_cuda_graphs"),
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
    ):
        model(inputs).backward()
    for _ in range(3):
        for weight in *plain.parameters(), *model.parameters():
            weight.detach().to_local().mul_(0.9)
        graph.replay()
        actual = local_gradients(model)
        torch.cuda.synchronize()
        plain.zero_grad()
        plain(inputs).backward()
        assert torch.equal(actual, local_gradients(plain))
    with contextlib.redirect_stderr(io.StringIO()) as said:
        run.end()
    if dist.get_rank() == 0:
        assert re.search(r"^step +5$", said.getvalue(), re.MULTILINE), said.getvalue()
        assert "weights cross between hosts uncompressed" in said.getvalue()
    graph.reset()


def test_a_step_that_never_ran_or_warms_up_or_has_error_feedback_is_refused():
    values = noise(9000, 0)
    new, warming, feedback = State(), State(warmup_steps=5), State(error_feedback=True)
    all_reduce(values, warming)
    all_reduce(values, feedback)
    for state, reason in (new, "before you"), (warming, "before you"), (feedback, "feedback"):
        graph = torch.cuda.CUDAGraph()
        with pytest.raises(RuntimeError, match=reason), torch.cuda.graph(graph):
            values.add_(1)
            all_reduce(values, state)
    assert (new.step, warming.step, feedback.step) == (0, 1, 1)
