"""DiLoCo between two sites of two ranks, with DDP or FSDP2 inside each."""

import functools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gradwire.torch._channel.transport import GlooLink, NcclLink, connect
from gradwire.torch._private_torch import local
from ranks import DEVICE
from sites import Net, batch, everything, job, through_a_file, train, weights
from support import assert_error, assert_same_on_all_ranks, needs_nccl, place_on
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.ranks(size=4)
layouts = pytest.mark.parametrize("layout", ["ddp", "ddp, all ranks", "fsdp"])


@functools.cache
def mesh():
    # All ranks share the first GPU, where a mesh would give each its own.
    torch.zeros(1, device=DEVICE)
    return init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("sites", "inside"))


def site_job(layout, model=None, **settings):
    place_on("aabb")
    model = Net(normed=True) if model is None else model
    if layout == "fsdp":
        fully_shard(model.layers[0], mesh=mesh()["inside"])
        fully_shard(model, mesh=mesh()["inside"])
    else:
        model = DistributedDataParallel(model, process_group=mesh().get_group("inside"))
    between = None if layout == "ddp, all ranks" else mesh()["sites"]
    return job(model, **{"process_group": between, "delay": 1, **settings})


@layouts
def test_a_site_acts_as_one_rank_with_its_whole_batch(layout):
    settings, start = {"codec": "exact", "fragments": 1}, weights(Net())
    model, optimizer, sites = site_job(layout, Net().double(), **settings)
    train(model, optimizer, range(10))
    sites.synchronize()
    whole, optimizer, sites = job(
        Net().double(), process_group=mesh()["sites"], delay=1, **settings
    )
    first = dist.get_rank() // 2 * 2
    for step in range(10):
        whole.zero_grad()
        whole(torch.cat([batch(step, first), batch(step, first + 1)])).backward()
        optimizer.step()
    sites.synchronize()
    assert_error(weights(model) - start, weights(whole) - start, below=1e-10)


@layouts
def test_all_ranks_end_with_the_same_weights_and_buffers(layout):
    model, optimizer, sites = site_job(layout, Net(seed=dist.get_rank() // 2, normed=True))
    train(model, optimizer, range(7))
    # FSDP2 keeps the root's gathered weights after a forward pass.
    with torch.no_grad():
        model(batch(0))
    sites.synchronize()
    assert_same_on_all_ranks(model.eval()(batch(0, 0)).detach())
    sites.synchronize()
    assert_same_on_all_ranks(everything(model))


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_one_copy_of_the_change_leaves_a_site(layout):
    model, optimizer, sites = site_job(layout, Net(), codec="exact")
    train(model, optimizer, range(4))
    # Bytes are counted as they leave, which is in the background.
    sites._turns.merge_all()
    dist.all_reduce(sent := torch.tensor(sites.bytes_sent, device=DEVICE))
    assert 1 <= sent / 2 / (4 * len(weights(model))) < 1.01


def test_a_bad_value_in_one_shard_skips_the_outer_step_of_all_shards():
    model, optimizer, sites = site_job("fsdp", Net(), every=2, fragments=1, delay=0)
    start = weights(model)
    train(model, optimizer, [0])
    model.zero_grad()
    if dist.get_rank() == 3:
        model.layers[3].bias.detach().to_local()[0] = math.nan
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
        assert torch.equal(weights(model), start)
        sites.synchronize()
    assert sites.skipped == 1


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_it_resumes_bit_for_bit_with_an_exchange_under_way(layout, tmp_path):
    model, optimizer, sites = site_job(layout, delay=2)
    train(model, optimizer, range(5))
    inner = through_a_file(optimizer.state_dict())
    # One checkpoint for each site, in which the ranks of DDP share one copy.
    where = {"process_group": mesh().get_group("inside")}
    where["checkpoint_id"] = tmp_path / str(dist.get_rank() // 2)
    dcp.save({"sites": sites}, **where)
    results = []
    for resumes in False, True:
        if resumes:
            model, optimizer, sites = site_job(layout, Net(seed=1, normed=True), delay=2)
            optimizer.load_state_dict(inner)
            dcp.load({"sites": sites}, **where)
        train(model, optimizer, range(5, 10))
        sites.synchronize()
        results.append(weights(model))
    assert torch.equal(*results)


def test_ranks_of_a_site_that_load_states_of_different_steps_get_an_error():
    model, optimizer, sites = site_job("ddp")
    saves = [sites.state_dict()]
    train(model, optimizer, [0])
    saves.append(sites.state_dict())
    sites.load_state_dict(saves[dist.get_rank() % 2])
    with pytest.raises(RuntimeError, match="ranks of a site differ in the step of their loaded"):
        optimizer.step()


def test_groups_that_do_not_run_between_sites_are_named():
    model, optimizer, _ = job(DistributedDataParallel(Net()))
    with pytest.raises(ValueError, match="they are one site"):
        train(model, optimizer, [0])
    with pytest.raises(ValueError, match=r"their part of the model .* has shard 1 of 2"):
        site_job("fsdp", process_group=None)
    with pytest.raises(ValueError, match="the mesh has 2 dimensions"):
        job(process_group=mesh())
    with pytest.raises(ValueError, match=r"holds \['whole model'\], and this rank needs 'shard"):
        site_job("fsdp")[2].load_state_dict(job()[2].state_dict())


def test_steps_inside_no_sync_are_local_steps():
    model, optimizer, sites = job(DistributedDataParallel(Net()))
    with model.no_sync():
        train(model, optimizer, range(3 + dist.get_rank()))
    sites.synchronize()
    assert_same_on_all_ranks(weights(model))


@layouts
def test_weights_that_every_rank_prunes_stay_pruned(layout):
    model, optimizer, sites = site_job(layout)
    train(model, optimizer, range(5))
    # Under FSDP2, only the first shard has these rows.
    if layout != "fsdp" or dist.get_rank() % 2 == 0:
        local(next(model.parameters()))[:9] = 0
    optimizer.param_groups[0]["lr"] = 0
    train(model, optimizer, range(9))
    sites.synchronize()
    assert not weights(model)[: 9 * 128].any()
    assert_same_on_all_ranks(everything(model))


def test_sites_talk_over_gloo_whatever_their_group_has():
    # On CPUs, the group only claims to be NCCL's.
    group, config = mesh().get_group("sites"), dist.get_backend_config
    with mock.patch.object(
        dist, "get_backend_config", lambda each: "cuda:nccl" if each is group else config(each)
    ):
        model, optimizer, sites = site_job("ddp", Net(seed=dist.get_rank() // 2, normed=True))
        train(model, optimizer, range(6))
        sites.synchronize()
        used = sites._peers.channel.group()
        assert used is not group and isinstance(connect(used, sites._site.device), GlooLink)
    assert_same_on_all_ranks(everything(model))


@needs_nccl
def test_a_site_sends_from_the_gpu_of_its_model_and_not_from_the_current_one():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    model, optimizer, sites = job(Net(seed=dist.get_rank(), normed=True).to(device))
    with mock.patch.object(NcclLink, "__init__", side_effect=AssertionError):
        for step in range(6):
            model(batch(step).to(device)).backward()
            optimizer.step()
        sites.synchronize()
    assert torch.cuda.current_device() == 0
    assert_same_on_all_ranks(everything(model).to(DEVICE))
