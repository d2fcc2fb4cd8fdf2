"""The trainer's side."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from ... import _lossless
from ..._arrays import dtype_name, whole_number
from ..._lossless import Bytes, bytes_of, checksum
from .._channel.transport import connect
from . import folder as files
from . import tensors
from .update import DTYPES, Part, Portion, write


class WeightSender:
    """Turns a model's weights into updates: the whole model first, and then only its changes.

        sender = gradwire.torch.WeightSender(model, dtype=torch.bfloat16)
        for batch in batches:
            train(batch)
            sender.publish("updates")  # or send(group), or send `update()` in your own way

    A step of fine-tuning changes few weights, by few units of their last place, and a weight's
    exponent tells how likely that is. The sender keeps its last update's weights in host memory.

    Args:
        model: A plain model, or one under DDP or FSDP2. With a sharded model every rank makes a
            sender and calls it, and each sends only its own shard. Otherwise one rank does.
        dtype: The type in which floats of 16 bits or more are sent. By default, their own.
        process_group: The ranks that hold a sharded model. By default all ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        dtype: torch.dtype | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
        self._model, self._dtype, self._trainers = model, dtype, None
        if any(map(tensors.is_sharded, tensors.named(model).values())):
            self._trainers = connect(process_group)
        self._place = (self._trainers.rank, self._trainers.ranks) if self._trainers else (0, 1)
        self._sent: dict[str, tuple[Portion, Bytes]] = {}
        self._number = 0
        self._published: tuple[Path, int, int] | None = None
        """The folder, the last number that was written there, and that of its last whole model."""

    def update(self, whole: bool = False) -> bytearray:
        """This rank's part of the next update. With `whole`, that needs no earlier one."""
        portions, sent = [], {}
        for portion, values in self._portions():
            before, base = self._sent.get(portion.names[0], (None, None))
            if whole or before is None or before[:4] != portion[:4]:
                before = base = None
            packed = _lossless.encode(portion.dtype, values, base)
            portions.append(portion._replace(base=before and before.checksum, packed=packed))
            sent[portion.names[0]] = portion, values
        self._sent, self._number = sent, self._number + 1
        return write(Part(self._number, *self._place, portions))

    def publish(self, folder: str | os.PathLike[str], whole_every: int = 50) -> None:
        """Writes the next update into a folder, for `WeightReceiver.catch_up`.

        Once in `whole_every` updates it also writes the whole model, for workers that start late,
        and deletes its own files from before the last but one of those.
        """
        path, every = Path(folder), whole_number(whole_every, "whole_every")
        path.mkdir(parents=True, exist_ok=True)
        if self._published and self._published[:2] == (path, self._number):
            last_whole = self._published[2]
            files.write(path, self._number + 1, files.CHANGES, *self._place, self.update())
        else:
            # A trainer that was started again goes on from the folder's last number.
            own = max(self._number, files.last_number(path))
            self._number = max(self._trainers.gather_json(own)) if self._trainers else own
            self._sent, last_whole = (
                {p.names[0]: (p, values) for p, values in self._portions()},
                None,
            )
            self._number += 1
        if last_whole is None or self._number - last_whole >= every:
            portions = [
                portion._replace(packed=_lossless.encode(portion.dtype, values, None))
                for portion, values in self._sent.values()
            ]
            update, last_whole = write(Part(self._number, *self._place, portions)), self._number
            files.write(path, self._number, files.WHOLE, *self._place, update)
            files.clear(path)
        self._published = path, self._number, last_whole

    def send(self, group: dist.ProcessGroup | None = None) -> None:
        """Sends the next update to the ranks of `group` that call `WeightReceiver.receive`.

        Every rank of the group must make one of the two calls. If a worker lacks the last update,
        as after an error, this one has the whole model.
        """
        link = connect(group)
        # Each worker tells the number of its last update.
        workers = {rank: n for rank, n in enumerate(link.gather_json(None)) if n is not None}
        update = self.update(whole=any(number != self._number for number in workers.values()))
        link.gather_json(len(update))
        data = torch.frombuffer(update, dtype=torch.uint8)
        link.swap([data if peer in workers else None for peer in range(link.ranks)], [])

    def _portions(self) -> Iterable[tuple[Portion, Bytes]]:
        names = defaultdict(list)
        for name, tensor in tensors.named(self._model).items():
            names[tensor].append(name)
        for tensor, tied in names.items():
            whole = (tensor, None) if self._place[0] == 0 else None
            if own := tensors.own_box(tensor) if tensors.is_sharded(tensor) else whole:
                is_cast = self._dtype and tensor.is_floating_point() and tensor.itemsize > 1
                dtype = self._dtype if is_cast else tensor.dtype
                if dtype_name(dtype) not in DTYPES:
                    raise TypeError(f"cannot send {tied[0]}, which holds {dtype}")
                values = bytes_of(own[0].detach().to(dtype).to("cpu", copy=True))
                fields = dtype_name(dtype), list(tensor.shape), own[1]
                yield Portion(tied, *fields, None, checksum(values), b""), values
