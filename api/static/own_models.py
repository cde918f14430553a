"""Loading an inference model that is in Oarlock's own format."""

from pathlib import Path
from typing import Any

from oarlock.executor.scope import global_scope
from oarlock.graph.files.container import refusing
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.importing.model import free_name
from oarlock.static import readers, saved_state


def load_own_model(path: Path) -> list[Any]:
    model, state = readers.read_own_model(path)
    variables = saved_state.state_of(model.program)
    with refusing(path):
        required = [each.name for each in variables if each.name != RANDOM_STATE]
        arrays = saved_state.matching(variables, state.arrays, required, "it")
    # A model draws from the stream of the scope that it runs in.
    arrays.pop(RANDOM_STATE, None)
    block, scope = model.program.global_block(), global_scope()
    for name in [name for name in arrays if scope.find_var(name)]:
        free = free_name(name, block, scope)
        block.rename(block.vars[name], free)
        arrays[free] = arrays.pop(name)
    saved_state.restore_arrays(arrays)
    return list(model)
