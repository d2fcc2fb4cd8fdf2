"""`compress` under DDP, FSDP2 and HSDP, on two hosts of two ranks."""

import copy
import functools
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gradwire import _frameworks
from gradwire.torch import State, compress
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
from torch.distributed._composable import replicate
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_common as common
from torch.distributed.tensor import Shard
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
def test_every_pass_on_every_rank_sees_the_same_lossy_weights_and_the_masters_stay(reshard, dtype):
    policy = MixedPrecisionPolicy(param_dtype=dtype)
    model = sharded(Net(recomputes=True), "fsdp", reshard_after_forward=reshard, mp_policy=policy)
    compress(model, weight_codec="rot8")
    masters = flat(whole(model.layers[1].parameters())).detach()
    model(batch(0)).backward()
    forward, recomputed = model.layers[1].seen
    assert torch.equal(forward, recomputed)
    assert_same_on_all_ranks(forward)
    assert torch.equal(forward[:384], masters[:384].to(dtype))
    assert_error(forward[384:], masters[384:], below=1.3e-4, above=5e-5)
    assert torch.equal(flat(whole(model.layers[1].parameters())), masters)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_weights_arrive_bit_for_bit_in_their_own_size_also_when_prefetched(dtype):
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
    compress(model, weight_codec="rot8")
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
    state = _frameworks.compressed(probe, None, {})
    assert _frameworks.compressed(probe, None, {}) is state
    with pytest.warns(UserWarning, match="starts anew"):
        _frameworks.load_from(tmp_path, state)
    backward(ddp, gradients(0))
    if dist.get_rank() == 1:
        _frameworks.save_into(tmp_path, state)
    resumed = State()
    _frameworks.load_from(tmp_path, resumed)
    assert resumed.step == state.step == 1


@pytest.mark.skipif(DEVICE == "cuda" and not find_spec("bitsandbytes"), reason="needs bitsandbytes")
@pytest.mark.parametrize("weight_codec", ["lossless", "exact", "rot8"])
@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float32], ids=str)
def test_qlora_computes_what_it_does_under_plain_fsdp(storage, weight_codec):
    import bitsandbytes

    def outputs(compresses):
        torch.manual_seed(0)
        packed = bitsandbytes.nn.Linear4bit(
            256, 256, False, storage, quant_type="nf4", quant_storage=storage
        )
        model = nn.Sequential(packed, nn.Linear(256, 8, dtype=storage)).to(DEVICE)
        assert packed.weight.shape[1:] == (1,) and packed.weight.dtype == storage
        model = sharded(model, "fsdp")
        if compresses:
            compress(model, weight_codec=weight_codec)
        return model(noise((4, 256), dist.get_rank()).to(storage))

    assert torch.equal(outputs(True), outputs(False))


@pytest.mark.parametrize("weight_codec", ["lossless", "exact", "rot8"])
def test_every_bit_pattern_of_a_frozen_parameter_arrives(weight_codec):
    patterns, seen = torch.arange(2**16).to(torch.int16), []
    for compresses in False, True:
        layer = Layer().bfloat16()
        layer.codes = nn.Parameter(patterns.view(-1, 2).view(torch.bfloat16).clone(), False)
        model = sharded(nn.Sequential(layer), "fsdp")
        if compresses:
            compress(model, weight_codec=weight_codec)
        model(batch(0).bfloat16())
        seen.append(layer.seen[0][: 2**16].view(torch.int16).cpu())
    # On a GPU, FSDP's own copy into its buffer may change a NaN's bits.
    stays = ~patterns.view(torch.bfloat16).isnan() | (DEVICE == "cpu")
    assert torch.equal(*seen) and torch.equal(seen[1][stays], patterns[stays])


