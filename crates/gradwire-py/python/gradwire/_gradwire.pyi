from collections.abc import Callable, Sequence
from typing import ClassVar, TypeAlias, final

__all__ = [
    "VERSION",
    "Among",
    "Codings",
    "Exchange",
    "Finish",
    "GpuLocks",
    "Layout",
    "Pace",
    "Pattern",
    "Processor",
    "Recipe",
    "Schedule",
    "Transfer",
    "Vote",
    "bundle",
    "cancel_waiter",
    "checksum",
    "codec_name",
    "decode_lossless",
    "encode_lossless",
    "host_memory",
    "lossless_sizes",
    "plan_lossless",
    "started_gpus",
    "survey_gpus",
    "travel",
    "write_lossless",
]

from .torch._channel.call import Entry as _Entry
from .torch._channel.call import Policy as _Policy

_Extent: TypeAlias = tuple[int, int]
_Place: TypeAlias = tuple[Processor, int]
_When: TypeAlias = tuple[int, int]
_Ends: TypeAlias = tuple[int, int]

VERSION: str

def codec_name(name: str) -> str: ...
def checksum(bytes: _Extent) -> int: ...
def encode_lossless(place: _Place, dtype: str, values: _Extent, base: _Extent | None) -> bytes: ...
def decode_lossless(
    place: _Place,
    dtype: str,
    packed: _Extent,
    values: _Extent,
    has_base: bool,
    refused: _Extent | None,
) -> None: ...
def lossless_sizes(dtype: str, bytes: int) -> tuple[int, int]: ...
def plan_lossless(
    place: _Place, dtype: str, values: _Extent, base: _Extent | None, plan: _Extent
) -> None: ...
def write_lossless(
    place: _Place, dtype: str, values: _Extent, base: _Extent | None, plan: _Extent, packed: _Extent
) -> None: ...
def host_memory() -> tuple[int, int]: ...
def travel(policy: _Policy, entry: _Entry) -> tuple[str, str, bool]: ...
def bundle(
    policy: _Policy, entries: Sequence[_Entry]
) -> list[tuple[list[int], int, list[tuple[int, int]]]]: ...

@final
class Processor:
    @staticmethod
    def cpu(threads: int) -> Processor: ...
    @staticmethod
    def cuda(index: int) -> Processor: ...

@final
class Layout:
    def __new__(cls, codec: str, dtype: str, shape: Sequence[int]) -> Layout: ...
    @property
    def packed_bytes(self) -> int: ...
    def carries(self, codec: str, largest: float) -> bool: ...
    def largest(self, place: _Place, values: _Extent) -> float: ...
    def encode(
        self, place: _Place, seed: int, values: _Extent, residual: _Extent | None, packed: _Extent
    ) -> None: ...
    def decode(self, place: _Place, seed: int, packed: _Extent, values: _Extent) -> None: ...

@final
class Recipe:
    def __new__(
        cls,
        policy: _Policy,
        dtype: str,
        entries: Sequence[_Entry],
        collective: str,
        sums: bool,
        flat: bool,
        root: int = 0,
    ) -> Recipe: ...
    @property
    def has_error_feedback(self) -> bool: ...
    @property
    def column_bytes(self) -> tuple[int, int]: ...
    def scale_columns(
        self, place: _Place, values: _Extent, levels: _Extent, table: _Extent
    ) -> None: ...
    def stretch(self, start: int, end: int, table: _Extent | None) -> tuple[Layout, int]: ...

@final
class Pace:
    def __new__(
        cls,
        depth: int,
        *,
        message_len: int | None = None,
        chunk_len: int | None = None,
        overlap_len: int | None = None,
        least_message_len: int | None = None,
    ) -> Pace: ...

@final
class Vote:
    def __new__(
        cls, recipe: Recipe, pace: Pace, when: _When, facts: Sequence[tuple[str, int]]
    ) -> Vote: ...
    @property
    def message(self) -> bytes: ...
    def count(self, gathered: bytes) -> list[int]: ...

@final
class Schedule:
    def __new__(cls, recipe: Recipe, pace: Pace, hosts: Sequence[int], rank: int) -> Schedule: ...
    @property
    def scratch_bytes(self) -> int: ...
    @property
    def traffic(self) -> tuple[int, int]: ...
    @property
    def stripe(self) -> _Ends: ...
    @property
    def residuals(self) -> list[list[_Ends]]: ...
    @property
    def team(self) -> int: ...
    @property
    def arrangement(self) -> int: ...
    def relays(self) -> tuple[list[int], list[int]]: ...
    def grid(self) -> list[list[int]] | None: ...
    def steps(self) -> list[Codings | Exchange | Finish]: ...

@final
class Codings:
    @property
    def kind(self) -> str: ...
    def run(self, place: _Place, when: _When, memory: Sequence[_Extent]) -> None: ...

@final
class Exchange:
    @property
    def transfers(self) -> list[Transfer]: ...
    @property
    def sent(self) -> list[_Ends]: ...
    @property
    def received(self) -> list[_Ends]: ...

@final
class Finish: ...

@final
class Among:
    AllRanks: ClassVar[Among]
    ThisHost: ClassVar[Among]
    Hosts: ClassVar[Among]

@final
class Pattern:
    AllToAll: ClassVar[Pattern]
    AllGather: ClassVar[Pattern]

@final
class Transfer:
    @property
    def among(self) -> Among: ...
    @property
    def sends(self) -> list[tuple[int, _Ends]]: ...
    @property
    def receives(self) -> list[tuple[int, _Ends]]: ...
    @property
    def collective(self) -> tuple[Pattern, _Ends, _Ends] | None: ...

@final
class GpuLocks:
    def __new__(
        cls, request: object, by_index: bool, waiting: Callable[[str], None]
    ) -> GpuLocks: ...
    @property
    def uuids(self) -> list[str]: ...
    @property
    def reason(self) -> str: ...
    @property
    def environment(self) -> list[tuple[str, str]]: ...
    def release(self) -> None: ...

def survey_gpus() -> str: ...
def cancel_waiter(pid: int) -> None: ...
def started_gpus() -> list[str] | None: ...
