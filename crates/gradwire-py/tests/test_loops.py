"""What hand-written loops rely on: ops, lists, names, rules and calls in flight."""

import ctypes
import gc
import weakref
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from gradwire.torch import State, all_gather, all_reduce, decode, encode, reduce_scatter
from gradwire.torch._channel import owners
from ranks import DEVICE
from support import (
    SHAPES,
    Probe,
    assert_error,
    assert_same_on_all_ranks,
    backward,
    flat,
    gradients,
    mean_gradients,
    needs_nccl,
    noise,
    wrap,
)

pytestmark = pytest.mark.ranks


def own_and_mean(shape, step=0):
    return noise(shape, dist.get_rank(), step), sum(
        noise(shape, rank, step) for rank in range(3)
    ) / 3


def test_the_op_is_a_sum_or_a_mean_in_either_spelling():
    ops = dist.ReduceOp
    for op, factor in [("sum", 3), (ops.SUM, 3), (ops(ops.SUM), 3), ("mean", 1), (ops.AVG, 1)]:
        own, mean = own_and_mean((3, 5000))
        shard = own.new_empty(5000)
        reduce_scatter(shard, own, State("rot8"), op)
        all_reduce(own, State("rot8"), op=op)
        assert_error(shard, factor * mean[dist.get_rank()], below=3e-4)
        assert_error(own, factor * mean, below=3e-4)
    for op in [ops.MAX, ops.PRODUCT, "max", None]:
        with pytest.raises(ValueError, match="op must be"):
            all_reduce(own, State(), op)
    with pytest.raises(ValueError, match="ranks 0 and 1 disagree on the op"):
        all_reduce(own, State(), "sum" if dist.get_rank() else "mean")


@pytest.mark.parametrize("async_op", [False, True])
def test_a_list_travels_in_one_call_and_its_small_tensors_stay_exact(async_op):
    state, tensors, mean = State(), gradients(0), mean_gradients(0)
    tensors[0] *= 1000
    tensors[2] = tensors[2].bfloat16()
    tensors[4] = tensors[4].to(memory_format=torch.channels_last)
    future = all_reduce(tensors, state, async_op=async_op)
    assert future is None or future.wait() is tensors
    assert state.step == 1
    assert_error(tensors[1], mean[1], below=1e-13)
    assert_error(flat(tensors[2:]), flat(mean[2:]), below=0.03, above=0.015)
    assert_same_on_all_ranks(flat(tensors))


def test_all_gather_is_exact_unless_a_codec_is_named_and_gives_all_ranks_the_same_bits():
    for length, dtype, most in [(5, torch.float32, 1e-30), (70_001, torch.bfloat16, 0.0125)]:
        expected = torch.stack([noise(length, rank) for rank in range(3)]).to(dtype)
        whole, twin = torch.zeros_like(expected), expected.clone()
        all_gather(whole, expected[dist.get_rank()], State())
        assert torch.equal(whole, expected)
        all_gather(whole, expected[dist.get_rank()], State("rot4"))
        all_gather(twin, twin[dist.get_rank()], State(gather_codec="rot4"), async_op=True).wait()
        assert_error(whole, expected, below=most, above=0.01 * (length > 5))
        assert torch.equal(whole, twin)
        assert_same_on_all_ranks(whole)
    with pytest.raises(ValueError, match="the output has 4 values, not 2 for each of 3"):
        all_gather(whole.new_empty(4), whole.new_empty(2), State())


@pytest.mark.parametrize("codec", ["rot4", "cntk8"])
def test_calls_of_known_shapes_return_before_the_other_ranks_have_begun(codec):
    state = State(codec)
    for step in range(2):
        pairs = [own_and_mean(9000 + i, step) for i in range(12)]
        if step == 1 and dist.get_rank() != 0:
            ranks.store.wait([f"{codec} calls have returned"])
        futures = [
            all_reduce(own, state, name=str(i), async_op=True) for i, (own, _) in enumerate(pairs)
        ]
        if step == 1 and dist.get_rank() == 0:
            ranks.store.set(f"{codec} calls have returned", "")
        for future, (_, mean) in zip(futures, pairs, strict=True):
            assert_error(future.wait(), mean, below=0.1)


