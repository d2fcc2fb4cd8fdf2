"""Several ranks on a host."""

import pytest
import torch
import torch.distributed as dist
from gradwire.torch import State, all_gather, all_reduce, reduce_scatter
from support import (
    SHAPES,
    Probe,
    assert_error,
    assert_same_on_all_ranks,
    backward,
    flat,
    gradients,
    mean_gradients,
    noise,
    place_on,
    wrap,
)

pytestmark = pytest.mark.ranks(size=4)
ALL = (0, 1, 2, 3)
ONCE, TWICE = (0.0125, 0.0095), (0.025, 0.02)
"""The most and the least error of one and of two encodes with rot4."""


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("hosts", "bounds"),
    [("aabb", ONCE), ("abba", ONCE), ("aaab", ONCE), ("abcb", TWICE), ("aaaa", TWICE)],
)
def test_the_hook_encodes_once_between_two_hosts_and_all_ranks_agree(hosts, bounds, dtype):
    place_on(hosts)
    model = wrap(Probe(SHAPES).to(dtype), State())
    for step in range(3):
        result = flat(backward(model, gradients(step)))
        assert_error(result, flat(mean_gradients(step, ALL)), *bounds)
        assert_same_on_all_ranks(result)


@pytest.mark.parametrize("hosts", ["abab", "baaa", "abca"])
def test_tensors_of_many_chunks_are_right_to_their_ends(hosts):
    place_on(hosts)
    state, rank = State(), dist.get_rank()
    pattern = noise(1009, 0).repeat(4 * 1600)
    whole, shard = pattern * (rank + 1), pattern.new_empty(len(pattern) // 4)
    reduce_scatter(shard, whole, state)
    all_reduce(whole, state)
    gathered = torch.empty_like(whole)
    all_gather(gathered, shard, State("rot4"))
    for result in whole, gathered:
        assert_same_on_all_ranks(result)
        for actual, expected in zip(result.split(2**18), pattern.split(2**18), strict=True):
            assert_error(actual, 2.5 * expected, below=0.025)


def test_the_sum_inside_a_host_loses_nothing():
    place_on("aabb")
    # Neither 257 nor 80,000 is a value of the type, and the other host cancels most of each.
    for dtype, each in (
        (torch.bfloat16, [256, 1, -256, 0]),
        (torch.float16, [4e4, 4e4, -4e4, -39_968]),
    ):
        values = torch.full_like(noise(10, 0), each[dist.get_rank()], dtype=dtype)
        all_reduce(values, State(), op="sum")
        assert (values == sum(each)).all()


def test_the_counts_tell_bytes_between_hosts_from_bytes_inside_one():
    place_on("abab")
    packed, plain = 64 * 516, 64 * 4096
    for levels, between, inside in [
        ("auto", packed / 2, plain / 2 + packed),
        ("flat", packed, packed / 2),
    ]:
        state = State(levels=levels)
        all_reduce(noise(64 * 1024, 0), state)
        assert (state.bytes_between_hosts, state.bytes_inside_host) == (between, inside)


def test_flat_levels_give_the_same_bits_wherever_the_ranks_are():
    results = []
    for hosts in "aaaa", "aabb":
        place_on(hosts)
        results.append(flat(backward(wrap(Probe(SHAPES), State(levels="flat")), gradients(0))))
    assert torch.equal(*results)


@pytest.mark.parametrize("hosts", ["aabb", "abcb"])
def test_residuals_follow_their_values_between_ranks_when_buckets_change(hosts):
    place_on(hosts)
    results = []
    for options in [
        {"find_unused_parameters": True, "bucket_cap_mb": 25},
        {},
        {"bucket_cap_mb": 0.08},
    ]:
        model = wrap(Probe(SHAPES), State("cntk2"), **options)
        results.append(torch.stack([flat(backward(model, gradients(0))) for _ in range(16)]))
    assert all(torch.equal(result, results[0]) for result in results)
    assert_error(results[0].mean(0), flat(mean_gradients(0, ALL)), below=0.03)


def test_an_infinity_reaches_every_host_and_the_next_step_is_clean():
    place_on("aaab")
    state, values = State("cntk4"), noise(20_000, dist.get_rank())
    spoiled = values.clone()
    spoiled[12_345] = torch.inf if dist.get_rank() == 2 else 0
    all_reduce(spoiled, state)
    all_reduce(values, state)
    assert not spoiled[12_345].isfinite() and values.isfinite().all()
