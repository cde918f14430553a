"""What a launcher such as mpiexec has told this process. Reading that needs no MPI."""

import functools
import os
from collections.abc import Mapping
from typing import NamedTuple

# The variables for the rank, the number of ranks, and the rank on this host. Slurm comes last, since it
# also starts the daemons of the other launchers.
_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
# These show a launcher that leaves the numbers to MPI.
_OTHER_SIGNS = ("PMI_RANK", "PMI_PORT", "PMIX_RANK")


class Launch(NamedTuple):
    rank: int
    size: int
    local_rank: int | None


def read_launch(environment: Mapping[str, str]) -> Launch | None:
    """The rank and the job's size from the launcher's variables, or None if only MPI can tell."""
    for rank, size, local_rank in _VARIABLES:
        if rank in environment and size in environment:
            local = int(environment[local_rank]) if local_rank in environment else None
            return Launch(int(environment[rank]), int(environment[size]), local)
    if any(name in environment for name in _OTHER_SIGNS):
        return None
    if environment.get("PADDLE_TRAINERS_NUM", "1") != "1":
        raise RuntimeError(
            "this process was started by Paddle's launcher, which Oarlock's ranks cannot find each other "
            f"through; use mpiexec -n {environment['PADDLE_TRAINERS_NUM']}"
        )
    return Launch(0, 1, 0)


@functools.cache
def launch() -> Launch | None:
    return read_launch(os.environ)


def has_process_manager() -> bool:
    """Whether MPI could find the other ranks. Slurm also starts tasks that know nothing of each other."""
    return any(name in os.environ for name in _OTHER_SIGNS)
