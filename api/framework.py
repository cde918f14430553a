"""Process-wide settings that a script's opening lines choose."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, SupportsIndex

from oarlock.arguments import as_integer
from oarlock.compat.out_of_scope import refusing
from oarlock.executor.runtime.executor import Executor
from oarlock.graph import builder, dtypes
from oarlock.graph.hooks import extend
from oarlock.graph.program import Program
from oarlock.kernels.generator import GENERATOR

_default_dtype = dtypes.FLOAT32


def enable_static() -> None:
    """Does nothing: programs are always static."""


disable_static = refusing("paddle.disable_static")


def disable_signal_handler() -> None:
    """Does nothing: Oarlock installs none."""


def in_dynamic_mode() -> bool:
    return False


def in_pir_mode() -> bool:
    """False, since scripts ask this to learn whether they must do without names, blocks and test clones."""
    return False


use_pir_api = in_dynamic_or_pir_mode = in_pir_mode


def no_grad(func: Callable[..., Any] | None = None) -> Any:
    """Variables made inside the `with` block or the decorated function have `stop_gradient`.

    Parameters stay trainable. As a decorator it works with or without its parentheses.
    """
    guard = _stopping_gradients()
    return guard if func is None else guard(func)


@contextmanager
def _stopping_gradients() -> Iterator[None]:
    with builder.building(stops_gradient=True):
        yield


def seed(seed: SupportsIndex) -> None:
    """Makes initializers and random ops repeat their draws. Each later fork gets other, repeatable ones."""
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


extend(Program, _seed_all=seed)
extend(
    Executor,
    train_from_dataset=refusing("Executor.train_from_dataset"),
    infer_from_dataset=refusing("Executor.infer_from_dataset"),
)
