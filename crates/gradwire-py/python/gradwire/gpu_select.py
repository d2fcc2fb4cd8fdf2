"""Chooses and locks GPUs on a shared machine, in the same queue as the `gpu-select` command.

Select before anything starts CUDA, as `torch.cuda.is_available()` does:

    with gradwire.gpu_select.select(gpus=1, min_free="20GiB", wait=True):
        train(device="cuda:0")
"""

import json
import logging
import math
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from . import _gradwire

__all__ = ["Busy", "Selection", "Unavailable", "cancel", "select", "survey"]

_Gpus = int | str | Iterable[int | str]


class Busy(RuntimeError):
    """Too few GPUs are free, or the wait timed out. The same request may succeed later."""


class Unavailable(RuntimeError):
    """This machine has no driver, or too few GPUs that could ever serve the request."""


@dataclass(frozen=True)
class _Request:
    count: int | None
    memory: str | None
    min_free: str | None
    idle: bool
    only: list[list[str]]
    exclude: list[str]
    seconds: float
    label: str


class Selection:
    """GPUs that this process has locked and is confined to. `select` makes it.

    The locks last until `release`, the end of a `with` block or the end of the process, whether
    or not this object is kept.
    """

    def __init__(self, locks: _gradwire.GpuLocks) -> None:
        self._locks = locks
        self._replaced = {name: os.environ.get(name) for name, _ in locks.environment}
        os.environ.update(locks.environment)

    @property
    def uuids(self) -> list[str]:
        """The GPUs, best first."""
        return self._locks.uuids

    @property
    def reason(self) -> str:
        """One line on why these were chosen."""
        return self._locks.reason

    def release(self) -> None:
        """Unlocks the GPUs and restores the environment. It frees none of their memory."""
        global _held
        self._locks.release()
        while self._replaced:
            name, value = self._replaced.popitem()
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if _held and _held[0] is self:
            _held = None

    def __enter__(self) -> "Selection":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<Selection: {self.reason}>"


# The selection of this process, with the arguments that made it.
_held: tuple[Selection, tuple[_Request, bool]] | None = None


def select(
    gpus: int | Literal["all"] = 1,
    *,
    memory: int | str | None = None,
    min_free: int | str | None = None,
    idle: bool = False,
    only: _Gpus | None = None,
    exclude: _Gpus = (),
    wait: bool = False,
    timeout: float | None = None,
    export: Literal["uuid", "index"] | None = None,
    label: str | None = None,
) -> Selection:
    """Locks the best free GPUs, and confines this process to them with `CUDA_VISIBLE_DEVICES`.

    The arguments are the options of `gpu-select run`. A size is a number of bytes or text such as
    "20GiB", and `timeout` is in seconds. A wait lets other threads run, and ends on Ctrl-C.
    A process has one selection at a time. The same call again, as in a notebook, returns it.

    Raises `Busy`, `Unavailable`, `ValueError` for a mistake in the arguments, and `RuntimeError` if
    CUDA has already started with more GPUs than were asked for, so that a choice would be ignored.
    """
    global _held
    if gpus != "all" and not (isinstance(gpus, int) and gpus > 0):
        raise ValueError(f"gpus is {gpus!r}: give a number from 1 up, or 'all'")
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout is {timeout!r}: give a number of seconds from 0 up")
    request = _Request(
        count=None if gpus == "all" else gpus,
        memory=None if memory is None else str(memory),
        min_free=None if min_free is None else str(min_free),
        idle=idle,
        only=[] if only is None else [_names(only)],
        exclude=_names(exclude),
        seconds=timeout if timeout is not None else math.inf if wait else 0.0,
        label=label or f"python {_script_name()}".strip(),
    )
    arguments = (request, _exports_indices(export))
    if _held is None:
        _held = (Selection(_lock_in_time(*arguments)), arguments)
    elif _held[1] != arguments:
        raise RuntimeError(
            "this process already has a selection: release() it first. "
            "The call that made it returns it again"
        )
    return _held[0]


def survey() -> dict[str, Any]:
    """The GPUs, their holders and shares, and the queue, as in `gpu-select list --json`."""
    listed: dict[str, Any] = json.loads(_gradwire.survey_gpus())
    return listed


def cancel(pid: int) -> None:
    """Ends a waiting process of this user, as `gpu-select cancel` does."""
    _gradwire.cancel_waiter(pid)


def _lock_in_time(request: _Request, by_index: bool) -> _gradwire.GpuLocks:
    """CUDA reads `CUDA_VISIBLE_DEVICES` only when it starts. After that, the only selection that
    can take effect is one of exactly the GPUs that it sees."""
    started = _gradwire.started_gpus()
    if started is not None:
        if request.count not in (None, len(started)):
            raise RuntimeError(
                f"CUDA has already started in this process, with {len(started)} GPU(s), so the "
                "choice comes too late: select before the first use of CUDA, which includes "
                "torch.cuda.is_available(), or start the program with `gpu-select run`"
            )
        request = replace(request, count=len(started), only=[*request.only, started])

    def waiting(shortage: str) -> None:
        logging.getLogger(__name__).warning("waiting: %s", shortage)

    locks = _gradwire.GpuLocks(request, by_index, waiting)
    started = _gradwire.started_gpus()
    if started is not None and set(started) != set(locks.uuids):
        locks.release()
        raise RuntimeError(
            "CUDA started during the selection, so the choice comes too late. Selecting starts it "
            "where NVML is missing, under MIG, and to number unlike GPUs without "
            "CUDA_DEVICE_ORDER=PCI_BUS_ID. Start the program with `gpu-select run`"
        )
    return locks


def _names(gpus: _Gpus) -> list[str]:
    return str(gpus).split(",") if isinstance(gpus, int | str) else [str(gpu) for gpu in gpus]


def _exports_indices(export: str | None) -> bool:
    source = "export" if export else "GPU_SELECT_EXPORT"
    name = export or os.environ.get(source) or "uuid"
    if name.strip().lower() not in ("uuid", "index"):
        raise ValueError(f"{source} is {name!r}: give uuid or index")
    return name.strip().lower() == "index"


def _script_name() -> str:
    script = sys.argv[0] if sys.argv else ""
    return os.path.basename(script) if os.path.isfile(script) else ""
