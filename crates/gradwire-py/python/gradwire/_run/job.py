"""One rank under `gradwire run`, from `init_process_group` until the group or the process ends."""

import contextlib
import functools
import itertools
import json
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..torch import _private_torch as private
from ..torch._broadcasts import equal_on_all_ranks
from ..torch._channel import crossings, leftovers
from ..torch._channel.crossings import Tally
from ..torch._channel.progress import Progress
from ..torch._channel.replays import Replays
from ..torch._channel.report import report
from ..torch._channel.sample import Gauge
from . import models

PATIENCE = 30
"""The seconds after which a rank says that it waits for another."""
PATIENCE_AT_THE_END = 10
WORTH_A_REPORT = 10**6
"""Where nothing was compressed, fewer bytes between hosts get no report."""
NO_MODEL = (
    "no model under DistributedDataParallel or fully_shard ran a step. FSDP1, DeepSpeed, Megatron "
    "and DDP's python_reducer use collectives that gradwire cannot replace"
)


class Served(NamedTuple):
    """What the report needs of a model's channel. It keeps no parameter alive."""

    gauges: Mapping[Hashable, Gauge]
    notes: Mapping[str, str]
    optimizers: Mapping[str, None]
    captured: Sequence[Replays]

    def steps(self) -> int:
        """No gauge sees the steps that a CUDA graph replays."""
        seen = (each.step + 1 for each in self.gauges.values() if not each.holds_weights)
        return max(seen, default=0) + sum(each.added_to(Progress(0)).step for each in self.captured)


class Job:
    def __init__(self, codec: str | None) -> None:
        self.codec, self.number = codec, next(_numbers)
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.began, self.tally = time.time_ns(), crossings.tally()
        self.served: list[Served] = []
        self.reasons: dict[str, None] = {}
        """Why models were left alone."""
        self.obstacle = _obstacle()
        if not self.obstacle:
            crossings.tell_host()

    def say(self, text: str) -> None:
        """One rank of each host speaks."""
        if self.rank == 0 or os.environ.get("LOCAL_RANK") == "0":
            _print(text)

    def hosts_of(self, group: dist.ProcessGroup) -> int:
        """The number of the group's hosts. A rank that lacks `gradwire run` would take our
        messages for PyTorch's, so none is sent until all ranks have told their host."""
        ranks, store = dist.get_process_group_ranks(group), crossings.job_store()
        keys = [f"host of {rank}" for rank in ranks]
        if not _wait(store, keys, PATIENCE):
            late = min({*ranks} - {*crossings.hosts_of(ranks)}, default=ranks[0])
            _print(f"rank {self.rank} waits for rank {late}; start every host with gradwire run")
            store.wait(keys)
        return len({*crossings.hosts_of(ranks).values()})

    def adopt(self, model: models.Model) -> None:
        leave = functools.partial(self._leave, model.name)
        if reason := self.obstacle or model.obstacle():
            return leave(reason)
        group = model.group()
        hosts = self.hosts_of(group) if group else 1
        if not group or group.size() == 1:
            return leave("it has no replica or shard on another rank")
        if hosts == 1 and group.size() < self.ranks and not self.codec:
            return leave("the ranks that share its gradients are all on one host")
        channel = model.compress(self.codec, functools.partial(leave, models.HOOKED))
        optimizers = channel.choices.chosen_for
        self.served.append(Served(channel.gauges, channel.notes, optimizers, channel.captured))
        self.say(
            f"compressing {model.name} ({model.layout}, {model.trained:,} trained parameters) "
            f"between {group.size()} ranks on {hosts} host{'s' * (hosts > 1)}"
            + f", with {self.codec}"
            * bool(self.codec)
        )

    def _leave(self, name: str, reason: str) -> None:
        self.reasons[reason] = None
        self.say(f"leaving {name} alone: {reason}")

    def end(self) -> None:
        gauges = [gauge for each in self.served for gauge in each.gauges.values()]
        if not gauges:
            otherwise = "no backward pass ran" if self.served else NO_MODEL
            self.say(f"compressed nothing: {self.obstacle or '; '.join(self.reasons) or otherwise}")
        if self.obstacle:
            return
        # The store is gone if the rank that holds it has ended first.
        with contextlib.suppress(dist.DistError):
            tallies = self._tallies()
            if self.rank == 0 and (
                gauges or sum(each.carried for each in tallies) > WORTH_A_REPORT
            ):
                self._report(gauges, tallies)

    def _tallies(self) -> list[Tally]:
        """Gives the first rank all that arrive in time. A collective would hang if one had died."""
        store, own = crossings.job_store(), crossings.tally().since(self.tally)
        keys = [f"tally {self.number} of {rank}" for rank in range(self.ranks)]
        store.set(keys[self.rank], json.dumps(own))
        if self.rank:
            return [own]
        has_failed = hasattr(sys, "last_value") or isinstance(sys.exc_info()[1], Exception)
        if not _wait(store, keys, 0 if has_failed else PATIENCE_AT_THE_END):
            keys = [key for key in keys if store.check([key])]
        return [Tally(*json.loads(text)) for text in store.multi_get(keys)]

    def _report(self, gauges: list[Gauge], tallies: list[Tally]) -> None:
        total = functools.reduce(Tally.plus, tallies)
        steps = max((each.steps() for each in self.served), default=0)
        progress = Progress(0, steps, round(total.sent + total.inside), 0, round(total.sent))
        notes = {subject: text for each in self.served for subject, text in each.notes.items()}
        optimizers = [*{name: None for each in self.served for name in each.optimizers}]
        mean = Tally(*(each / len(tallies) for each in total))
        named = functools.partial(leftovers.notes, mean, self.began)
        table = report(progress, gauges, optimizers, notes, total, named)
        counted = "all" if len(tallies) == self.ranks else f"{len(tallies)} of"
        _print(f"the bytes of {counted} {self.ranks} ranks\n{table}")


