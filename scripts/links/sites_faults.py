"""Measures the stepping that sites lose when one is killed, cut off, slow or new, and their bytes.

    cargo xtask shaped --rate loopback --ranks 1 --torch python scripts/links/sites_faults.py

Four sites on links of 100 Mbit/s have a model of a million parameters. A sleep stands in for each
step's arithmetic, and the links and outer steps are real. The time lost is what stalled steps,
of over twice the median, take beyond it, on the site that loses most. The slow site is slow in
every other window, so that the machine's other load evens out.

It fails unless a kill costs under 5 s, a partition at most the timeout, and a site at a third of
the speed under 5%. --torchft measures torchft's DiLoCo instead, with the same period and timeout,
its longest delay, and five fragments, since their number must divide its period. That needs
`pip install torchft opentelemetry-sdk==1.39.0`.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import gradwire.torch
import torch
import torch.distributed as dist
from sites_hosts import PORT, Log, Network, leave_the_machines_network
from torch import nn

SITES, EVERY, FRAGMENTS, STEP_SECONDS, TIMEOUT = 4, 20, 5, 0.2, 20
MOST_AFTER_A_KILL, LEAST_SPEED = 5, 0.95


def serve_lighthouse() -> None:
    from torchft.coordination import LighthouseServer

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    _server = LighthouseServer(f"0.0.0.0:{PORT}", min_replicas=1, join_timeout_ms=1000 * TIMEOUT)
    threading.Event().wait()


def under_torchft(model: nn.Sequential, optimizer: Any, address: str, site: int) -> Any:
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport
    from torchft.local_sgd import DiLoCo

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    host, wait = f"10.0.0.{site + 1}", timedelta(seconds=TIMEOUT)
    store = dist.TCPStore(host, 0, is_master=True)  # type: ignore[attr-defined]
    group = torchft.ProcessGroupGloo(wait)
    manager = torchft.Manager(
        group,
        model.load_state_dict,
        model.state_dict,
        min_replica_size=1,
        use_async_quorum=False,
        timeout=wait,
        connect_timeout=wait,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=f"http://{address}",
        replica_id=f"site{site}",
        hostname=host,
        checkpoint_transport=PGTransport(group, wait, torch.device("cpu")),
    )
    outer = [torch.optim.SGD(each.parameters(), 0.8, 0.8, nesterov=True) for each in model]
    delay = EVERY // FRAGMENTS - 1
    sites = DiLoCo(
        manager, list(model), optimizer, outer, EVERY, pin_memory=False, fragment_sync_delay=delay
    )
    return store, manager, sites.__enter__()


def sent() -> int:
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if "wire:" in line)


def train(log: Log, address: str, site: int, is_torchft: bool, slow_flag: Path) -> None:
    model = nn.Sequential(*(nn.Linear(512, 400, bias=False) for _ in range(FRAGMENTS)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    if is_torchft:
        sites = under_torchft(model, optimizer, address, site)
    else:
        sites = gradwire.torch.DiLoCo(model, optimizer, EVERY, rendezvous=address, timeout=TIMEOUT)
    gradients = [torch.randn_like(each) for each in model.parameters()]
    while True:
        began = time.monotonic()
        for each, gradient in zip(model.parameters(), gradients, strict=True):
            each.grad = gradient
        time.sleep(STEP_SECONDS)
        optimizer.step()
        if site == 0 and slow_flag.exists():
            time.sleep(2 * min(time.monotonic() - began, 1.1 * STEP_SECONDS))
        members = sites[1].num_participants() if is_torchft else sites.members
        log.note(site=site, sent=sent(), members=members)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--torchft", action="store_true")
    is_torchft = parser.parse_args().torchft
    leave_the_machines_network()
    network, folder = Network(SITES, mbit=100), tempfile.TemporaryDirectory()
    log, slow_flag = Log(Path(folder.name, "log")), Path(folder.name, "slow")
    network.meeting_point.start(serve_lighthouse) if is_torchft else network.start_rendezvous()

    def start(site: int) -> Any:
        return network.sites[site].start(train, log, network.address, site, is_torchft, slow_flag)

    def wait_for_all() -> None:
        deadline, steps = time.monotonic() + 300, dict.fromkeys(range(SITES), 0)
        log.news()
        while min(steps.values()) < EVERY:
            assert time.monotonic() < deadline, "the sites do not meet"
            time.sleep(0.2)
            for entry in log.news():
                steps[entry["site"]] += entry["members"] == SITES

    def window(fault: Callable[[], object], seconds: float) -> list[list[dict[str, Any]]]:
        """The steps of each site but the first, from just before the fault."""
        began = time.monotonic()
        time.sleep(2 * STEP_SECONDS)
        fault()
        time.sleep(seconds)
        ended, others = time.monotonic(), range(1, SITES)
        # A site that is still waiting has not shown all that it loses.
        while not all(
            any(e["site"] == s and e["time"] > ended for e in log.entries) for s in others
        ):
            assert time.monotonic() < ended + 300, "a site hangs"
            time.sleep(0.2)
            log.news()
        return [[e for e in log.entries if e["site"] == s and e["time"] > began] for s in others]

    def rises(windows: list[Any], key: str) -> list[list[float]]:
        """For each site but the first, what each step of these windows has added."""
        sites = zip(*windows, strict=True)
        return [[b[key] - a[key] for w in own for a, b in itertools.pairwise(w)] for own in sites]

    def lost(fault: Callable[[], object]) -> float:
        sites = rises([window(fault, 1.5 * TIMEOUT)], "time")
        usual = statistics.median(itertools.chain(*sites))
        return max(sum(step - usual for step in own if step > 2 * usual) for own in sites)

    processes, calm, slow = [start(site) for site in range(SITES)], [], []
    wait_for_all()
    for _ in range(4):
        calm.append(window(lambda: slow_flag.unlink(missing_ok=True), 2 * EVERY * STEP_SECONDS))
        slow.append(window(slow_flag.touch, 2 * EVERY * STEP_SECONDS))
    step, slowed = (max(map(statistics.mean, rises(each, "time"))) for each in (calm, slow))
    size, speed = max(map(statistics.mean, rises(calm, "sent"))), step / slowed
    print(f"no fault: {1e3 * step:.0f} ms and {size:,.0f} bytes a step")
    print(f"beside a site at a third of the speed: {speed:.1%} of their speed", flush=True)
    slow_flag.unlink()
    wait_for_all()
    print(f"a kill: {(after_a_kill := lost(processes[0].kill)):.1f} s lost", flush=True)
    print(f"a join: {lost(lambda: processes.append(start(0))):.1f} s lost", flush=True)
    wait_for_all()
    after_a_partition = lost(lambda: network.cut_off([0]))
    print(f"a silent partition: {after_a_partition:.1f} s lost, with a timeout of {TIMEOUT} s")
    for each in processes:
        each.kill()
        each.join()
    folder.cleanup()
    is_met = after_a_kill < MOST_AFTER_A_KILL and after_a_partition <= TIMEOUT
    assert is_torchft or (is_met and speed >= LEAST_SPEED)


if __name__ == "__main__":
    main()
