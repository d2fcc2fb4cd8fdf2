"""`WeightSender` and `WeightReceiver`: as bytes, through a folder, and through a process group."""

import copy
import json
import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from gradwire import _lossless
from gradwire.torch import WeightReceiver, WeightSender
from gradwire.torch._weights import update as form
from ranks import DEVICE
from support import subgroup
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel


def new_model(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    table, head = nn.Embedding(301, 128), nn.Linear(128, 301, bias=False)
    model = nn.Sequential(table, nn.BatchNorm1d(128), nn.Linear(128, 128), head)
    head.weight = table.weight
    nn.init.normal_(table.weight, std=0.02)
    model[2].bias.requires_grad_(False)
    model.register_buffer("mask", torch.rand(7, 5).t() > 0.5)
    return model.to(DEVICE, dtype)


def step(model, rate=1e-6):
    with torch.no_grad():
        for parameter in model.parameters():
            # On a GPU, a random DTensor would wait for the ranks that are not trainers.
            own = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            own += rate * parameter.requires_grad * torch.randn_like(own)
    return model


def bits(model, dtype=torch.bfloat16):
    tensors = model if isinstance(model, dict) else model.state_dict()
    whole = {name: getattr(t, "full_tensor", lambda t=t: t)() for name, t in tensors.items()}
    cast = {name: t.to(dtype) if t.is_floating_point() else t for name, t in whole.items()}
    return {name: _lossless.bytes_of(tensor).tobytes() for name, tensor in cast.items()}


@pytest.mark.parametrize("held_as", [torch.bfloat16, torch.float32], ids=str)
def test_the_worker_has_the_trainers_bits_after_every_step_for_a_hundredth_of_the_bytes(held_as):
    trainer, worker = new_model(), new_model(1, held_as)
    sender, receiver = WeightSender(trainer, torch.bfloat16), WeightReceiver(worker)
    addresses, sizes = [each.data_ptr() for each in worker.parameters()], []
    for _ in range(4):
        changed = dict(receiver.apply(update := sender.update()))
        assert bits(worker) == bits(trainer)
        sizes.append(len(update))
        step(trainer)
    plain = 2 * sum(each.numel() for each in trainer.parameters())
    assert sizes[0] < 0.7 * plain and max(sizes[1:]) < 0.03 * plain
    assert {"0.weight", "3.weight"} <= changed.keys() and "2.bias" not in changed
    assert addresses == [each.data_ptr() for each in worker.parameters()] and receiver.number == 4


def test_every_type_keeps_every_bit_also_without_a_model():
    model, receiver = nn.Module(), WeightReceiver()
    dtypes = [torch.float64, torch.float16, torch.float8_e4m3fn, torch.int64, torch.complex64]
    sender, kept = WeightSender(model), {}
    for _ in range(2):
        for index, dtype in enumerate(dtypes):
            model.register_buffer(
                f"b{index}", torch.randint(256, (3, 80), dtype=torch.uint8).view(dtype)
            )
        model.register_buffer("empty", torch.zeros(0, 3))
        model.register_buffer("scalar", torch.rand(()))
        kept.update(receiver.apply(bytes(sender.update())))
        for name, own in model.state_dict().items():
            assert (kept[name].dtype, kept[name].shape) == (own.dtype, own.shape)
            assert np.array_equal(*map(_lossless.bytes_of, (kept[name], own)))


def test_a_wrong_or_damaged_update_is_refused_and_changes_nothing():
    trainer, worker = new_model(), new_model(1, torch.bfloat16)
    sender, receiver = WeightSender(trainer, torch.bfloat16), WeightReceiver(worker)
    first, second, third = (sender.update() for _ in range(3) if step(trainer, 1e-4))
    receiver.apply(first)
    flipped, before = bytearray(second), bits(worker)
    flipped[-9] ^= 1
    for match, update in [
        ("update 3 changes other weights .* last that was applied is 1", third),
        ("damaged or cut short", flipped),
        ("damaged or cut short", second[:-1]),
        ("not an update", b""),
        ("not an update", b"PK\3\4" * 20),
        ("one part from each rank", [second, second]),
        ("one part from each rank", []),
        ("another model", WeightSender(trainer[:3], torch.bfloat16).update()),
        ("cannot hold; check the sender's dtype", WeightSender(trainer).update()),
    ]:
        with pytest.raises(ValueError, match=match):
            receiver.apply(update)
        assert bits(worker) == before
    # The last tensor has not changed in training, and is still checked.
    worker[2].bias.data[0] += 1
    before = bits(worker)
    with pytest.raises(ValueError, match=r"other weights than those of '2\.bias'"):
        receiver.apply(second)
    assert bits(worker) == before
    receiver.apply(sender.update(whole=True))
    assert bits(worker) == bits(trainer)


def test_a_size_past_the_limit_is_refused_before_it_is_allocated():
    huge = form.Portion(["w"], "float32", [2**30, 2**30], None, None, 0, b"")
    with pytest.raises(ValueError, match=f"{2**62} bytes, over the limit"):
        WeightReceiver().apply(form.write(form.Part(1, 0, 1, [huge])))
    with pytest.raises(ValueError, match="over the limit of 1000"):
        WeightReceiver(limit=1000).apply(WeightSender(new_model()).update())


def sealed(header, payload):
    """An update with a sound checksum, whatever it holds."""
    text = json.dumps(header).encode()
    rest = form.FRAME.pack(b"", 0, form.VERSION, len(text))[form.CHECKED_FROM :] + text + payload
    return (
        form.MAGIC + _lossless.checksum(np.frombuffer(rest, np.uint8)).to_bytes(8, "little") + rest
    )


def test_an_update_that_was_written_wrongly_is_refused_or_gives_the_right_weights():
    """GRADWIRE_FUZZ_ROUNDS makes this a fuzzer."""
    trainer = nn.Linear(40, 30).bfloat16()
    sender = WeightSender(trainer)
    first, old = sender.update(), bits(trainer)
    second, rng, refused = sender.update() if step(trainer, 1e-3) else None, random.Random(0), 0
    end = form.FRAME.size + form.FRAME.unpack_from(second)[3]
    odd = [
        None,
        True,
        -1,
        0,
        1,
        30,
        2**64,
        0.5,
        "",
        "weight",
        "qint8",
        "int8",
        [],
        [0],
        [[0, 1]],
        {},
    ]
    for _ in range(int(os.environ.get("GRADWIRE_FUZZ_ROUNDS", "600"))):
        header, payload = json.loads(second[form.FRAME.size : end]), bytearray(second[end:])
        place = rng.choice([header, header[3], *header[3], header[3][0][2], payload])
        place[rng.randrange(len(place))] = (
            rng.randrange(256) if place is payload else rng.choice(odd)
        )
        worker = copy.deepcopy(trainer)
        for receiver in WeightReceiver(), WeightReceiver(worker):
            receiver.apply(first)
            try:
                receiver.apply(sealed(header, bytes(payload)))
                expected = bits(trainer)
            except ValueError:
                expected, refused = old, refused + 1
        assert bits(worker) == expected
    assert refused > 600


def test_workers_that_are_late_restarted_or_astray_catch_up_from_a_folder(tmp_path):
    trainer, workers = new_model(), [new_model(seed) for seed in (1, 2, 3)]
    sender, (prompt, slow, late) = WeightSender(trainer), map(WeightReceiver, workers)
    assert prompt.catch_up(tmp_path / "updates") == []
    for number in range(1, 15):
        if number == 10:
            sender = WeightSender(step(trainer, 1.0))
        if number == 13:
            step(workers[0])
        sender.publish(tmp_path / "updates", whole_every=3)
        prompt.catch_up(tmp_path / "updates")
        assert bits(workers[0], torch.float32) == bits(trainer, torch.float32)
        if number == 1:
            slow.catch_up(tmp_path / "updates")
        if number < 14:
            step(trainer)
    (tmp_path / "updates/00000015.changes.0-of-2").write_bytes(b"the other part is still missing")
    for receiver, worker in zip([prompt, slow, late], workers, strict=True):
        receiver.catch_up(tmp_path / "updates")
        assert bits(worker, torch.float32) == bits(trainer, torch.float32) and receiver.number == 14
    assert min(int(path.name[:8]) for path in (tmp_path / "updates").iterdir()) == 10
    WeightSender(step(trainer, 1.0)).publish(tmp_path / "another run")
    assert late.catch_up(tmp_path / "another run") and late.number == 1
    assert bits(workers[2], torch.float32) == bits(trainer, torch.float32)


def test_wrappers_do_not_change_the_names():
    trainer, worker = new_model(), new_model(1)
    trainer[2] = torch.compile(trainer[2])
    WeightReceiver(worker).apply(WeightSender(torch.compile(trainer)).update())
    assert bits(worker) == bits(new_model())


@pytest.mark.ranks(size=4)
@pytest.mark.parametrize("layout", ["ddp", "rows", "columns", "hsdp"])
def test_the_ranks_of_a_trainer_each_send_their_own_part_to_a_group_and_a_folder(layout, tmp_path):
    rank, trainers = dist.get_rank(), subgroup(0, 1)
    torch.zeros(1, device=DEVICE)
    grid = [[0], [1]] if layout == "hsdp" else [0, 1]
    mesh = DeviceMesh(DEVICE, grid, mesh_dim_names=("replicas", "shards")[layout != "hsdp" :])
    model = new_model(0 if rank < 2 else rank)
    if rank < 2 and layout == "ddp":
        model = DistributedDataParallel(model, process_group=trainers)
    elif rank < 2:
        axis = Shard(int(layout == "columns"))
        fully_shard(model, mesh=mesh, shard_placement_fn=lambda p: axis if p.dim() == 2 else None)
    members = subgroup(0, 2, 3) if layout == "ddp" else None
    if rank >= 2:
        receiver, reader = WeightReceiver(model), WeightReceiver()
    else:
        sender, writer = (WeightSender(model, torch.bfloat16, trainers) for _ in range(2))
    for number in range(3):
        if rank == 3 and number == 2:
            receiver = WeightReceiver(model := new_model(9))
        if rank >= 2:
            receiver.receive(members)
        elif layout != "ddp" or rank == 0:
            step(model, 1e-4)
            sender.send(members)
            writer.publish(tmp_path)
        everyone = [None] * 4
        dist.all_gather_object(everyone, bits(getattr(model, "module", model)))
        assert everyone[2] == everyone[3] == everyone[0]
    if rank >= 2:
        assert bits(dict(reader.catch_up(tmp_path))) == everyone[0]
    sizes = [path.stat().st_size for path in tmp_path.glob("*.whole.*")]
    assert max(sizes) < (0.6 if layout in ("rows", "columns") else 1.01) * sum(sizes)
