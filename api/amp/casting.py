"""`auto_cast`, and what scripts ask before they use it."""

from contextlib import AbstractContextManager
from typing import Any

from oarlock.arguments import as_sequence, refuse
from oarlock.device import get_device
from oarlock.graph import builder
from oarlock.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, as_dtype
from oarlock.graph.ir.calls import example_matmul
from oarlock.graph.places import as_place
from oarlock.graph.precision import WantedPrecision
from oarlock.graph.program import Operator
from oarlock.kernels.backend import backend_of
from oarlock.nn.layer import Layer
from oarlock.static.amp import op_names
from oarlock.static.amp.decorator import require_optimizer
from oarlock.static.amp.fp16_lists import (
    AutoMixedPrecisionLists,
    Names,
    Policy,
    as_half,
    as_level,
    default_white_list,
)

__all__ = [
    "amp_guard",
    "auto_cast",
    "autocast",
    "black_list",
    "decorate",
    "get_autocast_cpu_dtype",
    "get_autocast_dtype",
    "get_autocast_gpu_dtype",
    "is_autocast_enabled",
    "is_bfloat16_supported",
    "is_float16_supported",
    "white_list",
]

_SWITCHED_OFF = WantedPrecision(FLOAT32, "auto_cast is switched off")


def _in_float32(op: Operator) -> WantedPrecision | None:
    return _SWITCHED_OFF if any(each.dtype == FLOAT32 for each in op.outputs) else None


def auto_cast(
    enable: bool = True,
    custom_white_list: Names = None,
    custom_black_list: Names = None,
    level: str = "O1",
    dtype: Any = "float16",
    use_promote: bool = True,
) -> AbstractContextManager[None]:
    """Ops that are made inside the `with` block, and their gradients, ask for `dtype` as the lists say.

    Variables keep their dtypes. If it is switched off, or at level O0, the ops ask for float32.
    """
    if (level := as_level(level)) == "O0" or not enable:
        return builder.building(wanted_precision=_in_float32)
    lists = AutoMixedPrecisionLists(custom_white_list, custom_black_list, dtype=dtype)
    # Unlike `static.amp.decorate`, it follows the custom lists at level OD too.
    return builder.building(wanted_precision=Policy(lists, "O1" if level == "OD" else level, as_half(dtype)))


amp_guard = auto_cast


def autocast(
    device_type: str | None, dtype: Any = "float16", enabled: bool = True, cache_enabled: bool = True
) -> AbstractContextManager[None]:
    """`auto_cast` with PyTorch's arguments. A program has no device, so `device_type` is not read."""
    return auto_cast(enabled, dtype=dtype)


def is_autocast_enabled(device_type: object = None) -> bool:
    return isinstance(builder.current_precision(), Policy)


def get_autocast_dtype(device_type: object = None) -> str:
    """That of the open `auto_cast`, or else its default."""
    policy = builder.current_precision()
    return policy.dtype.name if isinstance(policy, Policy) else "float16"


get_autocast_cpu_dtype = get_autocast_gpu_dtype = get_autocast_dtype


def decorate(
    models: Any,
    optimizers: Any = None,
    level: str = "O1",
    dtype: Any = "float16",
    master_weight: bool | None = None,
    save_dtype: Any = None,
    master_grad: bool = False,
    excluded_layers: object = None,
) -> Any:
    """Returns the models, with the optimizers if there are any.

    Nothing needs changing, because the parameters themselves are the float32 master weights.
    """
    if as_level(level) not in ("O1", "O2"):
        raise ValueError(f"level must be 'O1' or 'O2', but it is {level!r}")
    as_half(dtype)
    if save_dtype is not None and as_dtype(save_dtype) != FLOAT32:
        refuse("amp.decorate", "weights are saved in float32", save_dtype=save_dtype)
    for model in as_sequence(models):
        if not isinstance(model, Layer):
            raise TypeError(f"models must be an nn.Layer or a list of them, not {type(model).__name__}")
    if optimizers is None:
        return models
    for optimizer in as_sequence(optimizers):
        require_optimizer(optimizer)
    return models, optimizers


def _multiplies_in(dtype: DType, device: Any) -> bool:
    backend = backend_of(as_place(get_device() if device is None else device))
    return backend.why_not_reduced(example_matmul(dtype), dtype) is None


def is_float16_supported(device: Any = None) -> bool:
    """Whether matmuls on that place take float16 operands. Where they do not, programs still run."""
    return _multiplies_in(FLOAT16, device)


def is_bfloat16_supported(device: Any = None) -> bool:
    """Whether matmuls on that place take bfloat16 operands. Where they do not, programs still run."""
    return _multiplies_in(BFLOAT16, device)


def white_list() -> dict[str, dict[str, set[str]]]:
    """Copies of the default lists, by dtype and level."""
    return {
        dtype.name: {level: set(default_white_list(dtype)) for level in ("OD", "O1", "O2")}
        for dtype in (FLOAT16, BFLOAT16)
    }


def black_list() -> dict[str, dict[str, set[str]]]:
    """Copies of the default lists, by dtype and level."""
    return {
        dtype: {"OD": set(), "O1": set(op_names.BLACK), "O2": set(op_names.BLACK_AT_O2)}
        for dtype in ("float16", "bfloat16")
    }
