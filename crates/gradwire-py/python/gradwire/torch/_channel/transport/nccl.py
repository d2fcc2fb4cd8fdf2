"""The link for NCCL, and for any other backend whose calls run in the order of their starts.

A call from Python costs as much as dozens of NCCL's messages. So wherever it can, a transfer is
one collective: of all ranks, of this rank's host, or of the ranks in its seat on every host.
"""

import functools
import itertools
from contextlib import AbstractContextManager, nullcontext
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.futures import Future

from .... import _arrays
from ...._gradwire import Among, Exchange, Pace, Pattern, Schedule
from ..._private_torch import nccl_options_like
from .link import Job, Letters, Level, Link, finished, plain_all_gather

MOST_KEPT_SCRATCH = 32 * 2**20
# NCCL takes about 12 MiB for each channel to each peer on NVLink, and by default has 32 channels.
CHANNELS_INSIDE_A_HOST = 8

Circles = dict[Among, tuple[dist.ProcessGroup, dict[int, int]]]
"""The group for each kind of transfer, and the number that each rank of the link has in it."""


class Scratch:
    """A tensor of bytes that remembers its slices, since to make one costs as much as a launch."""

    def __init__(self, size: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.tensor = tensor = torch.empty(size, dtype=torch.uint8, device=device)
        self.size = size
        self.part = functools.lru_cache(4096)(lambda ends: tensor[ends[0] : ends[1]])


# All links of a group share its circles, and on a GPU, where jobs follow each other, its scratch.
_shared: WeakKeyDictionary[
    dist.ProcessGroup, tuple[dict[int, Circles], dict[torch.device, Scratch]]
] = WeakKeyDictionary()


class InOrder:
    """Moves one job's messages."""

    def __init__(self, link: "NcclLink", schedule: Schedule) -> None:
        self.circles, scratch = link.circles(schedule), link.scratch(schedule.scratch_bytes)
        self.link, self.scratch, self.part = link, scratch.tensor, scratch.part
        self.in_flight: list[list[dist.Work | None]] = []

    def start(self, exchange: Exchange) -> None:
        part, transfers, works, sends, receives = self.part, exchange.transfers, [], [], []
        for transfer in transfers:
            among = transfer.among
            group, numbers = self.circles.get(among) or (self.link.group, None)
            # Those between hosts come first. They run on their group's stream, which costs the host
            # more, only if there is a transfer inside the host to run beside.
            beside = among == Among.Hosts and transfers[-1].among == Among.ThisHost
            if (numbers or among == Among.AllRanks) and (collective := transfer.collective):
                pattern, sent, received = collective
                call = dist.all_to_all_single if pattern == Pattern.AllToAll else plain_all_gather
                works.append(call(part(received), part(sent), group=group, async_op=beside))
            elif numbers:
                inputs, outputs = [part((0, 0))] * len(numbers), [part((0, 0))] * len(numbers)
                for tensors, messages in (inputs, transfer.sends), (outputs, transfer.receives):
                    for peer, ends in messages:
                        tensors[numbers[peer]] = part(ends)
                works.append(dist.all_to_all(outputs, inputs, group=group, async_op=beside))
            else:
                sends += [(peer, part(ends)) for peer, ends in transfer.sends]
                receives += [(peer, part(ends)) for peer, ends in transfer.receives]
        if sends or receives:
            works += self.link.post(sends, receives)
        self.in_flight.append(works)

    def finish(self) -> None:
        for work in filter(None, self.in_flight.pop(0)):
            work.wait()


class NcclLink(Link):
    runs_side_by_side = False
    # Chunks bound the scratch: in its first step, DDP puts the whole model in one bucket. Among
    # hundreds of ranks they grow, since each chunk has a message for every other host.
    pace = Pace(1, chunk_len=2**24, overlap_len=2**22, least_message_len=2**16)

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self.known_circles, self.kept_scratch = _shared.setdefault(group, ({}, {}))
        self.place = _arrays.host()
        if self.on_gpu:
            self.side = side = _arrays.own_stream(device.index, "collectives")
            with torch.cuda.device(device):
                self.place = _arrays.gpu(device.index), side.cuda_stream

    def start(self, job: Job) -> Future[torch.Tensor]:
        # The allocator must not reuse the job's tensors while the side stream works on them.
        for tensor in job.tensors:
            if tensor is not None and self.side is not None:
                tensor.record_stream(self.side)
        with self._on_side():
            job.work(self.place, functools.partial(InOrder, self))
            return finished(job.result)

    def run(self, job: Job) -> None:
        # Waiting for a future would leave the current stream's handle with PyTorch's allocator,
        # which would use it even once the stream is destroyed.
        with self._on_side():
            job.work(self.place, functools.partial(InOrder, self))
        self.wait_for_jobs()

    def post(self, sends: Letters, receives: Letters) -> list[dist.Work]:
        batch = [
            dist.P2POp(operation, tensor, group=self.group, group_peer=peer)
            for operation, letters in ((dist.isend, sends), (dist.irecv, receives))
            for peer, tensor in letters
        ]
        return dist.batch_isend_irecv(batch) if batch else []

    def trade(self, sends: Letters, receives: Letters, level: Level | None = None) -> None:
        if not (sends or receives):
            return
        group, numbers = (level and self.circles(level[0]).get(level[1])) or (None, {})
        if not numbers:
            return super().trade(sends, receives)
        # An all-to-all has room for one letter to each member and one from each.
        queues: list[list[list[torch.Tensor]]] = [[[] for _ in numbers] for _ in range(2)]
        for side, letters in zip(queues, (receives, sends), strict=True):
            for peer, tensor in letters:
                side[numbers[peer]].append(tensor)
        nothing = (sends or receives)[0][1][:0]
        for turn in itertools.zip_longest(*queues[0], *queues[1], fillvalue=nothing):
            dist.all_to_all([*turn[: len(numbers)]], [*turn[len(numbers) :]], group=group)

    def scratch(self, size: int) -> Scratch:
        if self.on_gpu and torch.cuda.is_current_stream_capturing():
            # A graph's memory must be its own: the kept scratch may be replaced, and so freed.
            return Scratch(size, self.device)
        scratch = self.kept_scratch.get(self.device)
        if scratch is None or scratch.size < size:
            scratch = Scratch(size, self.device)
            if size <= MOST_KEPT_SCRATCH and self.on_gpu:
                self.kept_scratch[self.device] = scratch
        return scratch

    def circles(self, schedule: Schedule) -> Circles:
        """Groups of our own for a schedule's transfers. To make them takes every rank of the job.
        Without them, transfers are messages or collectives of the link's group."""
        known = self.known_circles
        if (key := schedule.arrangement) not in known:
            grid, everyone = schedule.grid(), list(range(dist.get_world_size()))
            is_nccl = self.on_gpu and "nccl" in dist.get_backend_config(self.group)
            may_split = is_nccl and dist.get_process_group_ranks(self.group) == everyone
            known[key] = self._split(grid) if grid and may_split and self.ranks > 2 else {}
        return known[key]

    def _split(self, grid: list[list[int]]) -> Circles:
        between, inside = (nccl_options_like(self.group, self.device) for _ in range(2))
        inside.config.max_ctas = CHANNELS_INSIDE_A_HOST
        on_two_levels = {Among.Hosts: between, Among.ThisHost: inside}
        axes = on_two_levels if len(grid) > 1 else {Among.AllRanks: inside}
        # NCCL splits a communicator only while that has no work in flight.
        torch.cuda.synchronize(self.device)
        ranks, options = torch.tensor(grid, device="cpu").squeeze(0), axes.values()
        mesh = DeviceMesh("cuda", ranks, backend_override=tuple((None, each) for each in options))
        return {
            among: (group, {r: n for n, r in enumerate(dist.get_process_group_ranks(group))})
            for among, group in zip(axes, mesh.get_all_groups(), strict=True)
        }

    def _on_side(self) -> AbstractContextManager[object]:
        """Puts the side stream after all that is on the current one, and makes it current."""
        if (side := self.side) is None:
            return nullcontext()
        # These calls go straight to C++; those of torch.cuda would double the hook's host time.
        guard = torch.Stream(side.stream_id, side.device_index, side.device_type)
        guard.wait_stream(torch.accelerator.current_stream(side.device_index))
        return guard
