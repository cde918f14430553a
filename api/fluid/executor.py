"""The executors, and the scopes that they run in."""

from collections.abc import Mapping
from typing import Any

from oarlock.executor.runtime.executor import Executor
from oarlock.executor.runtime.scope import Scope, global_scope, scope_guard
from oarlock.graph.builder import default_main_program
from oarlock.graph.places import CPUPlace, CUDAPlace
from oarlock.graph.program import Program
from oarlock.static.compiled import BuildStrategy, CompiledProgram, ExecutionStrategy

__all__ = ["Executor", "ParallelExecutor", "global_scope", "scope_guard"]


class ParallelExecutor:
    """An executor that is bound to a program and a scope. It has one place: the CPU, or the first GPU."""

    device_count = 1

    def __init__(
        self,
        use_cuda: bool,
        loss_name: str | None = None,
        main_program: Program | None = None,
        share_vars_from: "ParallelExecutor | None" = None,
        exec_strategy: ExecutionStrategy | None = None,
        build_strategy: BuildStrategy | None = None,
        num_trainers: int = 1,
        trainer_id: int = 0,
        scope: Scope | None = None,
    ) -> None:
        if (num_trainers, trainer_id) != (1, 0):
            raise NotImplementedError(
                "leave num_trainers and trainer_id out; to train in several processes, use "
                "fleet.distributed_optimizer under mpiexec"
            )
        if not isinstance(share_vars_from, ParallelExecutor | None):
            raise TypeError(f"share_vars_from must be a ParallelExecutor, not {share_vars_from!r}")
        program = CompiledProgram(default_main_program() if main_program is None else main_program)
        self._program = program.with_data_parallel(loss_name, build_strategy, exec_strategy)
        self._scope: Scope = share_vars_from._scope if share_vars_from else scope or global_scope()
        self._executor = Executor(CUDAPlace(0) if use_cuda else CPUPlace())

    def run(
        self,
        fetch_list: Any,
        feed: Mapping[str, Any] | None = None,
        feed_dict: Mapping[str, Any] | None = None,
        return_numpy: bool = True,
    ) -> list[Any]:
        """`feed_dict` is an older name of `feed`."""
        fed = feed_dict if feed is None else feed
        return self._executor.run(
            self._program, fed, fetch_list, scope=self._scope, return_numpy=return_numpy
        )
