"""Starting fleet, and what a script asks of it between steps."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oarlock import static
from oarlock.arguments import Array, refuse
from oarlock.distributed.collectives import all_gather_object, barrier
from oarlock.distributed.environment import get_rank, get_world_size, init_parallel_env
from oarlock.distributed.fleet.strategy import DistributedStrategy, require_strategy
from oarlock.executor.planner.names import require_program
from oarlock.graph.dtypes import FLOAT32, HALVES, NUMBERS
from oarlock.graph.places import HOST
from oarlock.graph.program import Variable
from oarlock.kernels.collectives import membership
from oarlock.kernels.collectives.transport import transport_of
from oarlock.kernels.pool import POOL
from oarlock.saving.checkpoints import write_checkpoint
from oarlock.saving.finding import FLEET_MODEL, FLEET_STATE
from oarlock.saving.own_models import write_model

__all__ = [
    "PaddleCloudRoleMaker",
    "UtilBase",
    "barrier_worker",
    "init",
    "is_first_worker",
    "is_server",
    "is_worker",
    "local_rank",
    "save_inference_model",
    "save_persistables",
    "util",
    "worker_index",
    "worker_num",
]

_strategy: DistributedStrategy | None = None


class PaddleCloudRoleMaker:
    """Only carries `is_collective` to `init`, since the launcher says who is who."""

    def __init__(self, is_collective: bool = False, **kwargs: Any) -> None:
        refuse("PaddleCloudRoleMaker", **kwargs)
        self.is_collective = is_collective


def init(
    role_maker: PaddleCloudRoleMaker | None = None,
    is_collective: bool = False,
    strategy: DistributedStrategy | None = None,
    log_level: int | str = "INFO",
) -> None:
    """Joins the other ranks. `log_level` changes nothing, as nothing is logged."""
    global _strategy
    if not isinstance(role_maker, PaddleCloudRoleMaker | None):
        raise TypeError(f"role_maker must be a fleet.PaddleCloudRoleMaker, not {type(role_maker).__name__}")
    if not (is_collective if role_maker is None else role_maker.is_collective):
        raise NotImplementedError(
            "without is_collective=True, fleet is for parameter-server training, which Oarlock leaves out"
        )
    require_strategy(strategy)
    init_parallel_env()
    _strategy = DistributedStrategy() if strategy is None else strategy


def default_strategy() -> DistributedStrategy:
    if _strategy is None:
        raise RuntimeError("call fleet.init(is_collective=True) first")
    return _strategy


def worker_index() -> int:
    return get_rank()


def worker_num() -> int:
    return get_world_size()


def local_rank() -> int:
    """The rank among those on this host."""
    return membership.local_rank()


def is_first_worker() -> bool:
    return get_rank() == 0


def is_worker() -> bool:
    return True


def is_server() -> bool:
    return False


def barrier_worker() -> None:
    barrier()


def save_persistables(
    executor: static.Executor, dirname: str, main_program: static.Program | None = None, mode: int = 0
) -> None:
    """On rank 0, `static.save` to `<dirname>/persistables`. The other ranks neither write nor wait."""
    refuse("save_persistables", mode=mode or None)
    if is_first_worker():
        program = static.default_main_program() if main_program is None else require_program(main_program)
        write_checkpoint(program, Path(dirname, FLEET_STATE), dirname)


def save_inference_model(
    executor: static.Executor,
    dirname: str,
    feeded_var_names: Sequence[str],
    target_vars: Sequence[Variable],
    main_program: static.Program | None = None,
    export_for_deployment: bool = True,
    mode: int = 0,
) -> None:
    """On rank 0, `static.save_inference_model` to `<dirname>/model`. The others neither write nor wait."""
    refuse("save_inference_model", mode=mode or None, export_for_deployment=not export_for_deployment)
    if is_first_worker():
        program = static.default_main_program() if main_program is None else main_program
        feeds = [program.global_block().var(name) for name in feeded_var_names]
        write_model(Path(dirname, FLEET_MODEL), feeds, target_vars, program, dirname)


def _require_workers(comm_world: str) -> None:
    if comm_world not in ("worker", "all"):
        raise ValueError(f"comm_world must be 'worker' or 'all', as there are no servers, not {comm_world!r}")


class UtilBase:
    """Collectives on NumPy arrays and Python values. They happen at once, and all ranks must call them."""

    def all_reduce(self, input: Any, mode: str = "sum", comm_world: str = "worker") -> Array:
        _require_workers(comm_world)
        if mode not in ("sum", "min", "max"):
            raise ValueError(f"mode must be 'sum', 'min' or 'max', but it is {mode!r}")
        if isinstance(input, Variable) or (array := np.array(input, order="C")).dtype not in NUMBERS:
            raise TypeError(f"util.all_reduce takes numbers or an array of them, not {input!r}")
        if get_world_size() == 1:
            return array
        wide = array.astype(FLOAT32) if array.dtype in HALVES else array
        return np.asarray(transport_of(POOL.get(HOST)).all_reduce(wide, mode, ("an array",)), array.dtype)

    def all_gather(self, input: Any, comm_world: str = "worker") -> list[Any]:
        _require_workers(comm_world)
        gathered: list[Any] = []
        all_gather_object(gathered, input)
        return gathered

    def barrier(self, comm_world: str = "worker") -> None:
        _require_workers(comm_world)
        barrier()


util = UtilBase()
