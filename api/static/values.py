"""The methods by which a program or a variable reads and writes its state in a scope, or a constant."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock.arguments import Array
from oarlock.executor.runtime.scope import Scope, global_scope, scope_guard
from oarlock.graph import builder
from oarlock.graph.hooks import extend
from oarlock.graph.program import Parameter, Program, Variable
from oarlock.kernels.tensor import Tensor
from oarlock.nn.early_values import (
    awaits,
    change_to,
    constant_value,
    evaluate,
    is_repeat,
    note_new_value,
    ops_behind,
    recompute,
    state_behind,
)
from oarlock.saving import saved_state
from oarlock.static.saving import set_program_state
from oarlock.tensor.creation import assign


def _or_global(scope: Scope | None) -> Scope:
    if not isinstance(scope, Scope | None):
        raise TypeError(f"scope must be a Scope, but it is {type(scope).__name__}")
    return global_scope() if scope is None else scope


def _require_state(variable: Variable) -> None:
    if not variable.persistable:
        raise ValueError(f"no scope holds {variable!r}, which is not persistable; fetch it with Executor.run")


def get_value(variable: Variable, scope: Scope | None = None) -> Tensor:
    """The scope's own tensor, which later runs update. `numpy.array` takes a copy of it."""
    _require_state(variable)
    if (held := _or_global(scope).held(variable.name)) is None:
        raise ValueError(f"the scope has no value for {variable.name!r}; run the startup program first")
    return held


def _computed(variable: Variable, value: Variable, scope: Scope) -> Array | None:
    """The array to set at once, or None if that is left to the startup program or has been done before."""
    ops, startup = ops_behind(value, "set_value takes no feed"), builder.default_startup_program()
    sources, initialization = state_behind(value, ops), startup.initializations.get(variable.name)
    is_awaited = awaits(variable, startup, scope)
    if is_repeat(variable, value, ops, startup):
        if not is_awaited:
            warnings.warn(
                f"{variable.name!r} keeps its value, since this call repeats one by which an earlier build "
                "of the model made its first value; to change it, call set_value again or pass an array",
                stacklevel=3,
            )
        return None
    missing = [name for name, each in sources.items() if awaits(each, startup, scope)]
    if initialization is not None and is_awaited:
        with builder.program_guard(startup):
            assign(recompute(value, ops), startup.global_block().var(variable.name))
        initialization.record(variable.identity, change_to(value, ops))
        # State that has its value is read at once as well, since it may change before the startup run.
        if missing or not sources:
            return None
    elif missing:
        raise ValueError(
            f"{variable.name!r} has a value already, so set_value acts at once, but {missing[0]!r} has none "
            "yet; run the startup program first"
        )
    return evaluate(value, ops, scope)


def set_value(variable: Variable, value: Any, scope: Scope | None = None) -> None:
    """`value` is an array, a tensor or a variable that needs no feed, of the variable's shape and dtype.

    While `variable` has yet to get its first value, a variable's ops are appended to the startup program.
    A model that is built again on that program does not append or apply them a second time.
    """
    if not hasattr(value, "__array__"):
        raise TypeError(f"set_value takes an array, a tensor or a variable, but got {type(value).__name__}")
    _require_state(variable)
    if isinstance(value, Variable):
        value = _computed(variable, value, _or_global(scope))
    if value is not None:
        array = np.asarray(value)
        saved_state.matching([variable], {variable.name: array}, (), "the value")
        _or_global(scope).tensor_for(variable.name).set(array)
        if initialization := builder.default_startup_program().initializations.get(variable.name):
            initialization.supersede(variable.identity)
    note_new_value(variable)


def _constant(variable: Variable) -> Array:
    if (array := constant_value(variable)) is None:
        variable._has_no_value()
    return array


def state_dict(program: Program, mode: str = "all", scope: Scope | None = None) -> dict[str, Tensor]:
    """Copies of the parameters ("param"), of the state that only optimizers use ("opt"), or of "all"."""
    if mode not in ("param", "opt", "all"):
        raise ValueError(f"mode must be 'param', 'opt' or 'all', but it is {mode!r}")
    variables = saved_state.state_of(program)
    if mode == "param":
        variables = [each for each in variables if isinstance(each, Parameter)]
    elif mode == "opt":
        ops = program.global_block().ops
        used = {
            name for op in ops if op.role != "optimize" for name in op.input_arg_names + op.output_arg_names
        }
        variables = [each for each in variables if each.name not in used and not isinstance(each, Parameter)]
    required = {each.name for each in variables}.intersection(saved_state.needing_values(program))
    with scope_guard(_or_global(scope)), global_scope().lock.reading():
        arrays = saved_state.held_arrays(variables, sorted(required))
        return {name: Tensor(array.copy()) for name, array in arrays.items()}


def set_state_dict(program: Program, state_dict: Mapping[str, Any], scope: Scope | None = None) -> None:
    with scope_guard(_or_global(scope)):
        set_program_state(program, state_dict)


extend(Program, state_dict=state_dict, set_state_dict=set_state_dict)
extend(Variable, get_value=get_value, set_value=set_value, numpy=_constant)
