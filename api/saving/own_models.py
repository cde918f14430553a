"""Writing and loading an inference model in Oarlock's own format."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oarlock.arguments import as_sequence, require_instance
from oarlock.executor.planner.names import fed_variable, fetched_variables
from oarlock.executor.runtime.scope import global_scope
from oarlock.graph.builder import default_main_program
from oarlock.graph.files.container import refusing, write_file
from oarlock.graph.files.pruning import Pruned, prune
from oarlock.graph.files.to_json import program_to_json
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.program import Program, Variable
from oarlock.importing.loading import ReadModel
from oarlock.saving import (
    finding,
    fluid_folders,
    marks,
    readers,
    saved_regularizers,
    saved_state,
    state_dicts,
)
from oarlock.saving.readers import PathName
from oarlock.saving.suffixes import MODEL_SUFFIX


def write_model(
    prefix: PathName,
    feed_vars: Variable | Sequence[Variable],
    fetch_vars: Variable | Sequence[Variable],
    program: Program | None,
    folder: PathName | None = None,
    weights: Path | None = None,
) -> None:
    """Writes the inference part of `program`, with its weights, to `<prefix>.oarlock`.

    If the user gave a `folder` and the caller chose the prefix, loading that folder will find this save too.
    `weights` is the file or the folder that fluid would have saved the weights to. It is left as it is.
    """
    path = readers.with_suffix(prefix, MODEL_SUFFIX)
    feed_vars, fetch_vars = as_sequence(feed_vars), as_sequence(fetch_vars)
    for variable in (*feed_vars, *fetch_vars):
        require_instance(variable, Variable, "each entry of feed_vars and fetch_vars")
    pruned = inference_part(program, feed_vars, fetch_vars)
    names = [each.name for each in pruned.state if each.name != RANDOM_STATE]
    superseded = finding.marks_for_model(prefix if folder is None else folder, path)
    fields = saved_regularizers.as_field(pruned.state)
    if weights is not None:
        in_files = state_dicts.names_in_files(pruned.state)
        superseded += fluid_folders.marks_for_model(weights, in_files)
        fields |= fluid_folders.as_field(path, weights, in_files)
    # The field is written even if empty, which distinguishes the model from one of release 0.1.0.
    fields[marks.FIELD] = sorted(set(superseded))
    with global_scope().lock.reading():
        tensors = saved_state.held_arrays(pruned.state, names)
        write_file(path, {"state": names, "program": program_to_json(pruned, tensors), **fields}, tensors)


def inference_part(
    program: Program | None, feed_vars: Sequence[Variable | str], fetch_vars: Sequence[Variable | str]
) -> Pruned:
    """What a saved or exported model keeps of `program`, which by default is that of the first fetch."""
    if not fetch_vars:
        raise ValueError("fetch_vars is empty; a model needs at least one result")
    if program is None:
        program = _program_of(fetch_vars[0])
    require_instance(program, Program, "program")
    feeds = [fed_variable(program.global_block(), each) for each in feed_vars]
    if len({each.name for each in feeds}) < len(feeds):
        raise ValueError("feed_vars lists a variable twice; keep one")
    return prune(program, feeds, fetched_variables(program.global_block(), fetch_vars))


def _program_of(fetch: Variable | str) -> Program:
    """The default program if the fetch belongs to it or to its original, and otherwise the fetch's own."""
    if not isinstance(fetch, Variable):
        return default_main_program()
    found = default_main_program().global_block().find(fetch.name)
    return (found if found is not None and found.identity is fetch.identity else fetch).block.program


def load_own_model(path: Path, weights: Path | None = None) -> list[Any]:
    """Loads the model. `weights` is a file or folder where fluid's functions may have saved later weights."""
    model, contents = readers.read_own_model(path)
    later = {} if weights is None else fluid_folders.later_weights(path, contents, weights)
    variables = saved_state.state_of(model.program)
    with refusing(path):
        required = [each.name for each in variables if each.name != RANDOM_STATE]
        arrays = saved_state.matching(variables, readers.state_in(contents).arrays, required, "it")
        later = state_dicts.copies_for(variables, later, are_from_file=True)
        arrays |= saved_state.matching(variables, later, (), f"a later save to {weights}")
    # A model draws from the stream of the scope that it runs in.
    arrays.pop(RANDOM_STATE, None)
    program = model.program
    program.file_names = {name: name for name in program.global_block().vars if name != RANDOM_STATE}
    return ReadModel(program, model.feed_names, model.fetches, arrays).into(global_scope())
