"""Saving and loading by folder, and the readers and loaders under fluid's module path."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oarlock.arguments import as_sequence, refuse
from oarlock.executor.planner.names import fed_variable, fetched_variables
from oarlock.executor.runtime.executor import Executor
from oarlock.executor.runtime.scope import global_scope
from oarlock.fluid.uncovered import advising
from oarlock.graph.builder import default_main_program
from oarlock.graph.files.container import refusing
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.program import Parameter, Program, Variable
from oarlock.io import DataLoader
from oarlock.io.generator_loader import PyReader
from oarlock.reader import batch, buffered, cache, chain, compose, firstn, map_readers, shuffle, xmap_readers
from oarlock.saving import finding, fluid_folders, saved_state, state_dicts, variable_files
from oarlock.saving.checkpoints import Checkpoint, read_checkpoint
from oarlock.saving.fluid_folders import FLUID_MODEL
from oarlock.saving.own_models import write_model
from oarlock.saving.readers import PathName
from oarlock.static.saving import load, load_program_state, read_model, save, set_program_state

__all__ = [
    "DataLoader",
    "PyReader",
    "batch",
    "buffered",
    "cache",
    "chain",
    "compose",
    "firstn",
    "get_program_parameter",
    "get_program_persistable_vars",
    "is_parameter",
    "is_persistable",
    "load",
    "load_inference_model",
    "load_params",
    "load_persistables",
    "load_program_state",
    "load_vars",
    "map_readers",
    "save",
    "save_inference_model",
    "save_params",
    "save_persistables",
    "save_vars",
    "set_program_state",
    "shuffle",
    "xmap_readers",
]
__getattr__ = advising("io", __all__)

Predicate = Callable[[Variable], bool]


def is_parameter(var: Variable) -> bool:
    return isinstance(var, Parameter)


def is_persistable(var: Variable) -> bool:
    return var.persistable


def get_program_parameter(program: Program) -> list[Parameter]:
    return program.all_parameters()


def get_program_persistable_vars(program: Program) -> list[Variable]:
    return saved_state.state_of(program)


def _main(program: Program | None) -> Program:
    if not isinstance(program, Program | None):
        raise TypeError(f"main_program must be a Program, but it is {type(program).__name__}")
    return default_main_program() if program is None else program


def _require_executor(executor: object) -> None:
    if not isinstance(executor, Executor):
        raise TypeError(f"executor must be an Executor, but it is {type(executor).__name__}")


def _chosen(
    executor: object, program: Program, listed: Sequence[Variable] | None, predicate: Predicate | None
) -> tuple[list[Variable], list[str]]:
    """The variables to save or load, and the names of those that must have a value."""
    _require_executor(executor)
    if listed is None:
        variables = [*filter(predicate or is_persistable, saved_state.state_of(program))]
        needed = set(saved_state.needing_values(program))
        return variables, [each.name for each in variables if each.name in needed]
    variables = as_sequence(listed)
    for variable in variables:
        if not (isinstance(variable, Variable) and variable.persistable):
            raise TypeError(f"vars takes persistable variables, and {variable!r} is not one")
    return variables, [each.name for each in variables]


def save_vars(
    executor: Executor,
    dirname: PathName,
    main_program: Program | None = None,
    vars: Sequence[Variable] | None = None,
    predicate: Predicate | None = None,
    filename: str | None = None,
) -> None:
    """Writes `vars`, or the state that `predicate` picks, to a file each or all to `filename`."""
    variables, required = _chosen(executor, _main(main_program), vars, predicate)
    folder, names = Path(dirname), state_dicts.names_in_files(variables)
    superseded = fluid_folders.marks_for_variables(weights := folder / (filename or ""), folder)
    if filename is None:
        superseded += finding.marks_for_state(dirname, folder)
    with global_scope().lock.reading():
        held = saved_state.held_arrays(variables, [name for name in required if name != RANDOM_STATE])
        arrays = {names[name]: array for name, array in held.items()}
        if any(each.name == RANDOM_STATE for each in variables):
            arrays[RANDOM_STATE] = np.array(global_scope().random_counter(), np.int64)
        if filename is None:
            variable_files.write_folder(folder, arrays, superseded)
        else:
            variable_files.write_combined(weights, arrays, superseded)


def load_vars(
    executor: Executor,
    dirname: PathName,
    main_program: Program | None = None,
    vars: Sequence[Variable] | None = None,
    predicate: Predicate | None = None,
    filename: str | None = None,
) -> None:
    """Reads what `save_vars` wrote, here or in Paddle, or raises and changes nothing."""
    folder, (variables, required) = Path(dirname), _chosen(executor, _main(main_program), vars, predicate)
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")
    path = finding.find_state_in(folder) if filename is None else folder / filename
    if filename is None and path != folder:
        saved = read_checkpoint(path, variables)
    else:
        names = state_dicts.names_in_files(variables)
        saved = Checkpoint(fluid_folders.read_variables(path, folder, set(names.values())), {})
        if filename is None and (missing := [each for each in required if names[each] not in saved.entries]):
            raise FileNotFoundError(f"there is no file {folder / names[missing[0]]}")
    with refusing(path):
        arrays = saved.arrays_for(variables, required)
    saved_state.restore_arrays(arrays)


def save_params(
    executor: Executor, dirname: PathName, main_program: Program | None = None, filename: str | None = None
) -> None:
    save_vars(executor, dirname, main_program, None, is_parameter, filename)


def load_params(
    executor: Executor, dirname: PathName, main_program: Program | None = None, filename: str | None = None
) -> None:
    load_vars(executor, dirname, main_program, None, is_parameter, filename)


def save_persistables(
    executor: Executor, dirname: PathName, main_program: Program | None = None, filename: str | None = None
) -> None:
    save_vars(executor, dirname, main_program, filename=filename)


def load_persistables(
    executor: Executor, dirname: PathName, main_program: Program | None = None, filename: str | None = None
) -> None:
    load_vars(executor, dirname, main_program, filename=filename)


def save_inference_model(
    dirname: PathName,
    feeded_var_names: str | Sequence[str],
    target_vars: Variable | Sequence[Variable],
    executor: Executor,
    main_program: Program | None = None,
    model_filename: str | None = None,
    params_filename: str | None = None,
    export_for_deployment: bool = True,
    program_only: bool = False,
    clip_extra: bool = False,
) -> list[str]:
    """Writes `<dirname>/<model_filename>.oarlock`, and returns the results' names.

    That file holds the parameters too, and stands for `params_filename` or their files in the folder.
    """
    refuse("save_inference_model", "a model's file holds its parameters", program_only=program_only)
    block = _main(main_program).global_block()
    feeds = [fed_variable(block, name) for name in as_sequence(feeded_var_names)]
    fetches = fetched_variables(block, target_vars)
    _require_executor(executor)
    prefix, folder = Path(dirname, model_filename or FLUID_MODEL), None if model_filename else dirname
    write_model(prefix, feeds, fetches, block.program, folder, Path(dirname, params_filename or ""))
    return [each.name for each in fetches]


def load_inference_model(
    dirname: PathName,
    executor: Executor,
    model_filename: str | None = None,
    params_filename: str | None = None,
    pserver_endpoints: None = None,
) -> list[Any]:
    """[program, feed names, fetch variables] of a model that was saved in `dirname`, here or by Paddle."""
    refuse("load_inference_model", "there are no parameter servers", pserver_endpoints=pserver_endpoints)
    named = Path(dirname, model_filename or FLUID_MODEL)
    path = (
        finding.find_model(named, any_name=True) if model_filename else finding.find_fluid_model(named.parent)
    )
    if params_filename is not None:
        return read_model(path, finding.find_parameters(named, path, Path(dirname, params_filename)))
    if path.suffix == ".pdmodel" and not path.with_suffix(".pdiparams").is_file():
        return variable_files.import_paddles_model(path, None)
    return read_model(path, finding.find_parameters(named, path, None))
