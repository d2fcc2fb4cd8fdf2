"""DiLoCo's saved state, and sites that die."""

import contextlib
import math
import os
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gradwire.torch import DiLoCo
from gradwire.torch._diloco.exchange import Verdict
from ranks import BACKEND, DEVICE, Ranks
from released import pattern
from sites import Net, batch, everything, job, through_a_file, train, weights
from support import Probe, assert_error, assert_same_on_all_ranks, subgroup

on_ranks = pytest.mark.ranks
on_gloo = pytest.mark.skipif(BACKEND != "gloo", reason="NCCL's watchdog ends the process instead")
FORMAT_1 = Path(__file__).parent / "data/diloco-format-1.pt"


def saved_from(model, optimizer, sites):
    return through_a_file([model.state_dict(), optimizer.state_dict(), sites.state_dict()])


def resumed(saved, **settings):
    """The model is loaded first, when DiLoCo cannot know that the sites are meant to differ."""
    model = Net(seed=5, normed=True)
    model.load_state_dict(saved[0])
    _, optimizer, sites = job(model, **settings)
    optimizer.load_state_dict(saved[1])
    sites.load_state_dict(saved[2])
    return model, optimizer, sites


def finish(model, optimizer, sites, last=11):
    train(model, optimizer, range(sites.step, last))
    sites.synchronize()
    return everything(model)


@on_ranks
def test_it_resumes_bit_for_bit_at_every_step_of_a_period():
    settings, saves = {"fragments": 2, "delay": 3, "offload": True}, []
    expected = finish(*job(**settings))
    model, optimizer, sites = job(**settings)
    for step in range(7):
        saves.append(saved_from(model, optimizer, sites))
        train(model, optimizer, [step])
    for saved in saves[3:]:
        assert torch.equal(finish(*resumed(saved, **settings)), expected)
    # A running job can also go back.
    optimizer.load_state_dict(saves[2][1])
    sites.load_state_dict(saves[2][2])
    assert torch.equal(finish(model, optimizer, sites), expected)


@on_ranks
def test_a_skip_that_the_host_has_not_read_is_saved_too():
    model, optimizer, sites = job(Net(normed=True), fragments=2, delay=0)
    with (
        mock.patch.object(Verdict, "is_immediate", lambda _: False),
        pytest.warns(RuntimeWarning, match="skipped"),
    ):
        train(model, optimizer, [0])
        model(batch(1) * (math.nan if dist.get_rank() == 1 else 1)).backward()
        optimizer.step()
        again = resumed(saved_from(model, optimizer, sites), fragments=2, delay=0)
        assert again[2].skipped == 1
        assert torch.equal(finish(*again), finish(model, optimizer, sites))


@on_ranks
def test_it_resumes_with_more_sites_with_fewer_and_with_another_schedule():
    pair, rank = subgroup(0, 1), dist.get_rank()
    saved = [None]
    if rank < 2:
        model, optimizer, sites = job(process_group=pair, delay=2)
        train(model, optimizer, range(6))
        saved = [saved_from(model, optimizer, sites)]
    own = saved[0]
    dist.broadcast_object_list(saved, 0)
    # The third site takes a copy of the first's state.
    grown = resumed(own or saved[0], delay=2)
    assert_same_on_all_ranks(finish(*grown))
    if rank < 2:
        shrunk = resumed(saved_from(*grown), process_group=pair, every=3, fragments=2)
        assert_same_on_all_ranks(finish(*shrunk, last=15), pair)
    assert_same_on_all_ranks(finish(*resumed(own or saved[0], every=3, delay=0, fragments=2)))


@on_ranks
def test_a_site_with_an_older_state_or_none_takes_that_which_is_furthest_on():
    settings = {"fragments": 1, "delay": 0}
    model, optimizer, sites = job(**settings)
    saves = [None]
    for steps in range(4), range(4, 8):
        train(model, optimizer, steps)
        saves.append(saved_from(model, optimizer, sites))
    results = []
    for saved in saves[2], saves[dist.get_rank()]:
        model, optimizer, sites = job(**settings)
        if saved:
            sites.load_state_dict(saved[2])
        # With no inner progress, only the saved momentum moves the weights.
        optimizer.param_groups[0]["lr"] = 0
        train(model, optimizer, range(4))
        assert sites.step == 12
        results.append(weights(model))
    assert torch.equal(*results)


