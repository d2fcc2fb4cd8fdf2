"""`all_reduce` and `reduce_scatter` on real ranks."""

import pytest
import torch
import torch.distributed as dist
from gradwire.torch import State, all_reduce, decode, encode, reduce_scatter
from ranks import BACKEND, DEVICE
from support import FLOATS, assert_error, assert_same_on_all_ranks, noise, subgroup

on_ranks = pytest.mark.ranks


def own_and_mean(shape, step=0, ranks=(0, 1, 2)):
    mean = sum(noise(shape, rank, step) for rank in ranks) / len(ranks)
    return noise(shape, dist.get_rank(), step), mean


@on_ranks
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
def test_the_mean_has_the_error_of_two_encodes_and_the_same_bits_everywhere(dtype):
    for codec in ["rot2", "ROT4", "cntk4"]:
        own, mean = own_and_mean((300, 333))
        own = own.to(dtype)
        once = float((decode(encode(mean, codec)) - mean).square().sum() / mean.square().sum())
        address = own.data_ptr()
        assert all_reduce(own, State(codec)) is None
        assert own.data_ptr() == address
        assert_error(own, mean, below=2.3 * once, above=1.7 * once)
        assert_same_on_all_ranks(own)


@on_ranks
def test_a_tensor_of_more_chunks_than_are_in_flight_is_right_to_its_end():
    pattern = noise(1009, 0).repeat(26_000)
    values = pattern * (dist.get_rank() + 1)
    all_reduce(values, State())
    for actual, expected in zip(values.split(2**20), pattern.split(2**20), strict=True):
        assert_error(actual, 2 * expected, below=0.03)


@on_ranks
def test_seven_values_no_values_and_a_scalar():
    for state in [State(), State("rot8", exact_below=0), State("cntk8", exact_below=0)]:
        own, mean = own_and_mean(7)
        all_reduce(own, state)
        assert_error(own, mean, below=1e-3)
    all_reduce(torch.empty(0, 10, device=DEVICE), State())
    reduce_scatter(torch.empty(0, device=DEVICE), torch.empty(0, device=DEVICE), State())
    scalar = torch.tensor(3.0 * dist.get_rank(), device=DEVICE)
    all_reduce(scalar, State())
    assert scalar == 3


@on_ranks
def test_one_rank_keeps_its_values_and_sends_nothing():
    group = [subgroup(rank) for rank in range(3)][dist.get_rank()]
    state, values = State("cntk1", group), noise(9000, 0)
    all_reduce(values, state)
    shard = torch.empty_like(values)
    reduce_scatter(shard, values, state, async_op=True).wait()
    assert torch.equal(shard, noise(9000, 0))
    assert (state.step, state.bytes_sent) == (2, 0)


@on_ranks
@pytest.mark.parametrize("codec", ["rot4", "cntk4"])
def test_an_infinity_reaches_every_rank_and_the_next_step_is_clean(codec):
    state = State(codec)
    own, _ = own_and_mean(20_000)
    if dist.get_rank() == 1:
        own[12_345] = torch.inf
    all_reduce(own, state)
    assert not own[12_345].isfinite()
    own, mean = own_and_mean(20_000, step=1)
    all_reduce(own, state)
    assert_error(own, mean, below=0.1)


@on_ranks
def test_large_f16_values_do_not_overflow():
    pair = subgroup(0, 2)
    if dist.get_rank() != 1:
        for state in [
            State("rot4", pair),
            State("cntk1", pair),
            State("rot4", pair, warmup_steps=1),
        ]:
            values = torch.full((8192,), 40_000, dtype=torch.float16, device=DEVICE)
            all_reduce(values, state)
            assert abs(values.float().mean() - 40_000) < 400


@on_ranks
def test_only_a_subgroup_takes_part():
    state = State("rot4", subgroup(0, 2))
    own, mean = own_and_mean(50_000, ranks=(0, 2))
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match="not in the state's process group"):
            all_reduce(own, state)
    else:
        all_reduce(own, state)
        assert_error(own, mean, below=0.03)


@on_ranks
def test_every_rank_learns_of_a_disagreement_and_can_go_on():
    odd, state = dist.get_rank() == 2, State()
    values = noise(8192, 0)
    # Two ranks now know their plan, and only the third meets a new one.
    all_reduce(values, state)
    last = torch.zeros(8, 8, 8, 8, device=DEVICE)
    for what, usual, other in [
        ("number of values", (values, state), (values[:-1], state)),
        ("number of values", (values, state), (values[:0], state)),
        ("type of the values", (values, state), (values.half(), state)),
        ("codecs", (values, State()), (values, State("rot2"))),
        ("seed", (values, State()), (values, State(seed=1))),
        ("step", (values, State()), (values, state)),
        ("warmup_steps", (values, State()), (values, State(warmup_steps=3))),
        ("memory format", (last, state), (last.to(memory_format=torch.channels_last), state)),
    ]:
        with pytest.raises(ValueError, match=f"ranks 0 and 2 disagree on .*{what}"):
            all_reduce(*(other if odd else usual))
    own, mean = own_and_mean(8192)
    all_reduce(own, state)
    assert_error(own, mean, below=0.03)


