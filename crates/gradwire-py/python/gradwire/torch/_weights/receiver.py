"""A worker's side."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ... import _lossless
from ..._arrays import whole_number
from ..._lossless import bytes_of, checksum
from .._channel.transport import connect
from . import folder as files
from . import tensors
from .update import DTYPES, Portion, read

Update = bytes | bytearray | memoryview


class WeightReceiver:
    """Applies a `WeightSender`'s updates. A wrong or damaged one changes nothing.

        receiver = gradwire.torch.WeightReceiver(model)
        receiver.catch_up("updates")  # or receive(group), or apply(update)

    Each call returns the tensors that it changed, as pairs of a name and a tensor. That is what
    the `load_weights` of vLLM's and SGLang's models takes.

    Args:
        model: A plain model with the sender's names and shapes, which is changed in place. Without
            one, the receiver keeps the weights itself, in host memory.
        limit: An update whose tensors have more bytes is refused before anything is allocated.
    """

    def __init__(self, model: nn.Module | None = None, limit: int = 2**38) -> None:
        self._model, self._limit = model, whole_number(limit, "limit")
        self._kept: dict[str, Tensor] = {}
        self._caught_up: dict[str, Tensor] = {}
        """What `catch_up` has changed and not yet returned, as it has not if it raised."""
        self.number = 0
        """The number of the last update that was applied, counted from 1."""
        self._targets()

    def apply(self, update: Update | Iterable[Update]) -> list[tuple[str, Tensor]]:
        """Takes an update, or for a sharded trainer the list of its ranks' parts.

        Raises:
            ValueError: If the update is damaged, lacks a part, is for another model, or changes
                other weights than these, as it does after a missed update.
        """
        given = [update] if isinstance(update, Update) else list(update)
        parts = [read(each) for each in given]
        number, count = parts[0].number if parts else 0, max(len(parts), 1)
        if sorted(part[:3] for part in parts) != [(number, i, count) for i in range(count)]:
            found = [f"part {p.index} of {p.count} of update {p.number}" for p in parts]
            raise ValueError(f"an update needs one part from each rank of the trainer, not {found}")
        by_name: dict[str, list[Portion]] = defaultdict(list)
        for portion in (portion for part in parts for portion in part.portions):
            by_name[portion.names[0]].append(portion)
        old = self._targets()
        self._check(by_name.values(), old)

        # Nothing is written to the model until all of the update has been decoded and checked.
        staged = [(own[0].names, self._decoded(own, old, number)) for own in by_name.values()]
        changed = {name: new for names, new in staged if new is not None for name in names}
        if self._model is None:
            current = old | changed
            self._kept = {name: current[names[0]] for names, _ in staged for name in names}
        else:
            with torch.inference_mode(any(map(torch.is_inference, old.values()))), torch.no_grad():
                changed = {name: old[name].copy_(new) for name, new in changed.items()}
        self.number = number
        return list(changed.items())

    def catch_up(self, folder: str | os.PathLike[str]) -> list[tuple[str, Tensor]]:
        """Applies what `WeightSender.publish` has written since the last call, and never waits.

        A worker that is late, or needs updates that are gone, starts from the last whole model.
        """
        updates = files.complete(Path(folder))
        whole = max((key for key in updates if key[1] == files.WHOLE), default=None)
        # A number that is higher than all in the folder is from an earlier run.
        is_astray = all(number < self.number for number, _ in updates)
        while True:
            key: Any = self.number + 1, files.CHANGES
            if whole and (is_astray or (key not in updates and whole[0] > self.number)):
                key, whole = whole, None
            if key not in updates:
                changed, self._caught_up = self._caught_up, {}
                return list(changed.items())
            try:
                self._caught_up.update(self.apply([path.read_bytes() for path in updates[key]]))
            except (FileNotFoundError, ValueError):
                # The weights may have been changed here, or the trainer has cleared this update.
                if whole is None:
                    raise
                is_astray = True

    def receive(self, group: dist.ProcessGroup | None = None) -> list[tuple[str, Tensor]]:
        """Waits for the update of the ranks in `group` that call `WeightSender.send`."""
        link, number, self.number = connect(group), self.number, 0
        link.gather_json(number)
        sizes = [whole_number(size, "a size") for size in link.gather_json(0)]
        # An update is hardly larger than its tensors, and each part has a header.
        if sum(sizes) > 1.01 * self._limit + 2**24 * len(sizes):
            raise ValueError(f"the update has {sum(sizes)} bytes, over the limit of {self._limit}")
        parts = [torch.empty(size, dtype=torch.uint8) for size in sizes]
        link.swap([], parts)
        return self.apply([part.numpy().data for part in parts if len(part)])

    def weights(self) -> dict[str, Tensor]:
        """All the tensors by name, for a loader that needs the unchanged ones too."""
        return dict(self._targets())

    def _targets(self) -> dict[str, Tensor]:
        targets = self._kept if self._model is None else tensors.named(self._model)
        if any(map(tensors.is_sharded, targets.values())):
            raise TypeError(
                "a receiver's model must not be sharded; leave it out, and load what changed"
            )
        return targets

    def _check(self, by_tensor: Iterable[list[Portion]], targets: dict[str, Tensor]) -> None:
        size, names = 0, set()
        for portions in by_tensor:
            tied, dtype, shape = portions[0].names, DTYPES[portions[0].dtype], portions[0].shape
            are_alike = all(each[:3] == portions[0][:3] for each in portions)
            if not are_alike or sum(map(Portion.size, portions)) != math.prod(shape):
                raise ValueError(f"the update's portions of {tied[0]!r} do not make up one tensor")
            size += math.prod(shape) * dtype.itemsize
            names.update(tied)
            for name in [] if self._model is None else targets.keys() & tied:
                if not _holds(own := targets[name], dtype, shape):
                    raise ValueError(
                        f"the update has {name!r} as {dtype} {shape}, which the model's "
                        f"{own.dtype} {list(own.shape)} cannot hold; check the sender's dtype"
                    )
        if self._model is not None and (odd := sorted(names ^ targets.keys())):
            raise ValueError(f"the update is for another model: only one of the two has {odd[:3]}")
        if size > self._limit:
            raise ValueError(
                f"the update's tensors have {size} bytes, over the limit of {self._limit}"
            )

    def _decoded(
        self, portions: list[Portion], old: dict[str, Tensor], number: int
    ) -> Tensor | None:
        """The tensor after the update, in host memory, or None if it stays as it is."""
        name, dtype, shape = portions[0].names[0], DTYPES[portions[0].dtype], portions[0].shape
        before = old.get(name)
        if before is not None and _holds(before, dtype, shape):
            new = before.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        else:
            before, new = None, torch.zeros(shape, dtype=dtype, device="cpu")
        for portion in portions:
            box = new[portion.slices()].contiguous()
            values = bytes_of(box)
            if portion.base is not None and (before is None or checksum(values) != portion.base):
                raise ValueError(
                    f"update {number} changes other weights than those of {name!r} here; the last "
                    f"that was applied is {self.number or 'none'}. Send an update(whole=True)"
                )
            _lossless.decode(portion.dtype, portion.packed, values, portion.base is not None)
            if checksum(values) != portion.checksum:
                raise ValueError(f"the update is damaged: {name!r} does not get its checksum")
            if box.data_ptr() != new[portion.slices()].data_ptr():
                new[portion.slices()] = box
        return None if all(portion.base == portion.checksum for portion in portions) else new


def _holds(tensor: Tensor, dtype: torch.dtype, shape: list[int]) -> bool:
    is_wider = tensor.dtype == torch.float32 and dtype in (torch.bfloat16, torch.float16)
    return list(tensor.shape) == shape and (is_wider or tensor.dtype == dtype)
