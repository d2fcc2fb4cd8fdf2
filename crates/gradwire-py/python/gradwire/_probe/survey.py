"""Measures the links, and the traffic of each way to train that these hosts allow."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from . import traffic
from .cluster import Cluster
from .model import Cost, Link, Survey
from .stopwatch import Stopwatch

PINGS = 5


def measure(cluster: Cluster, parameters: int | None) -> Survey:
    watch, counts = Stopwatch(cluster), cluster.ranks_on_hosts
    inside = _link(watch, cluster.inside, 1) if max(counts) > 1 else None
    between = _link(watch, cluster.across, min(counts)) if len(counts) > 1 else None

    def cost(work_on: Callable[..., traffic.Work], hides: bool = True, **settings: object) -> Cost:
        work, values = watch.sample(partial(work_on, **settings), parameters)
        seconds = watch.median(work)
        overlap = watch.overlap(work, seconds) if hides else 0
        wanted = parameters or math.inf
        # A model that is smaller than the smallest sample takes no less time.
        if values >= wanted:
            return Cost(seconds / wanted, overlap)
        # The time that the smallest sample takes too is latency, which a larger model pays once.
        small, few = watch.sample(partial(work_on, **settings), 1)
        fixed = min(watch.median(small), seconds / 2) if few < values else 0
        slope = (seconds - fixed) / (values - few if fixed else values)
        return Cost(slope + (seconds - slope * values) / wanted, overlap)

    def sharded(way: str, mesh: DeviceMesh) -> dict[str, Cost]:
        # FSDP2 sends beside the computing on streams of its own, which a CPU does not have.
        of = partial(cost, traffic.sharded, cluster.device.type == "cuda", mesh=mesh)
        return {way: of(), f"{way}-gradwire": of(compressed=True)}

    costs = {
        "ddp": cost(traffic.ddp),
        "ddp-bf16": cost(traffic.ddp, hook="bf16"),
        "ddp-gradwire": cost(traffic.ddp, hook="gradwire"),
    }
    # With one rank on each host, HSDP is DDP. It also needs hosts of one size.
    if inside and between and len(set(counts)) == 1:
        costs |= sharded("hsdp", cluster.mesh_of_replicas())
    costs |= sharded("fsdp2", cluster.mesh_of_all())
    site = None
    if between:
        costs["diloco"] = cost(traffic.diloco_period, group=cluster.across, senders=min(counts))
        site = cost(_ddp_inside_host, group=cluster.inside) if inside else None
    kind = "cpu" if cluster.device.type == "cpu" else "gpu"
    memory = cluster.least_memory
    return Survey(kind, str(dist.get_backend()), counts, memory, inside, between, costs, site)


def _ddp_inside_host(gradients: torch.Tensor, group: traffic.Group) -> traffic.Work:
    return traffic.ddp(gradients, group=group) if group else lambda: None


def _link(watch: Stopwatch, group: traffic.Group, senders: int) -> Link:
    """`senders` is the number of groups whose rings share the link."""
    ping = traffic.ring(torch.zeros(1, device=watch.cluster.device), group)
    watch.once(ping)
    latency = watch.median(lambda: [ping() for _ in range(PINGS)]) / PINGS
    work, values = watch.sample(partial(traffic.ring, group=group), None)
    return Link(senders * values * 32 / watch.median(work) / 1e9, latency)
