"""Which rank this process is, and joining the others."""

import os

from oarlock.arguments import refuse
from oarlock.kernels.collectives import membership
from oarlock.kernels.collectives.watchdog import timeout_milliseconds

__all__ = ["ParallelEnv", "get_rank", "get_world_size", "init_parallel_env", "is_initialized"]

_is_initialized = False


def require_whole_job(function: str, group: object) -> None:
    refuse(function, "every collective is among all ranks", group=group)


def get_rank(group: None = None) -> int:
    require_whole_job("get_rank", group)
    return membership.rank()


def get_world_size(group: None = None) -> int:
    require_whole_job("get_world_size", group)
    return membership.world_size()


def init_parallel_env(nccl_config: None = None) -> None:
    """Returns once all ranks have called it. A process that is alone does not touch MPI."""
    global _is_initialized
    refuse("init_parallel_env", "set NCCL's environment variables", nccl_config=nccl_config)
    if membership.world_size() > 1:
        membership.current_job()
        # Paddle's launcher sets these, and scripts choose their place and their share of the data by them.
        os.environ.update(PADDLE_TRAINER_ID=str(get_rank()), PADDLE_TRAINERS_NUM=str(get_world_size()))
        os.environ.setdefault("FLAGS_selected_gpus", str(ParallelEnv().device_id))
    _is_initialized = True


def is_initialized() -> bool:
    return _is_initialized


class ParallelEnv:
    @property
    def rank(self) -> int:
        return get_rank()

    @property
    def world_size(self) -> int:
        return get_world_size()

    @property
    def device_id(self) -> int:
        """The rank on this host, or 0 if the launcher shows each rank only a GPU of its own."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return membership.local_rank() % len(visible.split(",")) if visible else membership.local_rank()

    @property
    def pg_timeout(self) -> int:
        """How many milliseconds a collective may wait: `PADDLE_PG_TIMEOUT`. The default of 0 is for ever."""
        return timeout_milliseconds()

    # Paddle's older names. Its `local_rank` is the rank in the whole job.
    local_rank, nranks, dev_id = rank, world_size, device_id
