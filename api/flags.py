"""Paddle's global flags. Some are honoured, some are hints that change no result, and the rest raise."""

from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.arguments import as_sequence
from oarlock.device import cuda
from oarlock.executor.runtime import nan_flag
from oarlock.graph.errors import suggest

# Each is about something that Oarlock decides for itself, or always does. The values are Paddle's defaults.
HINTS: Mapping[str, Any] = {
    "FLAGS_allocator_strategy": "auto_growth",
    "FLAGS_benchmark": False,
    "FLAGS_call_stack_level": 1,
    "FLAGS_conv_workspace_size_limit": 512,
    "FLAGS_cpu_deterministic": False,
    "FLAGS_cudnn_batchnorm_spatial_persistent": False,
    "FLAGS_cudnn_exhaustive_search": False,
    "FLAGS_eager_delete_scope": True,
    "FLAGS_eager_delete_tensor_gb": 0.0,
    "FLAGS_enable_pir_api": True,
    "FLAGS_enable_pir_in_executor": False,
    "FLAGS_fast_eager_deletion_mode": True,
    "FLAGS_fraction_of_cpu_memory_to_use": 1.0,
    "FLAGS_fraction_of_gpu_memory_to_use": 0.92,
    "FLAGS_fuse_parameter_groups_size": 1,
    "FLAGS_fuse_parameter_memory_size": -1.0,
    "FLAGS_initial_cpu_memory_in_mb": 500,
    "FLAGS_max_inplace_grad_add": 0,
    "FLAGS_memory_fraction_of_eager_deletion": 1.0,
    "FLAGS_new_executor_use_cuda_graph": False,
    "FLAGS_sync_nccl_allreduce": True,
    "FLAGS_use_mkldnn": False,
    "FLAGS_use_onednn": False,
    "FLAGS_use_pinned_memory": True,
    "FLAGS_use_system_allocator": False,
}
# Runs on the CPU give the same bits every time, so these hold wherever there is no GPU.
DETERMINISM: Mapping[str, Any] = {"FLAGS_cudnn_deterministic": False, "FLAGS_embedding_deterministic": 0}
# The only value that each of these can have, and what to do instead.
FIXED: Mapping[str, tuple[Any, str]] = {
    "FLAGS_check_nan_inf_level": (0, "the check always stops at the first value that is not finite"),
    "FLAGS_paddle_num_threads": (1, "call oarlock.set_num_threads"),
}
_values = {**HINTS, **DETERMINISM, **{name: value for name, (value, _) in FIXED.items()}}


def _require_known(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a flag's name must be a string, but it is {name!r}")
    if name != nan_flag.NAME and name not in _values:
        advice = suggest(name, [nan_flag.NAME, *_values])
        raise ValueError(f"Oarlock has no flag {name!r}{advice}; docs/fluid.md lists those that it takes")


def set_flags(flags: Mapping[str, Any]) -> None:
    """Sets all of `flags`, or raises and sets none."""
    if not isinstance(flags, Mapping):
        raise TypeError(f"set_flags takes a dict, as in {{'{nan_flag.NAME}': True}}, but got {flags!r}")
    for name, value in flags.items():
        _require_known(name)
        if name in FIXED and value != FIXED[name][0]:
            raise NotImplementedError(f"{name} can only be {FIXED[name][0]}: {FIXED[name][1]}")
        if name in DETERMINISM and value and cuda.device_count():
            raise NotImplementedError(
                f"{name} cannot be set where a GPU is usable: only runs on the CPU promise the same bits "
                "every time. To stay on it, set the environment variable CUDA_VISIBLE_DEVICES to nothing"
            )
    if nan_flag.NAME in flags:
        nan_flag.NAN_FLAG.set(nan_flag.as_switch(flags[nan_flag.NAME], nan_flag.NAME))
    _values.update({name: value for name, value in flags.items() if name in _values})


def get_flags(flags: str | Sequence[str]) -> dict[str, Any]:
    names = as_sequence(flags)
    for name in names:
        _require_known(name)
    return {name: nan_flag.NAN_FLAG.get() if name == nan_flag.NAME else _values[name] for name in names}
