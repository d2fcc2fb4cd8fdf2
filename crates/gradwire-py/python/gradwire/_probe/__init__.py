"""`gradwire probe`: measures a job's links through PyTorch, and predicts each way to train.

The command checks its arguments, and then runs this package on each rank.
"""

from typing import NamedTuple


class Settings(NamedTuple):
    """The command's arguments. Durations are in seconds."""

    parameters: int | None
    step_time: float | None
    device: str
    timeout: float
    json: bool