@pytest.mark.skipif(ranks.BACKEND == "nccl", reason="NCCL runs one collective at a time")
def test_a_later_call_does_not_wait_for_an_earlier_one_that_is_held_up():
    state, (first, _), (second, mean) = State("cntk8"), own_and_mean(9000), own_and_mean(8000)
    all_reduce(first, state, name="first")
    all_reduce(second.clone(), state, name="second")
    held = state._channel.residuals["all_reduce: first"].idle
    held.clear()
    earlier = all_reduce(first, state, name="first", async_op=True)
    assert_error(all_reduce(second, state, name="second", async_op=True).wait(), mean, below=0.1)
    assert not earlier.done()
    held.set()
    earlier.wait()


def test_a_disagreement_in_a_call_that_did_not_wait_is_still_reported():
    # The two pack to one size. Messages of different sizes would end an NCCL group.
    state, square, wide = State(row_scales=False), noise((96, 96), 0), noise((48, 192), 0)
    for tensor in square, wide:
        all_reduce(tensor, state)
    with pytest.raises(
        (RuntimeError, ValueError), match="ranks 0 and 2 disagree on the tensors' shapes"
    ):
        all_reduce(wide if dist.get_rank() == 2 else square, state, async_op=True).wait()
        state.state_dict()


def test_calls_in_flight_on_one_residual_and_a_save_between_them_keep_their_order():
    results = []
    for async_op in False, True:
        scaler = torch.amp.GradScaler(DEVICE, init_scale=1.0)
        state, tensors = (
            State("cntk1", scaler=scaler),
            [noise(400_000, dist.get_rank(), s) for s in range(5)],
        )
        futures = []
        for tensor in tensors:
            futures.append(all_reduce(tensor, state, name="x", async_op=async_op))
            scaler.update(2 * scaler.get_scale())
        ((kept,),) = state.state_dict()["residuals"].values()
        for future in filter(None, futures):
            future.wait()
        residuals = [values.to(DEVICE) for _, _, values in kept["all_reduce: x"]["parts"]]
        results.append(flat(tensors + residuals))
    assert torch.equal(*results)


def test_each_named_tensor_has_its_own_warm_up_also_after_a_resume():
    state = State(warmup_steps=3)
    for step in range(4):
        for name in "abcde":
            own, mean = own_and_mean(5000, step)
            all_reduce(own, state, name=name)
            assert_error(own, mean, *((1e-13,) if step < 3 else (0.03, 0.015)))
        saved, state = state.state_dict(), State(warmup_steps=3)
        state.load_state_dict(saved)


def test_a_gradient_follows_the_rule_of_its_parameter():
    probe = Probe(SHAPES).to(DEVICE)
    state = State(rule={probe.weights[0]: "rot8"})
    for step in range(3):
        backward(probe, gradients(step))
        for name, parameter in probe.named_parameters():
            all_reduce(parameter.grad, state, name=name)
        assert_error(probe.weights[0].grad, mean_gradients(step)[0], below=3e-4)
        assert_error(probe.weights[2].grad, mean_gradients(step)[2], below=0.03, above=0.015)


def test_a_rule_that_never_matches_is_reported_once():
    probe = Probe(SHAPES).to(DEVICE)
    for rule, name, text in [
        ({probe.weights[3]: "rot8"}, "change", r"shapes \[\[5000\]\]"),
        (lambda _: None, "change", "any tensor"),
        # So many calls take too long on a shared GPU.
        *[({probe.weights[3]: "rot8"}, None, r"shapes \[\[5000\]\]")] * (DEVICE == "cpu"),
    ]:
        state = State(rule=rule)
        with pytest.warns(UserWarning, match=f"the rule has not matched .*{text}") as caught:
            for _ in range(4 if name else 1004):
                all_reduce(1 - probe.weights[3].detach(), state, name=name)
        assert len(caught) == 1
    model = wrap(Probe(SHAPES), State(rule={probe: "rot8"}))
    with pytest.warns(UserWarning, match="the rule has not matched"):
        for step in range(2):
            backward(model, gradients(step))


