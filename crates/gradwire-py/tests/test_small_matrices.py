"""Many small matrices, as LoRA has, which share blocks."""

import pytest
import torch
from gradwire.torch import State, all_reduce
from ranks import DEVICE
from support import (
    Probe,
    assert_error,
    assert_same_on_all_ranks,
    backward,
    flat,
    gradients,
    mean_gradients,
    reloaded,
    wrap,
)

pytestmark = pytest.mark.ranks
LORA = [(4, 576), (576, 4), (4, 576), (192, 4)] * 12
SIZES = [10.0 ** -(index % 4) for index in range(len(LORA))]


def uneven(tensors):
    return [tensor * size for tensor, size in zip(tensors, SIZES, strict=True)]


def through_ddp(state, **options):
    model = wrap(Probe(LORA), state, **options)
    return lambda step: backward(model, uneven(gradients(step, shapes=LORA)))


def through_a_list(state):
    def reduce(step):
        all_reduce(tensors := uneven(gradients(step, shapes=LORA)), state)
        return tensors

    return reduce


@pytest.mark.parametrize(
    ("way", "options"),
    [
        (through_a_list, {}),
        (through_ddp, {}),
        (through_ddp, {"static_graph": True}),
        (through_ddp, {"gradient_as_bucket_view": True, "find_unused_parameters": True}),
    ],
)
def test_rank_4_sends_a_sixth_of_the_bytes_and_no_matrix_drowns_another(way, options):
    state = State()
    reduce = way(state, **options)
    for step in range(3):
        results = reduce(step)
        assert_same_on_all_ranks(flat(results))
        for result, mean in zip(results, uneven(mean_gradients(step, shapes=LORA)), strict=True):
            assert_error(result, mean, below=0.03, above=0.005)
    assert state.bytes_sent + state.bytes_saved > 7 * state.bytes_sent


@pytest.mark.parametrize("settings", [{"exact_below": 4096}, {"row_scales": False}])
def test_small_matrices_stay_exact_below_a_size_that_was_named_or_without_row_scales(settings):
    results = through_ddp(State(**settings))(0)
    assert_error(flat(results), flat(uneven(mean_gradients(0, shapes=LORA))), below=1e-12)


@pytest.mark.parametrize("settings", [{}, {"error_feedback": True}])
def test_a_run_resumes_bit_for_bit_however_ddp_cuts_its_buckets(settings):
    state, loaded = State(**settings), State(**settings)
    reduce = through_ddp(state)
    for step in range(3):
        reduce(step)
    loaded.load_state_dict(reloaded(state.state_dict()))
    resumed = through_ddp(loaded, bucket_cap_mb=0.1)
    for step in range(3, 6):
        assert torch.equal(flat(reduce(step)), flat(resumed(step)))


@pytest.mark.parametrize("static_graph", [False, True])
def test_matrices_of_two_types_are_averaged(static_graph):
    probe = Probe(LORA)
    probe.weights[0].data = probe.weights[0].data.bfloat16()
    model = wrap(probe, State(), static_graph=static_graph)
    for step in range(3):
        results = backward(model, gradients(step, shapes=LORA))
        assert_error(flat(results), flat(mean_gradients(step, shapes=LORA)), below=0.03)


def test_an_unused_matrix_stays_zero_beside_the_others():
    model = wrap(Probe(LORA), State())
    inputs = gradients(0, shapes=LORA)
    inputs[5].zero_()
    assert not backward(model, inputs)[5].any()


@pytest.mark.parametrize("way", ["ddp", "list"])
def test_the_unused_rows_of_small_tables_stay_zero_beside_shared_matrices(way):
    model = torch.nn.Sequential(torch.nn.Embedding(50, 4), *(torch.nn.Linear(4, 4) for _ in "ab"))
    model.extend(torch.nn.Linear(*sizes) for sizes in [(4, 500), (500, 4)] * 4)
    state = State()
    model = wrap(model, state) if way == "ddp" else model.to(DEVICE)
    model(torch.tensor([torch.distributed.get_rank()], device=DEVICE)).sum().backward()
    table, *others = (each.grad for each in model.parameters())
    if way == "list":
        all_reduce([table, *others], state)
    assert table.any(dim=1).nonzero().flatten().tolist() == [0, 1, 2]
    assert state.bytes_saved > state.bytes_sent
