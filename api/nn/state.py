"""A layer's state: making buffers, copying parameters, and loading values into the scope."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from oarlock.arguments import Array, Tensor, as_variable
from oarlock.executor.runtime.scope import global_scope
from oarlock.executor.runtime.startup import is_kept
from oarlock.graph import builder, unique_name
from oarlock.graph.places import HOST
from oarlock.graph.program import Operator, Parameter, Variable
from oarlock.kernels.aligned_memory import on_cache_line
from oarlock.nn.early_values import awaits, change_to, is_repeat, ops_behind, recompute
from oarlock.nn.initializer import Constant
from oarlock.nn.parameters import create_global_var, new_parameter
from oarlock.tensor.creation import assign


def new_buffer(owner: str, tensor: Tensor) -> Variable:
    """State that starts with the value of `tensor`, which is returned itself if it is state already."""
    variable = as_variable(tensor, "a buffer")
    if variable.persistable:
        return variable
    ops = ops_behind(variable, "the startup program fills a buffer")
    name = unique_name.generate(f"{owner}.buffer")
    buffer = create_global_var(variable.shape, 0, variable.dtype, persistable=True, name=name)
    _fill(buffer, variable, ops)
    return buffer


def _fill(state: Variable, value: Variable, ops: Sequence[Operator]) -> bool:
    """Makes `value` the first value of `state`. Returns False if an earlier build has done so already."""
    startup = builder.default_startup_program()
    if is_repeat(state, value, ops, startup):
        return False
    with builder.program_guard(startup):
        assign(recompute(value, ops), state).is_buffer = not isinstance(state, Parameter)
    if initialization := startup.initializations.get(state.name):
        initialization.record(state.identity, change_to(value, ops))
    return True


def copy_state(variable: Variable) -> Variable:
    """New state, which the startup program fills from `variable`, as is done now if that has a value."""
    name = unique_name.generate(f"{variable.name}_deepcopy")
    startup, scope = builder.default_startup_program(), global_scope()
    clone: Variable
    if isinstance(variable, Parameter):
        clone = new_parameter(name, variable.shape, variable.dtype, name, default_initializer=Constant())
        own = ("block", "_name", "_model", "op", "identity")
        vars(clone).update({key: value for key, value in vars(variable).items() if key not in own})
        clone.optimize_attr = dict(variable.optimize_attr)
    else:
        clone = create_global_var(variable.shape, 0, variable.dtype, persistable=True, name=name)
    # A model that is built again, on this startup program or another, must not overwrite its trained copy.
    if not _fill(clone, variable, []):
        return clone
    is_from_earlier_build = awaits(variable, startup, scope) and scope.held(clone.name) is not None
    if (original := scope.held(variable.name)) is not None and not is_from_earlier_build:
        # The startup program keeps the copy if it keeps the original. Otherwise it makes the two equal anew.
        held = scope.tensor_for(clone.name)
        write = held.give if is_kept(startup, variable.name, scope) else held.hold
        scope.write([clone.name], write, on_cache_line(original.numpy()), HOST)
    return clone


def _checked(key: str, variable: Variable, value: Any) -> Array:
    if isinstance(value, Variable):
        name, value = value.name, global_scope().held(value.name)
        if value is None:
            raise RuntimeError(
                f"{key!r} is to be copied from {name!r}, which has no value in the global scope; "
                "run the startup program first"
            )
    array = np.asarray(value, variable.dtype if isinstance(value, list | tuple | int | float) else None)
    if array.dtype != variable.dtype:
        raise TypeError(f"{key!r} must be {variable.dtype}, but the value is {array.dtype}; cast it first")
    if list(array.shape) != variable.shape:
        hint = "; transpose it" if array.ndim == 2 and list(array.shape[::-1]) == variable.shape else ""
        raise ValueError(f"{key!r} must have shape {variable.shape}, but has {list(array.shape)}{hint}")
    return array


def load(entries: Iterable[tuple[str, Variable, Any]]) -> None:
    """Writes each (key, variable, value) to the global scope, or none if any value does not fit."""
    entries, scope = list(entries), global_scope()
    # Other values may be tensors of another scope, whose lock must not be taken while this one is held.
    given = {key: _checked(key, own, value) for key, own, value in entries if not isinstance(value, Variable)}
    with scope.lock.reading():
        given |= {key: _checked(key, own, value) for key, own, value in entries if key not in given}

    def write() -> None:
        for key, variable, _ in entries:
            scope.tensor_for(variable.name).set(given[key])

    scope.write_whole([variable.name for _, variable, _ in entries], write)
