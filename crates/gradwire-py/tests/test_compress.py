"""`compress` under DDP, FSDP2 and HSDP, on two hosts of two ranks."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gradwire.torch import State, _adapter, compress
from ranks import BACKEND, DEVICE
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
)
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.ranks(size=4)
layouts = pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
ALL = range(4)
UNEVEN = [(97, 128), (128,), (3, 2000), (5001,), (30, 16, 3, 3), (96, 128)]


@functools.cache
def mesh_of(layout):
    if layout == "fsdp":
        return init_device_mesh(DEVICE, (4,))
    return init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))


def sharded(model, layout, **options):
    place_on("aabb")
    # All ranks share the first GPU, where a mesh would give each its own.
    if DEVICE == "cuda":
        torch.zeros(1, device="cuda:0")
    for layer in model.to(DEVICE).modules():
        if isinstance(layer, Layer):
            fully_shard(layer, mesh=mesh_of(layout), **options)
    return fully_shard(model, mesh=mesh_of(layout), **options)


def whole(tensors):
    return [tensor if tensor is None else tensor.full_tensor() for tensor in tensors]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.seen = nn.LayerNorm(192), nn.Linear(192, 192), []

    def forward(self, x):
        self.seen.append(flat(self.parameters()).detach().clone())
        return x + self.linear(self.norm(x)).tanh()


class Net(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.recomputes = nn.ModuleList(Layer() for _ in range(3)), recomputes

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)
        return x.float().square().mean()


def batch(step):
    return noise((16, 192), dist.get_rank(), step)


@layouts
def test_each_parameter_of_uneven_shards_has_its_own_error_and_small_ones_have_none(layout):
    model = sharded(Probe(UNEVEN), layout)
    model.weights[4].requires_grad_(False)
    state, sizes = compress(model), [1000, 1, 1, 0.001, 1, 0]
    for step in range(3):
        inputs = [x * size for x, size in zip(gradients(step, shapes=UNEVEN), sizes, strict=True)]
        # The second step leaves a parameter unused, which FSDP then leaves out of its buffer.
        inputs[2] = None if step == 1 else inputs[2]
        result, mean = whole(backward(model, inputs)), mean_gradients(step, ALL, UNEVEN)
        for index in (0, 3) if step == 1 else (0, 2, 3):
            assert_error(result[index], sizes[index] * mean[index], below=0.014, above=0.005)
        assert_error(result[1], mean[1], below=1e-13)
        assert result[4] is None and not result[5].any()
        assert state.step == step + 1


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_reduce_type_and_divide_factor_of_fsdp_is_honoured(layout, dtype):
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=dtype)
    for factor, forces_sum in [(None, False), (None, True), (4, False), (10, False), (10, True)]:
        expected = flat(mean_gradients(0, ALL)) * 4 / (factor or 4)
        plain, model = (sharded(Probe(SHAPES), layout, mp_policy=policy) for _ in range(2))
        for each in plain, model:
            if factor:
                each.set_gradient_divide_factor(factor)
            each.set_force_sum_reduction_for_comms(forces_sum)
        # Inside an HSDP shard group the sum is PyTorch's own. Gloo has none with a factor, and
        # PyTorch 2.11 on NCCL garbles the factor in bf16.
        if layout == "hsdp" and factor and not forces_sum:
            if BACKEND == "gloo":
                continue
            uncompressed = flat(whole(backward(plain, gradients(0))))
            if (uncompressed - expected).norm() > 0.1 * expected.norm():
                continue
        compress(model, codec="rot8")
        assert_error(flat(whole(backward(model, gradients(0)))), expected, below=3e-4)


@pytest.mark.parametrize(
    ("layout", "switch"),
    [
        ("fsdp", "set_requires_gradient_sync"),
        ("hsdp", "set_requires_gradient_sync"),
        ("hsdp", "set_requires_all_reduce"),
    ],
)
def test_accumulation_sends_gradients_between_hosts_once(layout, switch):
    model = sharded(Probe(SHAPES), layout)
    state = compress(model)
    for step in range(2):
        getattr(model, switch)(step == 1)
        model(gradients(step)).backward()
        assert state.step == step
    expected = flat(mean_gradients(0, ALL)) + flat(mean_gradients(1, ALL))
    assert_error(flat(whole(p.grad for p in model.parameters())), expected, below=0.0125)


@pytest.mark.parametrize("reshard", [True, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_pass_on_every_rank_sees_the_same_weights_and_the_masters_stay(reshard, dtype):
    policy = MixedPrecisionPolicy(param_dtype=dtype)
    model = sharded(Net(recomputes=True), "fsdp", reshard_after_forward=reshard, mp_policy=policy)
    compress(model)
    masters = flat(whole(model.layers[1].parameters())).detach()
    model(batch(0)).backward()
    forward, recomputed = model.layers[1].seen
    assert torch.equal(forward, recomputed)
    assert_same_on_all_ranks(forward)
    assert torch.equal(forward[:384], masters[:384].to(dtype))
    assert_error(forward[384:], masters[384:], below=1.3e-4, above=5e-5)
    assert torch.equal(flat(whole(model.layers[1].parameters())), masters)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_exact_weights_arrive_bit_for_bit_in_their_own_size_also_when_prefetched(dtype):
    model = sharded(Net(), "fsdp", mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
    state = compress(model, weight_codec="exact")
    masters = [flat(whole(layer.parameters())).detach().to(dtype) for layer in model.layers]
    model.layers[0].unshard(async_op=True).wait()
    with torch.no_grad():
        model(batch(0))
    assert torch.equal(flat(layer.seen[0] for layer in model.layers), flat(masters))
    assert state.bytes_between_hosts == flat(masters).nbytes / 4


def test_weights_of_several_types_travel_exactly_with_a_warning():
    probe = Probe(SHAPES)
    probe.weights[0] = nn.Parameter(
        torch.ones(SHAPES[0], dtype=torch.bfloat16), requires_grad=False
    )
    model = sharded(probe, "fsdp")
    compress(model)
    inputs = [torch.ones(shape, device=DEVICE) for shape in SHAPES]
    with pytest.warns(UserWarning, match="travel uncompressed"):
        assert model(inputs) == inputs[0].numel()


@layouts
@pytest.mark.parametrize("codec", ["rot4", "cntk4"])
def test_a_distributed_checkpoint_goes_on_bit_for_bit(layout, codec, tmp_path):
    results = []
    for resumes in False, True:
        model = sharded(Net(), layout)
        optimizer = torch.optim.AdamW(model.parameters())
        state = compress(model, optimizer, codec=codec)
        for step in range(2 * resumes, 4):
            if step == 2:
                weights, moments = get_state_dict(model, optimizer)
                saved = {"model": weights, "optimizer": moments, "gradwire": state}
                (dcp.load if resumes else dcp.save)(saved, checkpoint_id=tmp_path)
                set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
            model(batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(flat(whole(model.parameters())))
    assert torch.equal(*results) and state.step == 4


@pytest.mark.parametrize("compiles", ["no", "outside", "inside"])
def test_ddp_is_compressed_also_when_compiled(compiles):
    place_on("aabb")
    torch.manual_seed(0)
    net = nn.Sequential(*[nn.Linear(128, 128) for _ in range(3)]).to(DEVICE)
    exact, compiled = (
        DistributedDataParallel(copy.deepcopy(net)),
        functools.partial(torch.compile, backend="aot_eager"),
    )
    model = DistributedDataParallel(compiled(net) if compiles == "inside" else net)
    model = compiled(model) if compiles == "outside" else model
    state = compress(model)
    for step in range(2):
        for each in model, exact:
            each.zero_grad()
            each(noise((16, 128), dist.get_rank(), step)).square().sum().backward()
        result, expected = (flat(p.grad for p in each.parameters()) for each in (model, exact))
        assert_error(result, expected, below=0.0125, above=0.005)
    assert state.step == 2


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_parameters_under_muon_get_more_bits_unless_a_codec_is_named(layout):
    place_on("aabb")
    for settings, bounds in ({}, (0.004, 0.001)), ({"codec": "rot4"}, (0.014, 0.005)):
        probe = Probe(SHAPES).to(DEVICE)
        model = DistributedDataParallel(probe) if layout == "ddp" else sharded(probe, layout)
        first, *others = model.parameters()
        state = compress(model, [torch.optim.Muon([first]), torch.optim.AdamW(others)], **settings)
        result, mean = backward(model, gradients(0)), mean_gradients(0, ALL)
        result = result if layout == "ddp" else whole(result)
        assert_error(result[0], mean[0], *bounds)
        assert_error(result[2], mean[2], below=0.014, above=0.005)
        chosen = state.report().settings
        assert chosen["weights.0"] == ("rot4" if settings else "rot5 with error feedback")
        assert chosen["weights.2"] == "rot4"


def test_an_adapter_finds_the_ddp_of_a_bare_model_again_and_a_rank_without_a_file_resumes(tmp_path):
    probe = Probe(SHAPES).to(DEVICE)
    ddp = DistributedDataParallel(probe)
    state = _adapter.compress_wrapped(probe, None, {})
    assert _adapter.compress_wrapped(probe, None, {}) is state
    with pytest.warns(UserWarning, match="starts anew"):
        _adapter.load_from(tmp_path, state)
    backward(ddp, gradients(0))
    if dist.get_rank() == 1:
        _adapter.save_into(tmp_path, state)
    resumed = State()
    _adapter.load_from(tmp_path, resumed)
    assert resumed.step == state.step == 1


def test_what_cannot_be_served_is_refused_with_a_remedy():
    plain, first_fsdp = (
        Probe(SHAPES).to(DEVICE),
        FullyShardedDataParallel.__new__(FullyShardedDataParallel),
    )
    nn.Module.__init__(first_fsdp)
    ddp = DistributedDataParallel(plain)
    for error, match, call in [
        (TypeError, "Probe is not distributed; wrap it", lambda: compress(plain)),
        (TypeError, "fully_shard instead", lambda: compress(first_fsdp)),
        (TypeError, "must be a torch.nn.Module", lambda: compress(State())),
        (TypeError, "optimizer must be", lambda: compress(ddp, "rot4")),
        (ValueError, "unknown codec", lambda: compress(ddp, weight_codec="rot7")),
        (
            ValueError,
            "leave process_group out",
            lambda: compress(ddp, process_group=dist.group.WORLD),
        ),
        (ValueError, "manages none", lambda: compress(sharded(nn.Tanh(), "fsdp"))),
    ]:
        with pytest.raises(error, match=match):
            call()
    model = sharded(Probe(SHAPES), "fsdp")
    with (
        mock.patch.object(torch, "__version__", type(torch.__version__)("2.9.1")),
        pytest.raises(RuntimeError, match=r"PyTorch 2.11 or later for FSDP2"),
    ):
        compress(model)
