"""`oarlock.save` and `oarlock.load`, and fitting a state dict of Paddle's to a program's variables."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from oarlock.arguments import Array, refuse
from oarlock.executor.scope import global_scope
from oarlock.graph.dtypes import BFLOAT16, FLOATS
from oarlock.graph.files.container import write_file
from oarlock.graph.files.values import encode
from oarlock.graph.program import Program
from oarlock.graph.variable import Parameter, Variable
from oarlock.kernels.tensor import Tensor
from oarlock.state_turns import at_rest
from oarlock.static import readers
from oarlock.static.readers import NAME_TABLE, PathName

__all__ = ["load", "save"]

SCHEDULER = "LR_Scheduler"
RATE = re.compile(r"(.*_)?learning_rate_\d+")
_POWER = re.compile(r".*_beta[12]_pow_acc_\d+")


def save(obj: Any, path: PathName, protocol: int = 4, **configs: Any) -> None:
    """Writes a state dict, or other plain data with arrays in it, to exactly `path`, in our own format.

    A variable stands for its value in the global scope. `protocol` changes nothing, as nothing is pickled.
    """
    refuse("save", **configs)
    file = readers.with_suffix(path, "")
    with at_rest(_variables_in(obj)):
        values = _with_arrays(obj)
    if isinstance(obj, Mapping) and any(isinstance(each, Variable) for each in obj.values()):
        values[NAME_TABLE] = {key: each.name for key, each in obj.items() if isinstance(each, Variable)}
    tensors: dict[str, Array] = {}
    write_file(file, {"state": [], "object": encode(values, tensors)}, tensors)


def _variables_in(value: Any) -> Iterator[Variable]:
    if isinstance(value, Variable):
        yield value
    elif isinstance(value, Mapping) or type(value) in (list, tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _variables_in(member)


def _with_arrays(value: Any) -> Any:
    if isinstance(value, Variable):
        found = global_scope().find_var(value.name)
        if found is None or found.tensor.array is None:
            raise RuntimeError(
                f"cannot save: the scope has no value for {value.name!r}; run the startup program"
            )
        return found.tensor.numpy()
    if isinstance(value, Mapping):
        return {key: _with_arrays(member) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_arrays, value))
    return value.numpy() if isinstance(value, Tensor) else value


def load(path: PathName, *, keep_name_table: bool = False, return_numpy: bool = False, **configs: Any) -> Any:
    """What `save` or `paddle.save` wrote, with NumPy arrays for tensors whatever `return_numpy` says."""
    refuse("load", "read a model with static.load_inference_model", **configs)
    saved = readers.read_object(readers.with_suffix(path, ""))
    if isinstance(saved, dict) and not keep_name_table:
        saved.pop(NAME_TABLE, None)
    return saved


def by_variable_name(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    table = state_dict.get(NAME_TABLE, {})
    if not (isinstance(table, Mapping) and all(isinstance(name, str) for name in table.values())):
        raise ValueError(f"its {NAME_TABLE} must map keys to the names of variables")
    return {table.get(key, key): value for key, value in state_dict.items() if key != NAME_TABLE}


def schedules_for(program: Program, values: Mapping[str, Any]) -> dict[str, Any]:
    """A dynamic-graph optimizer saves its scheduler under no name, so it fits a program that has just one."""
    has_one = SCHEDULER in values and len(program.schedules) == 1
    return dict.fromkeys(program.schedules, values[SCHEDULER]) if has_one else {}


def copies_for(variables: Iterable[Variable], values: Mapping[str, Any]) -> dict[str, Array]:
    """New arrays, in the variables' form wherever Paddle holds the same numbers in another."""
    return {each.name: _copy_for(each, values[each.name]) for each in variables if each.name in values}


def _copy_for(variable: Variable, value: Any) -> Array:
    try:
        array = np.array(value, None if hasattr(value, "dtype") else variable.dtype, order="C")
    except (TypeError, ValueError):
        raise ValueError(
            f"the value for {variable.name!r} is a {type(value).__name__}, not an array"
        ) from None
    if array.dtype == np.uint16 and variable.dtype == BFLOAT16:
        array = array.view(BFLOAT16)
    # Before 2.5, Paddle had no 0-d tensors, and its optimizers' powers still have an axis.
    if array.shape == (1,) and not variable.ndim:
        array = array.reshape(())
    is_optimizers = RATE.fullmatch(variable.name) or _POWER.fullmatch(variable.name)
    if is_optimizers and array.dtype in FLOATS and not isinstance(variable, Parameter):
        array = array.astype(variable.dtype)
    return array