@on_ranks
def test_a_disagreement_leaves_the_residuals_alone():
    results = []
    for quarrel in [False, True]:
        state, values = State("cntk1"), noise(8192, dist.get_rank())
        all_reduce(values.clone(), state, name="x")
        if quarrel:
            with pytest.raises(ValueError, match="disagree"):
                all_reduce(values[: 8000 if dist.get_rank() else None], state, name="x")
        all_reduce(values, state, name="x")
        results.append(values)
    assert torch.equal(*results)


@on_ranks
def test_errors_average_out_over_calls():
    state, total = State("rot2"), 0
    for _ in range(16):
        own, mean = own_and_mean(30_000)
        all_reduce(own, state)
        total += own / 16
    assert_error(total, mean, below=0.29 / 16 * 1.3)


@on_ranks
def test_named_tensors_of_one_shape_keep_their_own_residuals():
    state, totals = State("cntk2"), {"small": 0, "large": 0}
    for _ in range(16):
        for name, size in [("small", 1), ("large", 1000)]:
            own, mean = own_and_mean((64, 128))
            all_reduce(own.mul_(size), state, name=name)
            totals[name] += own / size / 16
    for total in totals.values():
        assert_error(total, mean, below=0.03)
    all_reduce(noise(5000, 0), state)
    with pytest.warns(UserWarning, match="pass name="):
        all_reduce(noise(6000, 0), state)


@on_ranks
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_reduce_scatter_gives_each_rank_its_shard(dtype):
    for length in [5, 5001, 300_001]:
        own, mean = own_and_mean((3, length))
        own = own.to(dtype)
        before, shard = own.clone(), own.new_empty(length)
        reduce_scatter(shard, own, State())
        assert_error(shard, mean[dist.get_rank()], below=0.015)
        assert torch.equal(own, before)
        reduce_scatter(own[dist.get_rank()], own, State())
        assert torch.equal(own[dist.get_rank()], shard)


@on_ranks
def test_calls_in_flight_together_give_the_bits_of_calls_in_turn():
    blocking, eager = State(), State()
    expected = [noise(40_000 + i, dist.get_rank()) for i in range(6)]
    futures = [all_reduce(tensor.clone(), eager, async_op=True) for tensor in expected]
    for tensor, future in zip(expected, futures, strict=True):
        all_reduce(tensor, blocking)
        assert torch.equal(future.wait(), tensor)


@on_ranks
def test_a_channels_last_tensor_and_a_slice_at_an_odd_address_are_reduced_in_place():
    own, mean = own_and_mean((16, 32, 5, 5))
    own = own.to(memory_format=torch.channels_last)
    all_reduce(own, State())
    assert_error(own, mean, below=0.03)
    own, mean = own_and_mean(9002)
    ends = own[[0, -1]]
    all_reduce(own[1:-1], State())
    assert_error(own[1:-1], mean[1:-1], below=0.03)
    assert torch.equal(own[[0, -1]], ends)


@on_ranks
def test_the_counts_are_those_of_the_codec_and_of_a_ring():
    state = State(gather_codec="rot8")
    all_reduce(noise(30 * 1024, 0), state)
    assert state.bytes_sent == 2 * 10 * (516 + 1028)
    assert state.bytes_sent + state.bytes_saved == 2 * 2 * 10 * 4096


@on_ranks
def test_bad_arguments_raise_before_anything_is_sent():
    state, values = State(), noise((6, 10), 0)
    for error, match, call in [
        (TypeError, "not int64", lambda: all_reduce(values.long(), state)),
        (TypeError, "not ndarray", lambda: all_reduce(values.cpu().numpy(), state)),
        (TypeError, "must be a gradwire.torch.State", lambda: all_reduce(values, None)),
        (ValueError, "contiguous", lambda: all_reduce(values.t(), state)),
        (ValueError, "sparse", lambda: all_reduce(values.to_sparse(), state)),
        (ValueError, "not on meta", lambda: all_reduce(values.to("meta"), state)),
        (ValueError, "each of 3 ranks", lambda: reduce_scatter(values[0], values, state)),
        (TypeError, "not float16", lambda: reduce_scatter(values[:2].half(), values, state)),
        (ValueError, "needs f64", lambda: all_reduce(noise(5000, 0), State("cntk64"))),
    ]:
        with pytest.raises(error, match=match):
            call()
    if BACKEND == "nccl":
        with pytest.raises(ValueError, match="cannot send tensors on cpu"):
            all_reduce(values.cpu(), state)
    assert (state.step, state.bytes_sent) == (0, 0)


def test_bad_settings_raise_at_once():
    for error, match, settings in [
        (ValueError, "choose one of rot1", {"codec": "rot7"}),
        (ValueError, "one family", {"gather_codec": "cntk4"}),
        (ValueError, "warmup_steps", {"warmup_steps": -1}),
        (TypeError, "seed", {"seed": 0.5}),
        (ValueError, "levels must be", {"levels": "two"}),
        (TypeError, "not a group", {"process_group": "gloo"}),
        (TypeError, "not a GradScaler", {"scaler": 1024.0}),
        (TypeError, "modules or parameters", {"rule": {"embedding": "rot8"}}),
        (ValueError, "unknown codec", {"rule": {torch.nn.Linear(1, 1): "rot9"}}),
    ]:
        with pytest.raises(error, match=match):
            State(**settings)
    with pytest.raises(RuntimeError, match="init_process_group"):
        all_reduce(torch.ones(3), State())
