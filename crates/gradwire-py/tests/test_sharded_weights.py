"""FSDP2's weights cross between hosts as their changes, and arrive bit for bit."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gradwire import _lossless
from gradwire.torch import compress
from gradwire.torch._channel import mirror, windows
from gradwire.torch._channel.transport import Link
from ranks import DEVICE
from support import flat, place_on
from test_compress import Net, batch, sharded, whole
from torch.distributed.fsdp import MixedPrecisionPolicy

pytestmark = pytest.mark.ranks(size=4)
BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16)


def masters(model, dtype=torch.bfloat16):
    return [flat(whole(layer.parameters())).detach().to(dtype) for layer in model.layers]


def assert_all_passes_see_the_masters(model, dtype=torch.bfloat16, trains=True):
    expected = masters(model, dtype)
    with torch.set_grad_enabled(trains):
        loss = model(batch(0))
    if trains:
        loss.backward()
    for layer, own in zip(model.layers, expected, strict=True):
        assert len(layer.seen) == 1 + (trains and model.recomputes)
        assert all(
            torch.equal(seen.view(torch.uint8), own.view(torch.uint8)) for seen in layer.seen
        )
        layer.seen.clear()


def sent_in_a_forward_pass(model, state):
    """By all ranks, over the weights' size in bf16."""
    before = state.bytes_between_hosts
    with torch.no_grad():
        model(batch(0))
    sent = torch.tensor(state.bytes_between_hosts - before, device=DEVICE)
    dist.all_reduce(sent)
    return int(sent) / flat(masters(model)).nbytes


@pytest.mark.parametrize(
    ("hosts", "dtype", "reshard", "copy"),
    [
        ("aabb", torch.bfloat16, True, "host"),
        ("aabb", torch.float32, 2, "gpu"),
        ("abab", torch.float16, False, "host"),
        ("aaab", torch.bfloat16, True, "host"),
        ("abcd", torch.bfloat16, True, "gpu"),
        ("aaaa", torch.bfloat16, True, "host"),
    ],
    ids=str,
)
def test_every_pass_sees_the_masters_after_steps_and_edits(hosts, dtype, reshard, copy):
    policy = MixedPrecisionPolicy(param_dtype=dtype)
    model = sharded(Net(recomputes=True), "fsdp", mp_policy=policy, reshard_after_forward=reshard)
    place_on(hosts)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    compress(model, optimizer, weight_copy=copy)
    for step in range(4):
        assert_all_passes_see_the_masters(model, dtype)
        optimizer.step()
        # An edit that only one rank makes, behind autograd's back.
        if dist.get_rank() == step:
            model.layers[step % 3].linear.weight.to_local().data[0, :5] = -0.0


def test_a_change_crosses_once_and_a_weight_that_stays_only_at_first():
    model = sharded(Net(), "fsdp", mp_policy=BF16)
    model.layers[:2].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.layers[2].parameters(), lr=1e-5)
    state = compress(model, optimizer, codec="exact")
    assert 0.6 < sent_in_a_forward_pass(model, state) < 0.7
    assert sent_in_a_forward_pass(model, state) == 0
    model(batch(0)).backward()
    optimizer.step()
    assert 0.002 < sent_in_a_forward_pass(model, state) < 0.02
    assert sent_in_a_forward_pass(model, state) == 0


def test_the_backward_pass_asks_no_other_host_for_weights():
    model = sharded(Net(), "fsdp", mp_policy=BF16)
    compress(model)
    loss = model(batch(0))
    with mock.patch.object(windows.Windows, "_send", side_effect=AssertionError):
        loss.backward()


@pytest.mark.parametrize(("layers_in_a_window", "waits"), [(1, 3), (2, 2), (32, 1)])
def test_small_layers_share_the_wait_for_their_sizes(layers_in_a_window, waits):
    model = sharded(Net(), "fsdp", mp_policy=BF16)
    optimizer = torch.optim.AdamW(model.parameters())
    compress(model, optimizer)
    counting = mock.patch.object(
        Link, "gather_tensor", autospec=True, side_effect=Link.gather_tensor
    )
    with mock.patch.object(windows, "WINDOW_LAYERS", layers_in_a_window), counting as gather:
        for _ in range(3):
            gather.reset_mock()
            assert_all_passes_see_the_masters(model)
            optimizer.step()
    assert gather.call_count == waits


def test_a_layer_whose_changes_were_sent_ahead_in_vain_is_right_when_it_is_next_used():
    model = sharded(Net(), "fsdp", mp_policy=BF16)
    compress(model)
    used = []
    model.forward = lambda x: [model.layers[index](x) for index in used]
    for used[:] in [0, 1, 2], [0, 2], [0, 1, 1, 2], [1, 0], [0, 1, 2], [2]:
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(1.01)
            expected = masters(model)
            model(batch(0))
        for index in used:
            assert torch.equal(model.layers[index].seen.pop(), expected[index])


def test_weights_that_are_prefetched_by_hand_arrive():
    model = sharded(Net(), "fsdp", mp_policy=BF16)
    compress(model)
    assert_all_passes_see_the_masters(model, trains=False)
    with torch.no_grad():
        model.layers[0].linear.weight.mul_(1.01)
        expected = masters(model)
        model.layers[0].unshard(async_op=True).wait()
        model(batch(0))
    assert torch.equal(model.layers[0].seen[0], expected[0])


def test_without_room_on_one_rank_all_send_whole_weights_and_the_report_says_so():
    model = sharded(Net(), "fsdp", mp_policy=BF16)
    state, memory = compress(model), (2**30, 2**30 * (dist.get_rank() != 3))
    with (
        mock.patch.object(mirror, "host_memory", return_value=memory),
        pytest.warns(UserWarning, match="too little memory"),
    ):
        assert_all_passes_see_the_masters(model)
    assert sent_in_a_forward_pass(model, state) == 1
    assert "too little memory" in str(state.report())


def test_a_gather_that_failed_half_way_on_one_rank_spoils_no_later_one():
    model = sharded(Net(), "fsdp", mp_policy=BF16)
    place_on("abcd")
    compress(model)
    assert_all_passes_see_the_masters(model)
    with torch.no_grad():
        model.layers[0].linear.weight.mul_(1.01)
    # Without neighbours nobody waits for the rank that fails.
    unpack = MemoryError if dist.get_rank() == 1 else _lossless.unpack_each
    with (
        mock.patch.object(_lossless, "unpack_each", side_effect=unpack),
        contextlib.suppress(MemoryError),
    ):
        model.layers[0].unshard()
    model.layers[0].reshard()
    assert_all_passes_see_the_masters(model)
