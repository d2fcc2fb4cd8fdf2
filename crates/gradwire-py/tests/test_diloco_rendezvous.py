"""Sites that come and go. scripts/links/sites_chaos.py adds partitions, and all of it at once."""

import os
import re
import signal
import time
from pathlib import Path

import gradwire.torch
import pytest
import torch
from gradwire.torch import DiLoCo
from ranks import DEVICE
from rendezvous import SECRET, Job, end_alike, kill, together, until
from sites import Net, batch, everything, weights  # noqa: F401 (The sites' questions use these.)
from support import Probe
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


@pytest.fixture
def job(tmp_path):
    with Job(tmp_path) as job:
        yield job


def net(own, wrap=None, passes_scheduler=False, **settings):
    model = Net(seed=os.getpid() * (wrap != "fsdp"), normed=True)
    if wrap == "ddp":
        model = DistributedDataParallel(model)
    elif wrap == "fsdp":
        fully_shard(model, mesh=init_device_mesh(DEVICE, (2,)))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    own.scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 50 / (50 + step))
    own.after_step = own.scheduler.step
    given = own.scheduler if passes_scheduler else None
    return model, optimizer, DiLoCo(model, optimizer, **{"every": 6, **settings}, scheduler=given)


def probe(own, slope, handles_sigterm=False, **settings):
    """Every weight falls by `slope` in each step."""
    model, own.signals = Probe([(5000,)]).to(DEVICE), []
    model.weights[0].data.fill_(1000)
    own.batch = lambda *_: [torch.full([5000], slope, device=DEVICE)]
    if handles_sigterm:
        signal.signal(signal.SIGTERM, lambda *_: own.signals.append(own.sites.members))
    optimizer = torch.optim.SGD(model.parameters(), 1)
    plain = {"codec": "exact", "outer_lr": 1, "outer_momentum": 0}
    return model, optimizer, DiLoCo(model, optimizer, **plain, **settings)


def test_sites_join_die_and_outlive_their_rendezvous(job):
    (first,) = job.sites(net, 1)
    until(lambda: first("sites.step") > 200)
    follower, scheduled = job.site(net), job.site(net, passes_scheduler=True)
    together([first, follower, scheduled])
    assert follower("sites.step - taken") > 150
    assert scheduled("abs(scheduler.last_epoch - sites.step) <= sites._timetable.rates.missed")
    step, rate = follower("sites.step, sites._timetable.rates._applied[0]")
    assert rate == pytest.approx(1e-3 * 50 / (50 + step), rel=0.3)

    job.rendezvous.kill()
    job.rendezvous.join()
    together([first, follower, scheduled])
    job.start_rendezvous()
    late = job.site(net)
    together([first, follower, scheduled, late])
    kill(first)
    together([follower, scheduled, late])
    end_alike([follower, scheduled, late])
    assert late("sites.step") > step


def test_the_others_keep_stepping_while_a_state_travels_without_loss(job):
    (first,) = job.sites(probe, 1, slope=0.0, every=4)
    first("exec(code, {'own': own})", code=HOLD_THE_STATE)
    second = job.site(probe, slope=0.0, every=4)
    second.tell("model.weights[0].data.zero_().sum().item()")
    taken = until(lambda: first("own.__dict__.get('is_sending') and taken"))
    until(lambda: first("taken") > taken + 40)
    sent = first("own.may_send.set() or sites.bytes_sent")
    second.answer()
    until(lambda: first("len(own.packed)"))
    assert second("weights(model).unique().tolist()") == [1000]
    assert first("sum(own.packed)") < 0.8 * 4 * 5000 and first("sites.bytes_sent") > sent


HOLD_THE_STATE = """
import threading
from gradwire import _lossless
own.may_send, own.packed, encode = threading.Event(), [], _lossless.encode
def held(*arguments):
    own.is_sending = True
    own.may_send.wait()
    own.packed.append(len(packed := encode(*arguments)))
    return packed
_lossless.encode = held
"""


def test_a_site_that_hangs_is_left_behind_and_comes_back(job):
    sites = job.sites(net, 3, timeout=8)
    sites[0].signal(signal.SIGSTOP)
    together(sites[1:])
    # This one's threads live on, and only its loop is stuck.
    sites[1].tell("until(flag.exists)", flag=(flag := job.folder / "go on"))
    together(sites[2:])
    sites[0].signal(signal.SIGCONT)
    flag.touch()
    sites[1].answer()
    together(sites)
    end_alike(sites)


def test_a_job_that_may_have_been_replaced_stops_until_it_reaches_the_rendezvous(job):
    (site,) = job.sites(net, 1, timeout=3)
    os.kill(job.rendezvous.pid, signal.SIGSTOP)
    while site.tell("0") or site.pipes[0].poll(3):
        assert site.answer() == 0 and site.processes[0].is_alive()
        job.count += 1
        assert job.count < 1000, "it goes on stepping"
    os.kill(job.rendezvous.pid, signal.SIGCONT)
    site.answer()
    together([site])


