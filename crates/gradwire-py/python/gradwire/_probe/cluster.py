"""Brings the ranks together on the backend that a job would use, and groups them by host."""

import contextlib
import functools
import os
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed.device_mesh import DeviceMesh

from ..torch._channel.crossings import vote_on
from . import Settings
from .launcher import Seat

MOST_NAMED = 8


class Cluster:
    """The job's ranks, as one of them sees them."""

    def __init__(self, device: torch.device, host_of: list[int], timeout: timedelta) -> None:
        self.device, self.ranks = device, len(host_of)
        self.accelerator = torch.get_device_module(device)
        """`torch.cuda` or `torch.cpu`."""
        hosts: list[list[int]] = [[] for _ in set(host_of)]
        for rank, host in enumerate(host_of):
            hosts[host].append(rank)
        self.hosts = hosts
        self.ranks_on_hosts = [len(ranks) for ranks in hosts]
        self.neighbours = len(hosts[host_of[dist.get_rank()]])
        self.inside = _own_group(hosts, timeout)
        """This rank's host, unless it has no other rank."""
        self.across = _own_group([list(ranks) for ranks in zip(*hosts, strict=False)], timeout)
        """One rank of each host, unless there is one host or the smallest has too few ranks."""

    def mesh_of_all(self) -> DeviceMesh:
        assert dist.group.WORLD is not None
        return DeviceMesh.from_group(dist.group.WORLD, self.device.type)

    def mesh_of_replicas(self) -> DeviceMesh:
        """HSDP's, for several hosts of one size."""
        assert self.across and self.inside
        groups, names = [self.across, self.inside], ("replicate", "shard")
        return DeviceMesh.from_group(groups, self.device.type, self.hosts, mesh_dim_names=names)

    def largest(self, number: float) -> float:
        """Waits for all ranks, and returns the largest of their numbers."""
        numbers = torch.tensor([number], dtype=torch.float64, device=self.device)
        dist.all_reduce(numbers, dist.ReduceOp.MAX)
        return numbers.item()

    @functools.cached_property
    def least_memory(self) -> int:
        """The bytes that every rank has. All ranks must first ask for it together."""
        if self.device.type == "cuda":
            own = torch.cuda.get_device_properties(self.device).total_memory
        else:
            own = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // self.neighbours
        return round(-self.largest(-own))


def _own_group(groups: list[list[int]], timeout: timedelta) -> dist.ProcessGroup | None:
    """Makes every group of several ranks, and returns the one that this rank is in, if any."""
    groups = [ranks for ranks in groups if len(ranks) > 1]
    own = dist.new_subgroups_by_enumeration(groups, timeout)[0] if groups else None
    return own if isinstance(own, dist.ProcessGroup) else None


@contextlib.contextmanager
def join(seat: Seat, settings: Settings) -> Iterator[Cluster]:
    """Meets the other ranks in a store first, so that a missing or different one can be named."""
    device, timeout = _device(settings.device, seat), timedelta(seconds=settings.timeout)
    store = _connect(seat, timeout)
    facts = {
        "--parameters": settings.parameters or 0,
        "--step-time": round(1e6 * (settings.step_time or 0)),
        "whether they have a GPU": device.type == "cuda",
    }
    vote = vote_on(facts.items())
    host_of = vote.count(_roll_call(store, seat, vote.message, settings.timeout))
    backend = "nccl" if device.type == "cuda" else "gloo"
    # Without `device_id`, PyTorch 2.16 chooses NCCL's GPU by the rank, and ignores `set_device`.
    dist.init_process_group(
        backend,
        store=store,
        rank=seat.rank,
        world_size=seat.ranks,
        timeout=timeout,
        device_id=device if device.type == "cuda" else None,
    )
    try:
        yield Cluster(device, host_of, timeout)
    except RuntimeError as error:
        raise RuntimeError(f"rank {seat.rank} failed while measuring {backend}: {error}") from None
    dist.destroy_process_group()


def _device(choice: str, seat: Seat) -> torch.device:
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch sees no GPU on rank {seat.rank}; try `gradwire doctor` there")
    # A launcher may show each rank only its own GPU.
    device = torch.device("cuda", seat.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _connect(seat: Seat, timeout: timedelta) -> Store:
    # torchrun's agent already serves a store on this port.
    serves = seat.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        store = TCPStore(seat.address, seat.port, None, serves, timeout)
    except dist.DistError as error:
        failed = "cannot listen" if serves else "timed out, or was refused, looking for rank 0"
        raise RuntimeError(
            f"rank {seat.rank} {failed} at {seat.address}:{seat.port}, which MASTER_ADDR and "
            f"MASTER_PORT choose: {str(error).splitlines()[0]}"
        ) from None
    # The agent's store outlives this run, so each run has keys of its own.
    run = store.add(f"gradwire probe runs of {seat.rank}", 1)
    return PrefixStore(f"gradwire probe {run}", store)


def _roll_call(store: Store, seat: Seat, message: bytes, timeout: float) -> bytes:
    """Returns every rank's message, back to back."""
    keys = [f"rank {rank}" for rank in range(seat.ranks)]
    try:
        store.set(keys[seat.rank], message.hex())
        with contextlib.suppress(dist.DistStoreError):
            store.wait(keys)
        missing = [] if store.check(keys) else [key for key in keys if not store.check([key])]
        if not missing:
            return bytes.fromhex(b"".join(store.multi_get(keys)).decode())
    except dist.DistNetworkError:
        raise RuntimeError(
            f"rank {seat.rank} lost rank 0 while waiting for the others; see rank 0's error"
        ) from None
    more = f" and {len(missing) - MOST_NAMED} more" if len(missing) > MOST_NAMED else ""
    raise TimeoutError(
        f"timed out after {timeout:g} s waiting for "
        f"{', '.join(missing[:MOST_NAMED])}{more}; start probe on all {seat.ranks} ranks, "
        "or raise --timeout"
    )
