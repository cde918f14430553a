"""Paddle 2's way to ask for a faster run. The executor compiles every program, so these only check."""

import enum
import os
from collections.abc import Mapping
from typing import Any, ClassVar

from oarlock.arguments import as_sequence
from oarlock.graph.errors import suggest
from oarlock.graph.program import Program

__all__ = ["BuildStrategy", "CompiledProgram", "ExecutionStrategy"]

_SEVERAL_RANKS = "to train on several places or machines, use fleet.distributed_optimizer under mpiexec"


class _Strategy:
    """Named settings with Paddle's defaults. A hint takes any value, and a fixed setting only its default."""

    _hints: ClassVar[Mapping[str, Any]]
    _fixed: ClassVar[Mapping[str, tuple[Any, str]]]

    def __init__(self) -> None:
        vars(self).update(self._hints, **{name: value for name, (value, _) in self._fixed.items()})

    def __getattr__(self, name: str) -> Any:
        known = [*self._hints, *self._fixed]
        raise AttributeError(f"{type(self).__name__} has no setting {name!r}{suggest(name, known)}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self):
            self.__getattr__(name)
        if name in self._fixed and value != self._fixed[name][0]:
            only, reason = self._fixed[name]
            raise NotImplementedError(f"{type(self).__name__}.{name} can only be {only!r}: {reason}")
        vars(self)[name] = value


class BuildStrategy(_Strategy):
    class ReduceStrategy(enum.Enum):
        AllReduce = 0
        Reduce = 1

    class GradientScaleStrategy(enum.Enum):
        CoeffNumDevice = 0
        One = 1
        Customized = 2

    _hints: ClassVar[Mapping[str, Any]] = {
        "allow_cuda_graph_capture": False,
        "build_cinn_pass": False,
        "cache_runtime_context": False,
        "enable_addto": False,
        "enable_auto_fusion": False,
        "enable_backward_optimizer_op_deps": True,
        "enable_inplace": True,
        "enable_sequential_execution": False,
        "fix_op_run_order": False,
        "fuse_adamw": False,
        "fuse_all_optimizer_ops": False,
        "fuse_all_reduce_ops": True,
        "fuse_bn_act_ops": False,
        "fuse_bn_add_act_ops": True,
        "fuse_broadcast_ops": True,
        "fuse_dot_product_attention": False,
        "fuse_elewise_add_act_ops": False,
        "fuse_gemm_epilogue": False,
        "fuse_relu_depthwise_conv": False,
        "fuse_resunit": False,
        "fused_attention": False,
        "fused_feedforward": False,
        "memory_optimize": None,
        "remove_unnecessary_lock": True,
        "sequential_run": False,
        # These act among the places of one process, and there is one.
        "gradient_scale_strategy": GradientScaleStrategy.CoeffNumDevice,
        "nccl_comm_num": 1,
        "reduce_strategy": ReduceStrategy.AllReduce,
        "sync_batch_norm": False,
        "use_hierarchical_allreduce": False,
    }
    _fixed: ClassVar[Mapping[str, tuple[Any, str]]] = {
        "async_mode": (False, _SEVERAL_RANKS),
        "debug_graphviz_path": ("", "draw the graph with static.dump"),
        "is_distribution": (False, _SEVERAL_RANKS),
        "num_trainers": (1, _SEVERAL_RANKS),
        "trainer_id": (0, _SEVERAL_RANKS),
    }

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "gradient_scale_strategy" and value is self.GradientScaleStrategy.Customized:
            raise NotImplementedError("GradientScaleStrategy.Customized is not supported; scale the loss")
        if name == "sync_batch_norm" and value and (ranks := _world_size()) > 1:
            raise NotImplementedError(
                f"sync_batch_norm is not supported, and this job has {ranks} ranks; leave it off, and each "
                "normalises by its own batch"
            )
        super().__setattr__(name, value)


class ExecutionStrategy(_Strategy):
    _hints: ClassVar[Mapping[str, Any]] = {
        "allow_op_delay": False,
        "num_iteration_per_drop_scope": 100,
        "num_threads": 0,
        # The executor's place decides, as it does in Paddle.
        "use_cuda": True,
        "use_experimental_executor": True,
        "use_thread_barrier": False,
    }
    _fixed: ClassVar[Mapping[str, tuple[Any, str]]] = {
        "num_iteration_per_run": (1, "call Executor.run once for each step")
    }


def _world_size() -> int:
    from oarlock.kernels.collectives import membership  # Imported here, since few processes need it.

    return membership.world_size()


def _require_strategy(strategy: object, kind: type, what: str) -> None:
    if strategy is not None and not isinstance(strategy, kind):
        raise TypeError(f"{what} must be a {kind.__name__}, but it is {type(strategy).__name__}")


class CompiledProgram(Program):
    """Another name for a program: it has the same ops, variables and plans, now and after any change."""

    __slots__ = ("_program",)

    def __init__(self, program_or_graph: Program, build_strategy: BuildStrategy | None = None) -> None:
        if not isinstance(program_or_graph, Program):
            raise TypeError(f"CompiledProgram takes a Program, not {type(program_or_graph).__name__}")
        _require_strategy(build_strategy, BuildStrategy, "build_strategy")
        self._program = program_or_graph.global_block().program
        self.__dict__ = vars(self._program)

    def with_data_parallel(
        self,
        loss_name: str | None = None,
        build_strategy: BuildStrategy | None = None,
        exec_strategy: ExecutionStrategy | None = None,
        share_vars_from: Program | None = None,
        places: Any = None,
    ) -> "CompiledProgram":
        """For one place only, where it changes nothing. Programs always share state, through the scope."""
        _require_strategy(build_strategy, BuildStrategy, "build_strategy")
        _require_strategy(exec_strategy, ExecutionStrategy, "exec_strategy")
        _require_strategy(share_vars_from, Program, "share_vars_from")
        if loss_name is not None:
            if not isinstance(loss_name, str):
                raise TypeError(f"loss_name must be a string, as in loss.name, but it is {loss_name!r}")
            self.global_block().var(loss_name)
        count = int(os.environ.get("CPU_NUM", 1)) if places is None else len(as_sequence(places))
        if count != 1:
            source = "the environment variable CPU_NUM asks for" if places is None else "it was given"
            raise NotImplementedError(
                f"with_data_parallel takes one place, but {source} {count}. Ask for one, which uses all of "
                f"the CPU's cores by itself, and feed it the whole batch; or, {_SEVERAL_RANKS}"
            )
        return self