@pytest.mark.parametrize("handles_sigterm", [False, True])
def test_on_sigterm_a_site_hands_in_its_last_change_and_leaves(job, handles_sigterm):
    # No turn comes by itself, and the site that stays changes nothing.
    settings = {"every": 100_000, "min_sites": 2}
    leaver = job.site(probe, slope=1.0, handles_sigterm=handles_sigterm, **settings)
    stayer = job.site(probe, slope=0.0, **settings)
    until(lambda: leaver("taken") > 20)
    assert stayer("weights(model).unique().tolist()") == [1000]
    leaver.signal(signal.SIGTERM)
    until(lambda: stayer("sites.members == 1 and not sites._meeting"))
    (weight,) = stayer("weights(model).unique().tolist()")
    assert weight < 1000 - 5
    if handles_sigterm:
        assert until(lambda: leaver("signals")) == [0]
    else:
        leaver.processes[0].join()
        assert leaver.processes[0].exitcode == 128 + signal.SIGTERM


def test_a_slow_site_follows_the_jobs_step_and_a_blown_one_ruins_nothing(job):
    fast, slow = job.sites(probe, 2, slope=0.01, every=12)
    slow("setattr(own, 'pause', 0.2)")
    step, taken = slow("sites.step, taken")
    until(lambda: fast("sites.step") > step + 120)
    assert slow("sites.step - step > 2 * (taken - then)", step=step, then=taken)
    slow("model.weights[0].data.mul_(1e6) is None")
    step = fast("sites.step")
    until(lambda: fast("sites.step") > step + 48)
    end_alike([fast, slow])
    assert 900 < fast("weights(model).max().item()") < 1000


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_sites_of_several_ranks_come_and_go(job, wrap):
    first = job.site(net, 2, wrap=wrap)
    together([first])
    # Under DDP, sites may differ in size.
    second = job.site(net, 2, wrap=wrap)
    third = job.site(net, 2, wrap=wrap) if wrap == "fsdp" else job.site(net)
    together([first, second, third])
    end_alike([first, second, third])
    kill(first)
    together([second, third])
    second.signal(signal.SIGTERM)
    together([third])


def test_a_site_that_does_not_fit_gets_the_error_and_the_job_goes_on(job):
    (site,) = job.sites(net, 1, timeout=6)
    odd = job.site(net, every=7, timeout=6)
    with pytest.raises(AssertionError, match="differ in every: the job has 6, and this site has 7"):
        until(lambda: odd("False"))
    together([site])


def run_the_manuals_loop(address, pipe):
    manual = (Path(__file__).parents[3] / "docs/diloco.md").read_text()
    (code,) = [c for c in re.findall(r"```python\n(.*?)```", manual, re.S) if "rendezvous=" in c]
    os.environ["GRADWIRE_SECRET"] = SECRET
    optimizer = torch.optim.AdamW((model := Net()).parameters())
    names = {"gradwire": gradwire, "model": model, "optimizer": optimizer, "steps": 40}
    names["scheduler"] = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
    names |= {"loss_of": model, "batches": (batch(step, 0) for step in range(40))}
    exec(code.replace("10.8.0.1:29400", address), names)
    pipe.send(names["sites"].step)


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU's bundle has no manual")
def test_the_manuals_loop_runs(job):
    assert job.start(run_the_manuals_loop, job.address)[1].recv() == 40


def test_bad_arguments_are_named():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    for error, text, arguments in [
        (ValueError, "named as HOST:PORT", {"rendezvous": "host"}),
        (ValueError, "named as HOST:PORT", {"rendezvous": "tcp://host:1"}),
        (TypeError, "must be a string", {"rendezvous": 29400}),
        (ValueError, "not both", {"process_group": 1}),
        (ValueError, "timeout must be from 1", {"timeout": 0}),
        (TypeError, "timeout must be a number", {"timeout": "1s"}),
        (ValueError, "min_sites must be from 1 to 64", {"min_sites": 65}),
        (ValueError, "need a rendezvous", {"rendezvous": None, "timeout": 5}),
        (TypeError, "scheduler must be", {"scheduler": plateau}),
    ]:
        with pytest.raises(error, match=text):
            DiLoCo(model, optimizer, **{"rendezvous": "host:1", **arguments})


def test_a_rendezvous_that_is_not_there_is_named(job):
    job.rendezvous.kill()
    job.rendezvous.join()
    model, began = torch.nn.Linear(2, 2), time.monotonic()
    with pytest.raises(ConnectionError, match=f"cannot reach a rendezvous at {job.address}"):
        DiLoCo(model, torch.optim.SGD(model.parameters()), rendezvous=job.address, timeout=1)
    assert time.monotonic() - began >= 1
