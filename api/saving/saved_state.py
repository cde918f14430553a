"""Taking a program's state out of the scope and its schedulers, and putting it back whole or not at all."""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any, Protocol, cast

from oarlock.arguments import Array
from oarlock.executor.runtime.scope import global_scope
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.places import HOST
from oarlock.graph.program import Parameter, Program, Variable
from oarlock.graph.sizes import same_shape

_MOST_LISTED = 8
# The names of the loss scale and its counts. A checkpoint from training without loss scaling lacks them, and
# loading it leaves them as they are.
LOSS_SCALING = re.compile(r".*(loss_scaling|num_good_steps|num_bad_steps)_\d+")


class _Scheduler(Protocol):
    _is_used: bool

    def _allow_catching_up(self, before_load: dict[str, Any]) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None: ...


def schedulers_of(program: Program) -> Mapping[str, _Scheduler]:
    """The program's schedulers with their full type. The lower layers know them only as callables."""
    return cast(Mapping[str, _Scheduler], program.schedules)


def listed(names: Iterable[str]) -> str:
    shown = [repr(name) for name in names]
    rest = f" and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + rest


def state_of(program: Program) -> list[Variable]:
    return [variable for variable in program.global_block().vars.values() if variable.persistable]


def needing_values(program: Program) -> list[str]:
    """The state that must have a value before a run.

    That excludes the random state, scheduled rates, and variables that a run writes before it reads them.
    """
    is_read_first: dict[str, bool] = {}
    for op in program.global_block().ops:
        for name in op.input_arg_names:
            is_read_first.setdefault(name, True)
        for name in op.output_arg_names:
            is_read_first.setdefault(name, False)
    return [
        each.name
        for each in state_of(program)
        if isinstance(each, Parameter) or is_read_first.get(each.name)
        if each.name != RANDOM_STATE and each.name not in program.schedules
    ]


def held_arrays(variables: Iterable[Variable], required: Iterable[str]) -> dict[str, Array]:
    """What the scope holds for the variables. An array on the host is copied only to unpack it."""
    scope, arrays, variables = global_scope(), dict[str, Any](), list(variables)
    for variable in variables:
        if variable.name != RANDOM_STATE and (tensor := scope.held(variable.name)) is not None:
            arrays[variable.name] = tensor._read() if tensor.place.is_host else tensor.numpy()
    if missing := [name for name in required if name not in arrays]:
        raise RuntimeError(
            f"cannot save: the scope has no value for {listed(missing)}. Run the startup program first, and "
            "save under the scope_guard that you train in"
        )
    matching(variables, arrays, (), "the scope")
    return arrays


def matching(
    variables: Iterable[Variable], arrays: Mapping[str, Array], required: Iterable[str], holder: str
) -> dict[str, Array]:
    """The arrays that `variables` name, if they fit them and none that is `required` is missing."""
    if missing := [name for name in required if name not in arrays]:
        raise ValueError(
            f"{holder} has no value for {listed(missing)}; it has {listed(arrays) or 'nothing'}. Build the "
            "same model, under utils.unique_name.guard() if names differ, or choose a part with var_list"
        )
    found = {}
    for variable in variables:
        if (array := arrays.get(variable.name)) is None:
            continue
        if array.dtype != variable.dtype or not same_shape(array.shape, variable.meta.shape):
            aspect = "shapes" if array.dtype == variable.dtype else "dtypes"
            raise ValueError(
                f"{holder} holds {variable.name!r} as {TensorMeta(array.shape, array.dtype)}, but the "
                f"program needs {variable.meta}: the {aspect} differ"
            )
        found[variable.name] = array
    return found


def restore_schedules(
    program: Program, states: Mapping[str, Mapping[str, Any]], left_alone: Container[str] = ()
) -> None:
    """Sets the schedulers' states. If one refuses its state, all keep the state that they had."""
    if missing := [name for name in program.schedules if name not in states]:
        raise ValueError(
            f"it has no scheduler's state for {listed(missing)}, which a scheduler sets in the program; to "
            "load only the weights, pass var_list=program.all_parameters()"
        )
    before = {name: scheduler.state_dict() for name, scheduler in schedulers_of(program).items()}
    try:
        for name, scheduler in schedulers_of(program).items():
            if name not in left_alone:
                scheduler.set_state_dict(dict(states[name]))
    except BaseException:
        for name, scheduler in schedulers_of(program).items():
            scheduler.set_state_dict(before[name])
        raise


def restore_arrays(arrays: Mapping[str, Array]) -> None:
    """Gives row-major arrays to the global scope, without copying them.

    They stay on the host until a run needs them, so no transfer can fail halfway through a load.
    """
    scope = global_scope()

    def write() -> None:
        for name, array in arrays.items():
            if name == RANDOM_STATE:
                scope.set_random_counter(int(array))
            else:
                scope.tensor_for(name).give(array, HOST)

    scope.write_whole(arrays, write)
