"""`oarlock.save` and `oarlock.load`, and fitting a state dict of Paddle's to a program's variables."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.arguments import Array, refuse
from oarlock.compat import mode
from oarlock.executor.runtime.scope import global_scope
from oarlock.graph.dtypes import BFLOAT16, FLOATS
from oarlock.graph.files.container import write_file
from oarlock.graph.files.replacing import replace_file
from oarlock.graph.files.values import encode, rebuilt
from oarlock.graph.loaded import WeightName, without_suffixes
from oarlock.graph.program import Parameter, Program, Variable
from oarlock.importing.paddle.checkpoints import pickled
from oarlock.importing.paddle.optimizer_state import POWER, RATE, without_masters
from oarlock.kernels.tensor import Tensor
from oarlock.saving import readers, saved_state
from oarlock.saving.file_sets import read_together
from oarlock.saving.readers import NAME_TABLE, PathName
from oarlock.saving.suffixes import OWN_SUFFIXES, has_paddles_suffix

__all__ = ["load", "save"]

SCHEDULER = "LR_Scheduler"


def save(obj: Any, path: PathName, protocol: int = 4, **configs: Any) -> None:
    """Writes a state dict, or other plain data with arrays in it, to exactly `path`.

    The file is in Paddle's format if it has Paddle's suffix or a script saves it, and otherwise in ours. A
    variable stands for its value in the global scope. `protocol` changes nothing.
    """
    refuse("save", **configs)
    file = readers.with_suffix(path, "")
    leaves: list[Any] = []
    rebuilt(obj, leaves.append)
    with global_scope().lock.reading():
        values = rebuilt(obj, _array_of)
    named = zip(values, obj.values(), strict=True) if isinstance(obj, Mapping) else ()
    if variables := {key: each for key, each in named if isinstance(each, Variable)}:
        names = names_in_files(list(variables.values()))
        values[NAME_TABLE] = {key: names[each.name] for key, each in variables.items()}
    if has_paddles_suffix(file) or (mode.is_script and file.suffix not in OWN_SUFFIXES):
        suffixed = {key for key, own in _own_names(_keys_in(obj)).items() if key != own}
        replace_file(file, pickled(values, suffixed=suffixed).pieces())
    else:
        tensors: dict[str, Array] = {}
        write_file(file, {"state": [], "object": encode(values, tensors)}, tensors)


def _keys_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from (key for key in value if isinstance(key, str))
    if isinstance(value, Mapping | list | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _keys_in(member)


def _array_of(leaf: Any) -> Any:
    if isinstance(leaf, Variable):
        if (held := global_scope().held(leaf.name)) is None:
            raise RuntimeError(
                f"cannot save: the scope has no value for {leaf.name!r}; run the startup program"
            )
        return held.numpy()
    return leaf.numpy() if isinstance(leaf, Tensor) else leaf


def load(path: PathName, *, keep_name_table: bool = False, return_numpy: bool = False, **configs: Any) -> Any:
    """What `save` or `paddle.save` wrote, with NumPy arrays for tensors whatever `return_numpy` says."""
    refuse("load", "read a model with static.load_inference_model", **configs)
    file = readers.with_suffix(path, "")
    saved, _ = read_together(file.parent, lambda: [file], lambda: readers.read_object(file))
    if isinstance(saved, dict) and not keep_name_table:
        saved.pop(NAME_TABLE, None)
    return saved


def by_variable_name(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    table = state_dict.get(NAME_TABLE, {})
    if not (isinstance(table, Mapping) and all(isinstance(name, str) for name in table.values())):
        raise ValueError(f"its {NAME_TABLE} must map keys to the names of variables")
    return without_masters(
        {table.get(key, key): each for key, each in state_dict.items() if key != NAME_TABLE}
    )


def _own_names(names: Iterable[str]) -> dict[str, str]:
    own = {str(name): without_suffixes(name) if isinstance(name, WeightName) else name for name in names}
    counts = Counter(own.values())
    return {name: str(each) if counts[each] == 1 else name for name, each in own.items()}


def names_in_files(variables: Sequence[Variable]) -> dict[str, str]:
    """The name of each variable in Paddle's files.

    A loaded model's weight loses its suffix, such as `@1`, unless two in its program would then share a name.
    """
    programs = {each.block.program for each in variables}
    state = [*variables, *(each for program in programs for each in saved_state.state_of(program))]
    own = _own_names(each.name for each in state)
    return {str(each.name): own[each.name] for each in variables}


def with_suffixes_of(variables: Sequence[Variable], values: Mapping[str, Any]) -> dict[str, Any]:
    """The values, under the names that the variables have, where only a loaded weight's suffix differs.

    A suffix such as `@1` says only what else the scope held when the model was loaded.
    """
    groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate(([each.name for each in variables], values)):
        for name in names:
            groups[without_suffixes(str(name))][side].append(name)
    # In the name of a variable that was built, such an ending is the user's own.
    free = {each.name for each in variables if each.is_loaded_weight or each.name in groups}
    renamed = {
        saved[0]: own[0] for own, saved in groups.values() if len(own) == len(saved) == 1 and own[0] in free
    }
    return {renamed.get(name, name): each for name, each in values.items()}


def schedules_for(program: Program, values: Mapping[str, Any]) -> dict[str, Any]:
    """The scheduler state in a dynamic-graph optimizer's dict.

    It has no name, so it needs a lone scheduler.
    """
    if SCHEDULER not in values:
        return {}
    if len(program.schedules) > 1:
        raise ValueError(
            f"its {SCHEDULER} could be the state of any of the program's {len(program.schedules)} "
            "schedulers; give it to the right one's set_state_dict, and load the variables without it"
        )
    return dict.fromkeys(program.schedules, values[SCHEDULER])


def copies_for(
    variables: Iterable[Variable], values: Mapping[str, Any], are_from_file: bool = False
) -> dict[str, Array]:
    """Copies of the values, converted to the variables' shapes and dtypes where Paddle's form differs.

    Our readers have converted Paddle's uint16 to bfloat16, so any uint16 that comes from a file is integers.
    """
    return {
        each.name: _copy_for(each, values[each.name], are_from_file)
        for each in variables
        if each.name in values
    }


def _copy_for(variable: Variable, value: Any, is_from_file: bool) -> Array:
    try:
        array = np.array(value, None if hasattr(value, "dtype") else variable.dtype, order="C")
    except (TypeError, ValueError):
        raise ValueError(
            f"the value for {variable.name!r} is a {type(value).__name__}, not an array"
        ) from None
    if array.dtype == np.uint16 and variable.dtype == BFLOAT16 and not is_from_file:
        warnings.warn(
            "an array of uint16 is taken for the bits of bfloat16, as Paddle stores them; "
            "pass array.view(oarlock.bfloat16) to confirm that, or cast the array if it holds integers",
            stacklevel=2,
        )
        array = array.view(BFLOAT16)
    # Before 2.5, Paddle had no 0-d tensors, and its optimizers' powers still have an axis.
    if array.shape == (1,) and not variable.ndim:
        array = array.reshape(())
    is_optimizers = RATE.fullmatch(variable.name) or POWER.fullmatch(variable.name)
    if is_optimizers and array.dtype in FLOATS and not isinstance(variable, Parameter):
        array = array.astype(variable.dtype)
    return array