def _obstacle() -> str | None:
    if dist.get_world_size() == 1:
        return "the job has only one rank"
    backends = {pair.split(":")[-1] for pair in dist.get_backend_config().split(",")}
    if torch.version.hip or not backends & {"gloo", "nccl"}:
        return "gradwire serves only gloo, and NCCL on NVIDIA's GPUs"
    return None


def _wait(store: private.Store, keys: list[str], seconds: float) -> bool:
    """A store's own wait fills the log with warnings when it times out."""
    deadline = time.monotonic() + seconds
    while not (is_there := store.check(keys)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return is_there


def _print(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"gradwire: {text}\n", end="", file=sys.stderr, flush=True)


_numbers = itertools.count()
_job: Job | None = None


def begin(codec: str | None) -> None:
    global _job
    _job = Job(codec)
    if not _job.obstacle:
        _listen()
    # Unlike `atexit`, this also runs in a rank that `multiprocessing` has forked, and not in the
    # children that a rank forks, such as a data loader's.
    multiprocessing.util.Finalize(None, end, exitpriority=0)


def before_destroying(group: dist.ProcessGroup | None) -> None:
    # The counts of the group's sockets go with them.
    crossings.tally()
    if group is None or group is dist.group.WORLD:
        end()


def end() -> None:
    global _job
    job, _job = _job, None
    if job and dist.is_initialized():
        job.end()


@functools.cache
def _listen() -> None:
    def adopt(kind: Callable[[torch.nn.Module], models.Model], module: torch.nn.Module) -> None:
        if _job:
            _job.adopt(kind(module))

    def equal(group: dist.ProcessGroup, tensors: Iterable[torch.Tensor]) -> list[bool]:
        if not _job or _job.obstacle:
            return []
        _job.hosts_of(group)
        return equal_on_all_ranks(group, [*tensors])

    private.spare_first_broadcast(equal)
    private.at_first_forward(
        *(functools.partial(adopt, kind) for kind in (models.Ddp, models.Fsdp))
    )
