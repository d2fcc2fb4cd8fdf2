"""Reads this process's place in the job from what torchrun, mpirun or srun has set."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# The variables for the rank, the number of ranks, and the rank inside the host. One launcher may
# run under another, so the innermost comes first.
LAUNCHERS = [
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
]
DEFAULT_PORT = 29500


class Seat(NamedTuple):
    """A process's place in the job."""

    rank: int
    ranks: int
    local_rank: int
    address: str
    """Where the ranks meet, which is rank 0's host."""
    port: int


def find_seat(environment: Mapping[str, str]) -> Seat:
    def number(name: str, default: int = 0) -> int:
        text = environment.get(name, str(default))
        if not text.isdecimal():
            raise ValueError(f"{name} must be a whole number, not {text!r}")
        return int(text)

    names = next((each for each in LAUNCHERS if {*each[:2]} <= environment.keys()), None)
    if names is None or number(names[1]) < 2:
        raise ValueError(
            "probe measures the links between ranks, so start it on two or more, as you start "
            "your job: with `torchrun --no-python`, mpirun or srun"
        )
    rank, ranks = number(names[0]), number(names[1])
    if rank >= ranks:
        raise ValueError(f"{names[0]} is {rank}, but {names[1]} is only {ranks}")
    port = number("MASTER_PORT", DEFAULT_PORT)
    if not 0 < port < 2**16:
        raise ValueError(f"MASTER_PORT must be from 1 to 65535, not {port}")
    # srun may set PMI's rank and size, but it gives the rank inside the host only by its own name.
    local_rank = next((number(each[2]) for each in LAUNCHERS if each[2] in environment), 0)
    return Seat(rank, ranks, local_rank, _meeting_place(environment, ranks), port)


def _meeting_place(environment: Mapping[str, str], ranks: int) -> str:
    if address := environment.get("MASTER_ADDR"):
        return address
    if str(ranks) in map(environment.get, ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")):
        return "127.0.0.1"
    # Under mpirun, Slurm's step holds only MPI's daemons, and may leave out rank 0's host.
    is_srun = environment.get("SLURM_STEP_NUM_TASKS") == str(ranks)
    if is_srun and (hosts := environment.get("SLURM_STEP_NODELIST")):
        # The first host of `node[03-05,9],other` is `node03`.
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]
    raise ValueError(
        "the ranks do not know where to meet; set MASTER_ADDR to rank 0's host on all of them, "
        "as with `mpirun -x MASTER_ADDR=HOST`"
    )