@pytest.mark.skipif(ranks.BACKEND == "nccl", reason="3,000 calls take a minute on a shared GPU")
def test_the_traffic_of_a_pass_does_not_depend_on_the_number_of_names():
    state, values = State("cntk1", exact_below=0), noise((3, 64), 0)
    all_reduce(values.clone(), state, name="alone")
    each = state.bytes_sent
    for _ in range(2):
        for name in range(1025):
            all_reduce(values.clone(), state, name=str(name), async_op=True)
    state.state_dict()
    assert state.bytes_sent == each * (1 + 2 * 1025)


def test_residuals_of_ever_new_shapes_are_reported_and_can_be_freed():
    state = State("cntk1", exact_below=0)
    with pytest.warns(UserWarning, match="memory grows .* state.reset_residuals"):
        for length in range(1, 11):
            all_reduce(noise(length, 0), state)
    state.reset_residuals()
    assert list(state.state_dict()["residuals"].values()) == [({},)]


def test_one_huge_value_leaves_no_echo():
    state, spike = State("cntk1"), noise(8192, dist.get_rank())
    spike[100] = 1e4
    all_reduce(spike, state, name="x")
    own, mean = own_and_mean(8192, step=1)
    all_reduce(own, state, name="x")
    assert own.norm() < mean.norm()


@pytest.mark.parametrize(("codec", "bounds"), [(None, (1e-13,)), ("rot4", (0.03, 0.015))])
def test_weights_and_buffers_are_averaged_exactly_unless_a_codec_is_named(codec, bounds):
    norm, state = torch.nn.BatchNorm1d(9000).to(DEVICE), State(codec)
    norm.bias.requires_grad_(False)
    loose = torch.empty(9000, device=DEVICE, requires_grad=True)
    torch.optim.SGD([loose]).step()
    for given in norm.weight, norm.weight.data, norm.bias.data, norm.running_var, loose.detach():
        for wrapped in given, [given]:
            own, mean = own_and_mean(9000)
            given.data.copy_(own)
            all_reduce(wrapped, state)
            assert_error(given.detach(), mean, *bounds)


def test_a_loop_over_many_tensors_looks_through_the_parameters_once():
    probe = Probe([(67,)] * 200).to(DEVICE)
    state = State(optimizer=torch.optim.Adagrad(probe.parameters()), exact_below=0)
    for step in range(2):
        # Gradients that are assigned, after a tensor of their size that is none of them.
        all_reduce(noise(67, 0), state)
        for index, parameter in enumerate(probe.parameters()):
            parameter.grad = noise(67, dist.get_rank(), step, index)
        with mock.patch.object(owners, "_addresses", wraps=owners._addresses) as looks:
            for index, parameter in enumerate(list(probe.parameters())[:10]):
                all_reduce(parameter.detach() - 1, state)
                all_reduce(parameter.grad if index % 2 else parameter.grad.data, state, name="x")
                mean = sum(noise(67, rank, step, index) for rank in range(3)) / 3
                assert_error(parameter.grad, mean, below=1e-3)
        assert 200 <= looks.call_count < 2 * 200


def test_a_state_keeps_no_model_alive_whose_gradients_it_has_met():
    state, left = State(), []
    for step in range(3):
        probe = Probe(SHAPES).to(DEVICE)
        optimizer = torch.optim.AdamW(probe.parameters())
        backward(probe, gradients(step))
        optimizer.step()
        all_reduce([each.grad for each in probe.parameters()], state)
        left.append(weakref.ref(probe.weights[0]))
    del probe, optimizer
    gc.collect()
    assert [each() for each in left] == [None] * 3


@needs_nccl
def test_streams_that_the_caller_destroys_are_not_used_again():
    driver, state = ctypes.CDLL("libcuda.so.1"), State()
    for step in range(20):
        tensors, handle = gradients(step), ctypes.c_void_p()
        tall = noise((2, 70_000 + 1000 * step), 0)
        torch.cuda.synchronize()
        assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
        with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
            all_reduce(tensors, state)
            unpacked = decode(encode(tall, "cntk8"))
        torch.cuda.synchronize()
        assert driver.cuStreamDestroy_v2(handle) == 0
        assert_error(flat(tensors), flat(mean_gradients(step)), below=0.03)
        assert_error(unpacked, tall, below=1e-3)
