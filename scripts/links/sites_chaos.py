"""Trains on four sites while it kills, stops and cuts them off, and starts them again.

    cargo xtask shaped --rate loopback --ranks 1 --torch python scripts/links/sites_chaos.py

It fails if the job stalls, if two sites ever have different outer states after the same outer step,
or if the final loss is over 2% above that of an unbroken run on as many tokens. The tokens that a
site trained on in vain count too. The seed decides the faults and their steps, but not the races.

The model predicts the next byte of Python's own library. Each step also sleeps, as a stand-in for
a larger model's, so that faults of some seconds span about as many steps as they would there.
"""

import argparse
import collections
import math
import os
import random
import signal
import tempfile
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gradwire.torch
import torch
import torch.distributed as dist
from sites_hosts import Log, Network, leave_the_machines_network
from torch import nn

SITES, CONTEXT, BATCH = 4, 8, 64
STEP_SECONDS, TIMEOUT, STALL_SECONDS = 0.05, 6, 90
STEPS_A_FAULT, CALM_STEPS, MOST_LOSS = 60, 150, 0.02
KINDS = ["kill", "terminate", "stop", "cut off", "part", "kill the rendezvous"]


def text() -> torch.Tensor:
    files = sorted(Path(argparse.__file__).parent.glob("*.py"))
    return torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)


def loss_of(model: nn.Module, data: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    windows = data[starts[:, None] + torch.arange(CONTEXT + 1)].long().clamp(max=127)
    return nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1])


def train(
    log: Log, address: str, site: int, seed: int, steps: int, sleep: float, least: int
) -> None:
    torch.manual_seed(seed)
    layers = nn.Embedding(128, 16), nn.Flatten(), nn.Linear(16 * CONTEXT, 256), nn.GELU()
    model, data = nn.Sequential(*layers, nn.Linear(256, 128)), text()
    held_out = len(data) * 9 // 10
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(1 - step / steps, 0))
    meeting: dict[str, Any] = {"rendezvous": address, "timeout": TIMEOUT, "min_sites": least}
    meeting = {} if dist.is_initialized() else meeting
    sites = gradwire.torch.DiLoCo(model, optimizer, scheduler=scheduler, **meeting)
    note_outer_steps(sites, partial(log.note, site=site))
    while sites.step < steps:
        time.sleep(sleep)
        loss_of(model, data, torch.randint(held_out - CONTEXT, [BATCH])).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        log.note(site=site, step=sites.step)
    sites.synchronize()
    with torch.no_grad():
        loss = loss_of(model, data, torch.arange(held_out, len(data) - CONTEXT, 7))
    log.note(site=site, loss=float(loss))


def train_unbroken(log: Log, site: int, seed: int, steps: int) -> None:
    """In a fixed group every site takes every step, so the tokens are known beforehand."""
    dist.init_process_group("gloo", f"file://{log.path}.store", rank=site, world_size=SITES)
    train(log, "", site, 1000 * seed + site + 1, steps, 0, SITES)


def unbroken_loss(network: Network, log: Log, seed: int, steps: int) -> float:
    hosts = enumerate(network.sites)
    for process in [host.start(train_unbroken, log, site, seed, steps) for site, host in hosts]:
        process.join()
    return next(float(entry["loss"]) for entry in log.news() if "loss" in entry)


def note_outer_steps(sites: Any, note: Callable[..., None]) -> None:
    turns, merge = sites._turns, sites._turns._merge

    def merge_and_note(posted: Any) -> None:
        merge(posted)
        if posted.parcel.part is not turns.averaging:
            state = zlib.crc32(torch.cat([turns.outer.anchor, turns.outer.momentum]).numpy().data)
            note(outer_step=turns.timetable.outer_steps, state=state, round=turns.timetable.round)

    turns._merge = merge_and_note


