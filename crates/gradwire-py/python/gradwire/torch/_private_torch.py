"""Every private name of PyTorch's that the package uses. Tested with PyTorch 2.11 and 2.16."""

from typing import Any

import torch
import torch.distributed as dist


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def nccl_options_like(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Options for a new NCCL group, which has the timeout of `group`."""
    backend: Any = group._get_backend(device)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = backend.options._timeout
    return options
