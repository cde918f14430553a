"""The options of a session and of a run. Those that could change a result are obeyed or refused."""

import enum
import operator
from dataclasses import dataclass, field
from typing import Any

from oarlock.onnxruntime import errors

__all__ = ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "RunOptions", "SessionOptions"]

# The config entries that tune ONNX Runtime's own threads, memory and rewrites, and so change nothing here.
_IGNORED_SESSION_ENTRIES = frozenset(
    {
        "mlas.enable_gemm_fastmath_arm64_bfloat16",
        "optimization.disable_specified_optimizers",
        "optimization.enable_gelu_approximation",
        "session.disable_aot_function_inlining",
        "session.disable_double_qdq_remover",
        "session.disable_prepacking",
        "session.disable_quant_qdq",
        "session.dynamic_block_base",
        "session.enable_quant_qdq_cleanup",
        "session.force_spinning_stop",
        "session.inter_op.allow_spinning",
        "session.intra_op.allow_spinning",
        "session.intra_op_thread_affinities",
        "session.qdq_matmulnbits_accuracy_level",
        "session.qdqisint8allowed",
        "session.set_denormal_as_zero",
        "session.strict_shape_type_inference",
        "session.use_device_allocator_for_initializers",
        "session.use_env_allocators",
        "session.x64quantprecision",
    }
)
_IGNORED_RUN_ENTRIES = frozenset(
    {"disable_synchronize_execution_providers", "gpu_graph_id", "memory.enable_memory_arena_shrinkage"}
)
_REFUSED_METHODS = {
    "add_active_adapter": "merge the adapter into the model",
    "add_external_initializers": "load the model from a file that lies beside its data",
    "add_external_initializers_from_files_in_memory": "load the model from a file that lies beside its data",
    "add_initializer": "put the value into the model, or make it an input and feed it",
    "register_custom_ops_library": "export the model with standard ops only",
}


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class _Options:
    """The slots make it an error to set an option that does not exist."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def _add_entry(self, key: str, value: str, is_ignored: bool) -> None:
        if not is_ignored:
            raise errors.NotImplemented(f"Oarlock does not support the config entry {key}={value}; remove it")
        self._entries[key] = value

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"these {type(self).__name__} have no config entry {key!r}")
        return self._entries[key]

    def __getattr__(self, name: str) -> Any:
        advice = f"; {_REFUSED_METHODS[name]}" if name in _REFUSED_METHODS else ""
        raise AttributeError(f"Oarlock does not support {type(self).__name__}.{name}{advice}")


@dataclass(slots=True, eq=False)
class SessionOptions(_Options):
    # 0 is the process's count.
    intra_op_num_threads: int = 0
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    _sizes_by_name: dict[str, int] = field(default_factory=dict)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    # The rest change nothing.
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        is_onnx_format = key in ("session.load_model_format", "session.save_model_format") and value == "ONNX"
        self._add_entry(key, value, is_onnx_format or key in _IGNORED_SESSION_ENTRIES)

    def get_session_config_entry(self, key: str, /) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._sizes_by_name[name] = operator.index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._sizes_by_denotation[denotation.lower()] = operator.index(size)


@dataclass(slots=True, eq=False)
class RunOptions(_Options):
    # It is read as a run begins.
    terminate: bool = False
    # A run always computes only what its outputs need.
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._add_entry(key, value, key in _IGNORED_RUN_ENTRIES)

    def get_run_config_entry(self, key: str, /) -> str:
        return self._entry(key)
