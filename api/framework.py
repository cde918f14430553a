"""Process-wide settings that a script's opening lines choose."""

from typing import Any, SupportsIndex

from oarlock.arguments import as_integer
from oarlock.graph import dtypes
from oarlock.graph.program import Program
from oarlock.kernels.generator import GENERATOR

_default_dtype = dtypes.FLOAT32


def enable_static() -> None:
    """Does nothing: programs are always static."""


def disable_static(place: object = None) -> None:
    raise NotImplementedError(
        "Oarlock runs static programs only; remove disable_static() and fetch values with static.Executor"
    )


def in_dynamic_mode() -> bool:
    return False


def seed(seed: SupportsIndex) -> None:
    """Makes initializers and random ops repeat their draws."""
    GENERATOR.manual_seed(as_integer(seed, "the seed"))


def get_default_dtype() -> str:
    return _default_dtype.name


def set_default_dtype(d: Any) -> None:
    global _default_dtype
    dtype = dtypes.as_dtype(d)
    if dtype not in dtypes.FLOATS:
        raise TypeError(f"the default dtype must be one of {dtypes.names(dtypes.FLOATS)}, not {dtype}")
    _default_dtype = dtype


def dtype_or_default(dtype: Any) -> dtypes.DType:
    return _default_dtype if dtype is None else dtypes.as_dtype(dtype)


Program._seed_all = seed