class Run:
    def __init__(self, network: Network, log: Log, seed: int, steps: int) -> None:
        self.network, self.log, self.steps = network, log, steps
        self.seed, self.starts = seed, 0
        self.rendezvous = network.start_rendezvous()
        self.processes = {site: self._start(site) for site in range(SITES)}
        self.step, self.stepped_at = 0, time.monotonic()
        self.states: dict[int, int] = {}
        self.round = ""
        self.rounds: dict[int, tuple[str, float]] = {}
        """The round and the time of each site's last outer step."""
        self.sound_since = dict.fromkeys(range(SITES + 1), 0.0)
        """The last is the rendezvous."""
        self.cures: list[tuple[float, Callable[[], bool], list[int]]] = []
        self.losses: dict[int, float] = {}

    def _start(self, site: int) -> Any:
        self.starts += 1
        own = site, 1000 * self.seed + self.starts, self.steps, STEP_SECONDS, SITES
        return self.network.sites[site].start(train, self.log, self.network.address, *own)

    def watch(self) -> None:
        time.sleep(0.03)
        for entry in self.log.news():
            if "outer_step" in entry:
                if entry["outer_step"] not in self.states:
                    self.round, self.stepped_at = entry["round"], entry["time"]
                state = self.states.setdefault(entry["outer_step"], entry["state"])
                assert state == entry["state"], f"the sites' states differ: {entry}"
                self.rounds[entry["site"]] = entry["round"], entry["time"]
            elif "loss" in entry:
                self.losses[entry["site"]] = entry["loss"]
            else:
                self.step = max(self.step, entry["step"])
        now = time.monotonic()
        assert now - self.stepped_at < STALL_SECONDS, f"the job hangs at step {self.step}"
        for cure in [each for each in self.cures if each[0] < now and each[1]()]:
            self.cures.remove(cure)
            self.sound_since |= dict.fromkeys(cure[2], now)
        for site, process in self.processes.items():
            is_sound = self.sound_since[site] < math.inf
            assert not (is_sound and process.exitcode), f"site {site} failed: {process.exitcode}"

    def in_the_job(self) -> list[int]:
        last = sorted(self.rounds.items())
        return [s for s, (round, at) in last if round == self.round and at > self.sound_since[s]]

    def strike(self, kind: str, victims: list[int], seconds: float) -> None:
        site, network = victims[0], self.network

        def cure() -> bool:
            if kind == "kill the rendezvous":
                self.rendezvous = network.start_rendezvous()
            elif kind == "stop":
                os.kill(self.processes[site].pid, signal.SIGCONT)
            elif kind in ("cut off", "part"):
                network.heal(victims)
            elif self.processes[site].is_alive():
                return False
            else:
                self.processes[site] = self._start(site)
            return True

        if kind == "kill the rendezvous":
            self.rendezvous.kill()
        elif kind in ("cut off", "part"):
            (network.cut_off if kind == "cut off" else network.part)(victims)
        else:
            signals = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "stop": signal.SIGSTOP}
            os.kill(self.processes[site].pid, signals[kind])
        self.sound_since |= dict.fromkeys(victims, math.inf)
        self.cures.append((time.monotonic() + seconds, cure, victims))
        self.log.note(step=0, fault=kind, victims=victims, seconds=seconds)

    def finish(self) -> tuple[float, int]:
        """The final loss, and the steps that all sites have taken."""
        while len(self.losses) < SITES:
            self.watch()
        for process in self.processes.values():
            process.join(STALL_SECONDS)
            assert process.exitcode == 0
        self.rendezvous.kill()
        self.rendezvous.join()
        assert len({*self.losses.values()}) == 1, f"the sites end differently: {self.losses}"
        return self.losses[0], sum("site" in e and "step" in e for e in self.log.entries)


def break_things(run: Run, faults: int, seed: int) -> collections.Counter[str]:
    dice, struck = random.Random(seed), collections.Counter[str]()
    kinds = [kind for _ in range(faults) for kind in dice.sample(KINDS, len(KINDS))][:faults]
    for index, kind in enumerate(kinds):
        step, seconds = (index + dice.random()) * STEPS_A_FAULT, dice.uniform(0.2, 1.2 * TIMEOUT)
        count = {"part": 2, "cut off": dice.randint(1, 2)}.get(kind, 1)
        order, is_site = dice.sample(range(SITES), SITES), kind != "kill the rendezvous"

        def victims() -> list[int]:
            if not is_site:  # noqa: B023
                return [SITES] * (run.sound_since[SITES] < math.inf)
            # Some site must be left that has the job's state.
            sound = [site for site in order if site in run.in_the_job()]  # noqa: B023
            return sound[:count] if len(sound) > count else []  # noqa: B023

        while run.step < step or not victims():
            run.watch()
        assert run.step < run.steps - CALM_STEPS / 2, "the job ended before all faults had struck"
        run.strike(kind, victims(), seconds)
        struck[kind] += 1
    return struck


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path, help="a folder that keeps what the sites note")
    parser.add_argument("--no-yardstick", action="store_true", help="leave out the unbroken run")
    options = parser.parse_args()
    leave_the_machines_network()
    network, steps = Network(SITES), options.faults * STEPS_A_FAULT + 3 * CALM_STEPS
    with tempfile.TemporaryDirectory() as temporary:
        folder, began = options.logs or Path(temporary), time.monotonic()
        run = Run(network, Log(folder / "broken"), options.seed, steps)
        struck = break_things(run, options.faults, options.seed)
        loss, taken = run.finish()
        rounds = {entry.get("round") for entry in run.log.entries} - {None}
        print(f"{dict(struck)} in {time.monotonic() - began:.0f} s, with {run.starts} starts")
        print(f"{len(run.states)} outer steps in {len(rounds)} rounds, alike on all their sites")
        print(f"a loss of {loss:.4f} after {taken * BATCH:,} tokens", flush=True)
        if not options.no_yardstick:
            log = Log(folder / "unbroken")
            unbroken = unbroken_loss(network, log, options.seed, taken // SITES)
            print(f"{loss / unbroken - 1:+.2%} against {unbroken:.4f} in an unbroken run")
            assert loss < (1 + MOST_LOSS) * unbroken


if __name__ == "__main__":
    main()