@layouts
def test_a_save_on_one_rank_changes_nothing_for_a_head_that_was_not_used_yet(layout):
    trunk, *heads = (sharded(nn.Sequential(Layer()), layout) for _ in range(3))
    state = compress(nn.ModuleList([trunk, *heads]))
    plain = [sharded(nn.Sequential(Layer()), layout) for _ in range(3)]
    for own, twin in zip([trunk, *heads], plain, strict=True):
        twin.load_state_dict(own.state_dict())
    for step, head in enumerate([0, 0, 1, 0, 1]):
        for first, *others in [trunk, *heads], plain:
            for each in first, *others:
                each.zero_grad()
            others[head](first(batch(step))).square().sum().backward()
        ours, exact = (each[0].linear.weight.grad for each in (heads[head], plain[1 + head]))
        assert_error(ours.full_tensor(), exact.full_tensor(), below=0.014)
        if dist.get_rank() == 0:
            assert state.state_dict()["step"] == step + 1


def test_reentrant_checkpoints_count_one_step_a_pass():
    model = sharded(Net(), "fsdp")
    state, x = compress(model), batch(0).requires_grad_()
    model.forward = lambda x: functools.reduce(
        lambda x, layer: checkpoint(layer, x, use_reentrant=True), model.layers, x
    )
    for step in range(3):
        model(x).sum().backward()
        assert state.step == step + 1


def test_replicas_inside_one_host_travel_exactly_and_the_user_is_told():
    model = sharded(Probe(SHAPES), "hsdp")
    place_on("abab")
    state = compress(model)
    with pytest.warns(UserWarning, match="HSDP's shards .* not compressed"):
        result = whole(backward(model, gradients(0)))
    assert_error(flat(result), flat(mean_gradients(0, ALL)), below=1e-13)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    assert state.report()["ratio"] == 1 and "all on one host" in str(state.report())


def test_a_composable_replicate_is_compressed():
    place_on("aabb")
    model = replicate(Probe(SHAPES).to(DEVICE))
    state = compress(model)
    result = backward(model, gradients(0))
    assert_error(flat(result), flat(mean_gradients(0, ALL)), below=0.0125, above=0.005)
    assert state.report().settings["weights.0"] == "rot4"


@pytest.mark.skipif(not hasattr(common, "ShardPlacementResult"), reason="needs a newer PyTorch")
def test_a_module_on_several_meshes_is_left_alone_and_the_others_are_compressed():
    place_on("aabb")
    net, pairs = Net().to(DEVICE), common.FSDPMeshInfo(mesh_of("hsdp")["shard"], shard_mesh_dim=0)

    def place(parameter):
        return common.ShardPlacementResult(Shard(0), pairs) if parameter.dim() == 1 else None

    fully_shard(net.layers[0], mesh=mesh_of("fsdp"), shard_placement_fn=place)
    with pytest.warns(UserWarning, match="several meshes"):
        state = compress(fully_shard(net, mesh=mesh_of("fsdp")))
    net(batch(0)).backward()
    coded = [name for name, setting in state.report().settings.items() if setting == "rot4"]
    assert coded == ["layers.1.linear.weight", "layers.2.linear.weight"]


def test_a_pytorch_is_judged_by_what_it_has_and_not_by_its_version():
    nightly = type(torch.__version__)("2.11.0a0+eb65b36914.nv26.02")
    with mock.patch.object(torch, "__version__", nightly):
        model = sharded(Probe(SHAPES), "fsdp")
        state = compress(model)
        backward(model, gradients(0))
    assert state.step == 1
    with pytest.raises(RuntimeError, match="takes no other collectives"):
        compress(type("FSDPModule", (nn.Module,), {})())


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
        (TypeError, "DeepSpeed", lambda: compress(type("DeepSpeedEngine", (nn.Module,), {})())),
        (TypeError, "DeepSpeed", lambda: compress(plain, type("DeepSpeedOptimizer", (), {})())),
        (TypeError, "must be a torch.nn.Module", lambda: compress(State())),
        (TypeError, "optimizer must be", lambda: compress(ddp, "rot4")),
        (ValueError, "unknown codec", lambda: compress(ddp, weight_codec="rot7")),
        (ValueError, "'host' or 'gpu'", lambda: compress(ddp, weight_copy="disk")),
        (
            ValueError,
            "leave process_group out",
            lambda: compress(ddp, process_group=dist.group.WORLD),
        ),
        (ValueError, "manages none", lambda: compress(sharded(nn.Tanh(), "fsdp"))),
    ]:
        with pytest.raises(error, match=match):
            call()
