"""Runs `grad-reduce`'s schedules over a process group. It moves bytes, and knows no algorithm."""

import torch
import torch.distributed as dist

from ..._private_torch import backend_config
from .gloo import GlooLink
from .link import Job, Link, MoverOf, Poll, finished, plain_all_gather
from .nccl import NcclLink
from .route import Route

__all__ = ["Job", "Link", "MoverOf", "Poll", "Route"]
__all__ += ["connect", "finished", "plain_all_gather"]


def connect(group: dist.ProcessGroup | None = None, device: torch.device | None = None) -> Link:
    """The link that suits the group's backend for this device. By default the group is all ranks,
    and the device the CPU, or the current GPU if the group cannot send from the CPU."""
    if (group := group or dist.group.WORLD) is None:
        raise RuntimeError("call torch.distributed.init_process_group first")
    config = backend_config(group)
    backends = dict(pair.split(":") for pair in config.split(","))
    device = device or torch.device("cpu" if "cpu" in backends else torch.cuda.current_device())
    if (backend := backends.get(device.type)) is None:
        raise ValueError(f"the process group ({config}) cannot send tensors on {device}")
    return (GlooLink if backend == "gloo" else NcclLink)(group, device)
