"""The links, with the collectives that only move bytes."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gradwire._gradwire import Pace, Recipe
from gradwire.torch._channel import transport
from gradwire.torch._channel.call import Entry, Policy
from gradwire.torch._private_torch import named_section
from ranks import DEVICE

pytestmark = pytest.mark.ranks(size=4)


def connect(hosts="aaaa"):
    os.environ["GRADWIRE_HOST"] = hosts[dist.get_rank()]
    return transport.connect(dist.group.WORLD, torch.empty(0, device=DEVICE).device)


def bytes_of(rank, length):
    values = torch.randint(256, (length,), generator=torch.Generator().manual_seed(rank))
    return values.to(DEVICE, torch.uint8)


def move(link, dtype, entries, collective, input, output, root=0):
    """Runs one collective, and gives the bytes that this rank sent to other hosts."""
    policy = Policy("rot8", exact_below=0, row_scales=False)
    recipe = Recipe(policy, dtype, entries, collective, False, False, root)
    route = transport.Route(link, recipe, link.poll(recipe, (0, 0), {}).hosts())

    def work(place, mover_of):
        route.run((0, 0), (input, output, None, None, None), place, mover_of, named_section)

    link.run(transport.Job(work, (input, output), output, link.next_turn()))
    return route.traffic[0]


@pytest.mark.parametrize("lengths", [[50_001] * 4, [3, 0, 90_001, 777]])
@pytest.mark.parametrize("hosts", ["aaaa", "aabb", "abab", "abba", "aaab", "abcd"])
def test_bytes_of_any_lengths_enter_each_host_once(hosts, lengths):
    link = connect(hosts)
    link.pace = Pace(2, chunk_len=20_000)
    parts = [bytes_of(rank, length) for rank, length in enumerate(lengths)]
    entries = [Entry((length,), rank, "exact") for rank, length in enumerate(lengths)]
    whole = torch.cat(parts)
    gathered, copy = torch.zeros_like(whole), whole * (link.rank == 2)
    sent = move(link, "uint8", entries, "all_gather", parts[link.rank], gathered)
    sent += move(link, "uint8", entries, "broadcast", copy, copy, root=2)
    assert torch.equal(gathered, whole) and torch.equal(copy, whole)
    assert sum(map(int, link.gather_bytes(b"%d" % sent))) == 2 * (len(set(hosts)) - 1) * len(whole)


@pytest.mark.parametrize(("hosts", "dtype"), [("aabb", "bfloat16"), ("aaab", "float16")])
def test_an_exact_tensor_keeps_every_bit_beside_a_coded_tensor(hosts, dtype):
    link, patterns = connect(hosts), torch.arange(2**16 + 1).to(DEVICE, torch.int16)
    link.pace = Pace(2, chunk_len=100_000)
    coded = torch.ones(5000, dtype=getattr(torch, dtype), device=DEVICE)
    shards = [torch.cat([patterns + rank, coded.view(torch.int16)]) for rank in range(4)]
    entries = [Entry(patterns.shape, 0, "exact"), Entry(coded.shape, 1)] * 4
    gathered, copy = torch.zeros_like(torch.cat(shards)), torch.cat(shards) * (link.rank == 1)
    move(link, dtype, entries, "all_gather", shards[link.rank], gathered)
    move(link, dtype, entries, "broadcast", copy, copy, root=1)
    for result in gathered.view(4, -1), copy.view(4, -1):
        assert torch.equal(result[:, :-5000], torch.stack(shards)[:, :-5000])
        assert (result[:, -5000:].view(coded.dtype) - 1).abs().max() < 0.1


def test_messages_of_any_lengths_are_gathered_up_to_a_limit():
    link = connect()
    assert link.gather_bytes(b"") == [b""] * 4
    assert link.gather_bytes(b"\0 " * link.rank, limit=6) == [b"\0 " * rank for rank in range(4)]
    with pytest.raises(ValueError, match="rank 3 has 6 bytes to send, over 5"):
        link.gather_bytes(b"\0 " * link.rank, limit=5)


def test_ranks_swap_bytes_with_some_ranks_and_with_themselves():
    def letter(sender, receiver):
        return None if sender == 3 else bytes_of(4 * sender + receiver, 50_000 * receiver)

    link = connect()
    expected = [letter(peer, link.rank) for peer in range(4)]
    incoming = [None if each is None else torch.zeros_like(each) for each in expected]
    with mock.patch.object(transport.link, "MOST_STAGED", 0):
        link.swap([letter(link.rank, peer) for peer in range(4)], incoming)
    assert all(map(torch.equal, incoming[:3], expected[:3]))


def test_builds_that_cut_other_chunks_do_not_agree():
    link = connect()
    recipe = Recipe(Policy(), "float32", [], "all_reduce", False, False)
    with (
        mock.patch.object(link, "pace", Pace(8, chunk_len=2**20 << link.rank // 3)),
        pytest.raises(ValueError, match="ranks 0 and 3 disagree on the size of the chunks"),
    ):
        link.poll(recipe, (0, 0), {}).hosts()