@on_ranks
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    model, optimizer, sites = job(delay=2)
    train(model, optimizer, range(2))
    good = sites.state_dict()
    train(model, optimizer, range(2, 4))
    (fields,), before = good["whole model"], everything(model)

    def changed(**changes):
        return {"format": 1, "whole model": ({**fields, **changes},)}

    for text, bad in [
        ("it has no 'format'", {}),
        ("format 2; this version reads 1", {**good, "format": 2}),
        ("it has 4 trained parameters and buffers", changed(weights=fields["weights"][:4])),
        (r"shape \[3\], and not", changed(momentum=torch.zeros(3))),
        ("a str in the place of a dense tensor", changed(anchor="")),
        ("step must be from 0", changed(step=-1)),
        ("not enough values", changed(unmerged=[[0, 1]])),
    ]:
        with pytest.raises(ValueError, match=f"cannot load DiLoCo's state: .*{text}"):
            sites.load_state_dict(bad)
    assert sites.step == 4 and torch.equal(everything(model), before)
    sites.synchronize()


def job_of_format_1(saved=None):
    """Takes 5 steps, or goes on from there to step 9. It made `FORMAT_1`, so keep it as it is."""
    shapes = [(33, 130), (20,)]
    model = Probe(shapes).to(DEVICE)
    model.register_buffer("level", torch.zeros(3, device=DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    settings = {"fragments": 2, "delay": 2, "outer_lr": 0.75, "outer_momentum": 0.5}
    sites = DiLoCo(model, optimizer, 4, "exact", **settings)
    if saved:
        sites.load_state_dict(saved)
    for step in range(sites.step, 9 if saved else 5):
        model.zero_grad()
        model([pattern(shape, step, i) for i, shape in enumerate(shapes)]).backward()
        model.level += pattern((3,), step, 5)
        optimizer.step()
    return {"state": sites.state_dict(), "values": everything(model).cpu()}


@pytest.mark.ranks(size=2)
def test_a_state_of_format_1_goes_on_as_it_did():
    saved, expected = torch.load(FORMAT_1, weights_only=True)[dist.get_rank()]
    assert_error(job_of_format_1(saved)["values"], expected, below=1e-12)


def lose_a_site(folder, dies):
    """Rank 2 stops after step 6: its process ends, or it only falls silent."""
    group = dist.new_group()
    model, optimizer, sites = job(process_group=group, fragments=1, delay=0)
    train(model, optimizer, range(4))
    synchronised = everything(model)[: len(weights(model))]
    train(model, optimizer, range(4, 6))
    dist.barrier()
    if not dies:
        # Set only now, so that a busy machine cannot run into it earlier.
        group.set_timeout(timedelta(seconds=1))
    if dist.get_rank() == 2 and dies:
        os._exit(1)
    if dist.get_rank() < 2:
        began = time.monotonic()
        with pytest.raises(RuntimeError, match=r"failed at step 8\. The model now has the last"):
            train(model, optimizer, range(6, 9))
        assert time.monotonic() - began < 30
        assert torch.equal(weights(model), synchronised)
        with pytest.raises(RuntimeError, match="start the job again"):
            optimizer.step()
        torch.save(saved_from(model, optimizer, sites), folder / f"{dist.get_rank()}.pt")
    if not dies:
        dist.barrier()


def restart(folder):
    saved = torch.load(folder / f"{dist.get_rank()}.pt", weights_only=True)
    model, optimizer, sites = resumed(saved, fragments=1, delay=0)
    assert sites.step == 8
    assert_same_on_all_ranks(finish(model, optimizer, sites, last=13))


@on_gloo
def test_a_site_that_dies_gives_the_others_an_error_and_they_restart_without_it(tmp_path):
    with contextlib.closing(Ranks(3)) as ranks:
        ranks.start()
        for pipe in ranks.pipes:
            pipe.send((lose_a_site, {"folder": tmp_path, "dies": True}))
        assert [pipe.recv()[0] for pipe in ranks.pipes[:2]] == [None, None]
    with contextlib.closing(Ranks(2)) as ranks:
        ranks.run(restart, folder=tmp_path)


@on_gloo
@on_ranks
def test_a_site_that_falls_silent_gives_the_others_an_error_at_the_timeout(tmp_path):
    lose_a_site(tmp_path, dies=False)
