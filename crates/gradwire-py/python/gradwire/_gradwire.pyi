from collections.abc import Callable, Sequence
from typing import TypeAlias, final

__all__ = [
    "VERSION",
    "GpuLocks",
    "Layout",
    "Processor",
    "Recipe",
    "Schedule",
    "Vote",
    "cancel_waiter",
    "codec_name",
    "started_gpus",
    "survey_gpus",
]

_Extent: TypeAlias = tuple[int, int]
_Place: TypeAlias = tuple[Processor, int]
_When: TypeAlias = tuple[int, int]
_Ends: TypeAlias = tuple[int, int]
_Messages: TypeAlias = list[tuple[int, int, int]]
_Transfer: TypeAlias = tuple[_Messages, _Messages, tuple[str, _Ends, _Ends] | None]

VERSION: str

def codec_name(name: str) -> str: ...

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
    def encode(
        self, place: _Place, seed: int, values: _Extent, residual: _Extent | None, packed: _Extent
    ) -> None: ...
    def decode(self, place: _Place, seed: int, packed: _Extent, values: _Extent) -> None: ...

@final
class Recipe:
    def __new__(
        cls,
        options: tuple[str, str | None, int, bool | None, bool],
        dtype: str,
        entries: Sequence[tuple[Sequence[int], int, str | None, bool | None]],
        collective: str,
        sums: bool,
        flat: bool,
    ) -> Recipe: ...
    @property
    def has_error_feedback(self) -> bool: ...
    def stretch(self, start: int, end: int) -> tuple[Layout, int]: ...
    def vote(self, when: _When, facts: Sequence[tuple[str, int]]) -> Vote: ...

@final
class Vote:
    @property
    def message(self) -> bytes: ...
    def count(self, gathered: bytes) -> list[int]: ...

@final
class Schedule:
    def __new__(
        cls, recipe: Recipe, hosts: Sequence[int], rank: int, pace: tuple[int, int, int]
    ) -> Schedule: ...
    @property
    def scratch_bytes(self) -> int: ...
    @property
    def traffic(self) -> tuple[int, int]: ...
    @property
    def residuals(self) -> list[list[_Ends]]: ...
    @property
    def team(self) -> int: ...
    def steps(
        self,
    ) -> list[tuple[str, _Ends] | tuple[list[_Transfer], list[_Ends], list[_Ends]] | tuple[()]]: ...
    def code(self, steps: _Ends, place: _Place, when: _When, memory: Sequence[_Extent]) -> None: ...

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
