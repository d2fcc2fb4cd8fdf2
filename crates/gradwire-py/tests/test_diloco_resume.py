"""DiLoCo's saved state, and sites that die."""

import contextlib
import itertools
import math
import os
import subprocess
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gradwire.torch import DiLoCo
from gradwire.torch._channel import Channel
from gradwire.torch._sites.turns import Turns
from ranks import BACKEND, DEVICE, Ranks
from released import pattern
from sites import Net, batch, everything, job, through_a_file, train, weights
from support import Probe, assert_error, assert_same_on_all_ranks, flat, subgroup
from torch.distributed.checkpoint.state_dict import get_state_dict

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
def test_a_skip_that_is_not_yet_reported_is_saved_too():
    model, optimizer, sites = job(Net(normed=True), fragments=2, delay=0)
    with mock.patch.object(Turns, "_review"):
        train(model, optimizer, [0])
        model(batch(1) * (math.nan if dist.get_rank() == 1 else 1)).backward()
        optimizer.step()
    again = resumed(saved_from(model, optimizer, sites), fragments=2, delay=0)
    assert again[2].skipped == 1
    with pytest.warns(RuntimeWarning, match="skipped"):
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
    own = fields["weights"]

    def changed(**changes):
        return {"format": 2, "whole model": ({**fields, **changes},)}

    for text, bad in [
        ("it has no 'format'", {}),
        ("format 3; this version reads 1 to 2", {**good, "format": 3}),
        ("it has 4 trained parameters and buffers", changed(weights=dict([*own.items()][:4]))),
        ("not finite", changed(anchor=fields["anchor"] * math.nan)),
        ("not finite", changed(momentum=fields["momentum"] + math.inf)),
        ("not finite", changed(weights={**own, 1: own[1] * math.nan})),
        (r"shape \[3\], and not", changed(momentum=torch.zeros(3))),
        ("a str in the place of a dense tensor", changed(anchor="")),
        ("step must be from 0", changed(step=-1)),
        ("not enough values", changed(unmerged=[[0, 1]])),
    ]:
        with pytest.raises(ValueError, match=f"cannot load DiLoCo's state: .*{text}"):
            sites.load_state_dict(bad)
    assert sites.step == 4 and torch.equal(everything(model), before)
    sites.synchronize()


