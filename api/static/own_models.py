"""Loading an inference model that is in Oarlock's own format."""

from pathlib import Path
from typing import Any

from oarlock.executor.runtime.scope import global_scope
from oarlock.graph.files.container import refusing
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.importing.loading import ReadModel
from oarlock.static import fluid_folders, readers, saved_state, state_dicts


def load_own_model(path: Path, weights: Path | None = None) -> list[Any]:
    """`weights` is a file or a folder in which fluid's functions may have saved later ones."""
    model, contents = readers.read_own_model(path)
    later = {} if weights is None else fluid_folders.later_weights(path, contents, weights)
    variables = saved_state.state_of(model.program)
    with refusing(path):
        required = [each.name for each in variables if each.name != RANDOM_STATE]
        arrays = saved_state.matching(variables, readers.state_in(contents).arrays, required, "it")
        later = state_dicts.copies_for(variables, later)
        arrays |= saved_state.matching(variables, later, (), f"a later save to {weights}")
    # A model draws from the stream of the scope that it runs in.
    arrays.pop(RANDOM_STATE, None)
    program = model.program
    program.file_names = {name: name for name in program.global_block().vars if name != RANDOM_STATE}
    return ReadModel(program, model.feed_names, model.fetches, arrays).into(global_scope())
