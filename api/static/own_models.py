"""Loading an inference model that is in Oarlock's own format."""

from pathlib import Path
from typing import Any

from oarlock.executor.scope import global_scope
from oarlock.graph.files.container import refusing
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.importing.loading import ReadModel
from oarlock.static import readers, saved_state


def load_own_model(path: Path) -> list[Any]:
    model, state = readers.read_own_model(path)
    variables = saved_state.state_of(model.program)
    with refusing(path):
        required = [each.name for each in variables if each.name != RANDOM_STATE]
        arrays = saved_state.matching(variables, state.arrays, required, "it")
    # A model draws from the stream of the scope that it runs in.
    arrays.pop(RANDOM_STATE, None)
    program = model.program
    program.file_names = {name: name for name in program.global_block().vars if name != RANDOM_STATE}
    return ReadModel(program, model.feed_names, model.fetches, arrays).into(global_scope())
