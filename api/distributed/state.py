"""Giving all ranks the state that one of them has loaded or set."""

from typing import Any, cast

import numpy as np

from oarlock.distributed.collectives import as_source, broadcast_object_list
from oarlock.distributed.environment import get_rank, get_world_size
from oarlock.executor.planner.names import require_program
from oarlock.executor.runtime.scope import global_scope
from oarlock.graph.builder import default_main_program
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.places import HOST
from oarlock.graph.program import Program
from oarlock.kernels.aligned_memory import on_cache_line
from oarlock.kernels.collectives.transport import transport_of
from oarlock.kernels.pool import POOL
from oarlock.optimizer.scheduler import LRScheduler
from oarlock.saving import saved_state

__all__ = ["broadcast_state"]


def broadcast_state(program: Program | None = None, src: int = 0) -> None:
    """Like `static.save` on rank `src` and `static.load` on the others, with no file. All must call it."""
    program = default_main_program() if program is None else require_program(program)
    source = as_source(src)
    if get_world_size() == 1:
        return
    variables, arrays = saved_state.state_of(program), {}
    contents: list[Any] = []
    if get_rank() == source:
        arrays = saved_state.held_arrays(variables, saved_state.needing_values(program))
        if program.global_block().has_var(RANDOM_STATE):
            arrays[RANDOM_STATE] = np.array(global_scope().random_counter(), np.int64)
        schedules = {name: cast(LRScheduler, each).state_dict() for name, each in program.schedules.items()}
        contents = [{name: (each.shape, each.dtype) for name, each in arrays.items()}, schedules]
    broadcast_object_list(contents, source)
    metas, schedules = contents
    given = [arrays[name] if arrays else np.empty(*meta) for name, meta in metas.items()]
    received = transport_of(POOL.get(HOST)).broadcast(given, source, tuple(metas))
    if get_rank() != source:
        arrays = {name: on_cache_line(each) for name, each in zip(metas, received, strict=True)}
        arrays = saved_state.matching(
            variables, arrays, saved_state.needing_values(program), f"rank {source}"
        )
        saved_state.restore_schedules(program, schedules)
        saved_state.restore_arrays(arrays)