def job_of_format_1(saved=None, last=9):
    """Takes 5 steps, or goes on from there to step 9. It made `FORMAT_1`, so keep it as it is."""
    shapes = [(33, 130), (20,)]
    model = Probe(shapes).to(DEVICE)
    model.register_buffer("level", torch.zeros(3, device=DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    settings = {"fragments": 2, "delay": 2, "outer_lr": 0.75, "outer_momentum": 0.5}
    sites = DiLoCo(model, optimizer, 4, "exact", **settings)
    if saved:
        sites.load_state_dict(saved)
    for step in range(sites.step, last if saved else 5):
        model.zero_grad()
        model([pattern(shape, step, i) for i, shape in enumerate(shapes)]).backward()
        model.level += pattern((3,), step, 5)
        optimizer.step()
    return {"state": sites.state_dict(), "values": everything(model).cpu()}


@pytest.mark.ranks(size=2)
def test_a_state_of_format_1_goes_on_as_it_did():
    saved, expected = torch.load(FORMAT_1, weights_only=True)[dist.get_rank()]
    assert_error(job_of_format_1(saved)["values"][:-3], expected[:-3], below=1e-12)
    # Its buffer arrives too, though today's averages keep what was added while they travelled.
    loaded = job_of_format_1(saved, last=5)["values"]
    assert torch.equal(loaded, flat(saved["whole model"][0]["weights"]))


@on_ranks
@pytest.mark.parametrize("calls", range(7))
def test_a_new_site_that_loses_the_link_while_it_catches_up_never_takes_the_lead(calls):
    def restarted(saved):
        model, optimizer, sites = job(Net(seed=7, normed=True), delay=0)
        if saved:
            sites.load_state_dict(saved)
        return model, optimizer, sites

    model, optimizer, sites = job(delay=0)
    train(model, optimizer, range(8))
    sites.synchronize()
    trained = everything(model)
    _, _, sites = restarted(sites.state_dict() if dist.get_rank() else None)
    made = itertools.count()

    def failing(method):
        def call(*arguments, **options):
            if next(made) == calls:
                raise RuntimeError("the link is down")
            return method(*arguments, **options)

        return call

    both = {name: failing(getattr(Channel, name)) for name in ("call", "gather_json")}
    with mock.patch.multiple(Channel, **both), pytest.raises(RuntimeError, match="link is down"):
        sites.synchronize()
    model, _, sites = restarted(through_a_file(sites.state_dict()))
    sites.synchronize()
    assert sites.step == 8
    torch.testing.assert_close(everything(model), trained)


@on_ranks
def test_a_new_first_site_takes_the_frozen_weights_of_those_that_have_a_state():
    def partly_frozen(seed):
        model = Net(seed)
        model.layers[0].requires_grad_(False)
        return job(model)

    model, optimizer, sites = partly_frozen(1)
    train(model, optimizer, range(2))
    sites.synchronize()
    saved, trained = sites.state_dict(), weights(model)
    model, _, sites = partly_frozen(1 if dist.get_rank() else 2)
    if dist.get_rank():
        sites.load_state_dict(saved)
    sites.synchronize()
    assert torch.equal(weights(model), trained)


@on_ranks
@pytest.mark.parametrize(
    "loop", ["left behind", "has a copy", "advanced", "follows the step", "passed"]
)
def test_a_new_site_takes_up_the_rate_of_the_others(loop):
    def scheduled():
        optimizer = torch.optim.Adam((model := Net()).parameters(), 1e-2)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        given = schedule if loop == "passed" else None
        sites = DiLoCo(model, optimizer, 4, delay=0, scheduler=given)
        optimizer.register_step_post_hook(lambda own, *_: used.append(own.param_groups[0]["lr"]))
        return model, optimizer, sites, schedule

    used = []

    def go_on(steps):
        for step in range(steps):
            if loop == "follows the step":
                optimizer.param_groups[0]["lr"] = 0.01 / (1 + sites.step)
            train(model, optimizer, [step])
            schedule.step()

    model, optimizer, sites, schedule = scheduled()
    go_on(11)
    saved = [each.state_dict() for each in (optimizer, schedule, sites)]
    copied = [saved[2]]
    dist.broadcast_object_list(copied, 0)
    model, optimizer, sites, schedule = scheduled()
    if dist.get_rank() < 2:
        for each, own in zip((optimizer, schedule, sites), saved, strict=True):
            each.load_state_dict(own)
    elif loop == "has a copy":
        sites.load_state_dict(copied[0])
    if loop == "advanced":
        sites.synchronize()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(sites.step - schedule.last_epoch):
                schedule.step()
    go_on(12)
    sites.synchronize()
    # A site that only follows the others' rate hears of it once a turn.
    is_following = dist.get_rank() == 2 and loop not in ("advanced", "passed")
    expected = [0.01 / (1 + step) for step in range(11, 23)]
    assert used[11:] == pytest.approx(expected, rel=0.1 if is_following else 1e-9)


@on_ranks
def test_a_checkpoint_that_makes_the_optimizers_state_takes_no_step():
    model, optimizer, sites = job(every=1)
    before = everything(model)
    if dist.get_rank() == 0:
        get_state_dict(model, optimizer)
        assert optimizer.state
    assert sites.step == 0 and torch.equal(everything(model), before)
    # The first step of a warm-up is one.
    optimizer.param_groups[0]["lr"] = 0
    train(model, optimizer, [0])
    assert sites.step == 1


@on_ranks
def test_nothing_that_another_site_sends_is_unpickled():
    refusal = mock.Mock(side_effect=AssertionError)
    with mock.patch.object(dist.distributed_c10d, "_tensor_to_object", refusal):
        finish(*job(Net(seed=dist.get_rank(), normed=True)), last=2)


LOOP = """
import sys, time, torch, torch.distributed as dist, gradwire.torch
rank = int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
model = torch.nn.Linear(512, 512)
optimizer = torch.optim.SGD(model.parameters())
gradwire.torch.DiLoCo(model, optimizer, every=2, fragments=1, delay=1)
for step in range(4):
    time.sleep(2 * rank * (step == 3))
    optimizer.step()
if rank:
    dist.destroy_process_group()
"""


@on_gloo
def test_a_loop_that_ends_with_a_change_under_way_exits_cleanly(tmp_path):
    command = [sys.executable, "-c", LOOP, tmp_path / "store"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    sites = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    assert [site.wait(180) for site in sites] == [0, 0]


def lose_a_site(folder, dies):
    """Rank 2 stops after step 6: its process ends, or it only falls silent."""
    model, optimizer, sites = job(fragments=1, delay=0)
    train(model, optimizer, range(4))
    synchronised = everything(model)[: len(weights(model))]
    train(model, optimizer, range(4, 6))
    dist.barrier()
    if not dies:
        # Set only now, so that a busy machine cannot run into it earlier.
        sites._membership.line.groups[0].set_timeout(timedelta(seconds=1))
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
