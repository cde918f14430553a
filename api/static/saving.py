"""Saving and loading. docs/saving.md describes the files."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from oarlock import onnx
from oarlock.arguments import as_sequence, refuse
from oarlock.executor.planner.requests import fed_variable, fetched_variables
from oarlock.executor.runtime.executor import Executor
from oarlock.graph.builder import default_main_program
from oarlock.graph.files.container import refusing, write_file
from oarlock.graph.files.pruning import Pruned, prune
from oarlock.graph.files.to_json import program_to_json
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.program import Program
from oarlock.graph.support.interrupts import uninterrupted
from oarlock.graph.variable import Variable
from oarlock.importing.paddle.optimizer_state import RATE
from oarlock.state_turns import at_rest
from oarlock.static import (
    finding,
    fluid_folders,
    marks,
    readers,
    saved_regularizers,
    saved_schedulers,
    saved_state,
    state_dicts,
    variable_files,
)
from oarlock.static.checkpoints import read_checkpoint, write_checkpoint
from oarlock.static.own_models import load_own_model
from oarlock.static.readers import PathName
from oarlock.static.suffixes import (
    MODEL_SUFFIX,
    ONNX_SUFFIX,
    OWN_SUFFIXES,
    PARAMETERS_SUFFIX,
    PROGRAM_SUFFIXES,
)

__all__ = [
    "load",
    "load_inference_model",
    "load_program_state",
    "save",
    "save_inference_model",
    "set_program_state",
]


class _SaveOptions(TypedDict, total=False):
    program: Program | None
    # These choose how Paddle's own files are written, and change nothing that a load gives.
    clip_extra: bool
    readable: bool
    trainable: bool
    # These must be off.
    legacy_format: bool
    separate_parameters: bool
    skip_prune_program: bool


def _require(value: object, kind: type, what: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be a static.{kind.__name__}, but it is {type(value).__name__}")


def _require_executor(executor: object) -> None:
    """It is not used: state is saved from where it is, and reaches a device when a run needs it."""
    if executor is not None:
        _require(executor, Executor, "executor")


def _require_known(function: str, given: Mapping[str, object], *known: str) -> None:
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"{function} got an unexpected keyword argument {unknown[0]!r}")


def _listed_state(var_list: Sequence[Variable]) -> list[Variable]:
    variables = as_sequence(var_list)
    for variable in variables:
        _require(variable, Variable, "each entry of var_list")
        if not variable.persistable:
            raise ValueError(f"var_list takes persistable variables, and {variable!r} is not one")
    return variables


def save(program: Program, model_path: PathName, protocol: int = 4, **configs: Any) -> None:
    """Writes all that resuming `program` needs: its state in the global scope, and its schedulers'.

    The file is `<model_path>.oarlock-state`. Under `oarlock script`, or if the path ends in .pdparams or
    .pdopt, it is those two files of Paddle's. `protocol` changes nothing.
    """
    _require(program, Program, "program")
    refuse("static.save", **configs)
    write_checkpoint(program, model_path)


def load(
    program: Program,
    model_path: PathName,
    executor: Executor | None = None,
    var_list: Sequence[Variable] | None = None,
) -> None:
    """Gives `program` its saved state, or raises and changes nothing. The file may hold more than it needs.

    With a `var_list`, only those variables are loaded. The path is our file, Paddle's .pdparams and .pdopt,
    a folder with a file for each variable, or an inference model.
    """
    _require(program, Program, "program")
    _require_executor(executor)
    if var_list is None:
        variables, required = saved_state.state_of(program), saved_state.needing_values(program)
    else:
        variables = _listed_state(var_list)
        required = [variable.name for variable in variables]
    path, restores_schedules = finding.find_state(model_path), var_list is None and bool(program.schedules)
    saved = read_checkpoint(path, variables, restores_schedules)
    if not saved.is_own:
        # A dynamic-graph optimizer saves no rate, and the startup program has set it.
        required = [name for name in required if var_list or not RATE.fullmatch(name)]
    others = saved_schedulers.differences(program, saved.schedulers) if restores_schedules else {}
    for reason in others.values():
        warnings.warn(f"the scheduler {reason}", stacklevel=2)
    with uninterrupted():
        with refusing(path):
            arrays = saved.arrays_for(variables, required)
            if restores_schedules:
                schedules = saved.schedules or state_dicts.schedules_for(program, saved.entries)
                if saved.is_own or schedules:
                    saved_schedulers.restore(program, schedules, saved.schedulers, others)
        saved_state.restore_arrays(arrays)


def load_program_state(model_path: PathName, var_list: Sequence[Variable] | None = None) -> dict[str, Any]:
    """The saved variables by name, or all the entries of Paddle's files. The scope is left alone."""
    variables = None if var_list is None else _listed_state(var_list)
    path = finding.find_state(model_path)
    saved = read_checkpoint(path, variables)
    if variables is None:
        return saved.entries
    names = [each.name for each in variables]
    with refusing(path):
        return {str(name): array for name, array in saved.arrays_for(variables, names).items()}


def set_program_state(program: Program, state_dict: Mapping[str, Any]) -> None:
    """Copies arrays into the global scope, or raises and changes nothing. Warns of names on one side only."""
    _require(program, Program, "program")
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must map names to arrays, but it is {type(state_dict).__name__}")
    variables = saved_state.state_of(program)
    values = state_dicts.with_suffixes_of(variables, state_dicts.by_variable_name(state_dict))
    arrays = saved_state.matching(variables, state_dicts.copies_for(variables, values), (), "state_dict")
    schedules = state_dicts.schedules_for(program, values)
    used = {*arrays, RANDOM_STATE, *([state_dicts.SCHEDULER] if schedules else [])}
    if missing := [name for name in saved_state.needing_values(program) if name not in arrays]:
        warnings.warn(f"missing from state_dict, and left unset: {saved_state.listed(missing)}", stacklevel=2)
    if unused := [name for name in values if name not in used]:
        warnings.warn(f"unused, as the program has no such state: {saved_state.listed(unused)}", stacklevel=2)
    with uninterrupted():
        if schedules:
            saved_state.restore_schedules(program, schedules)
        saved_state.restore_arrays(arrays)


def save_inference_model(
    path_prefix: PathName,
    feed_vars: Variable | Sequence[Variable],
    fetch_vars: Variable | Sequence[Variable],
    executor: Executor,
    **kwargs: Unpack[_SaveOptions],
) -> None:
    """Writes a clone for testing, cut down to the feeds and fetches, to `<path_prefix>.oarlock`."""
    _require_known("save_inference_model", kwargs, *_SaveOptions.__annotations__)
    refused = ("legacy_format", "separate_parameters", "skip_prune_program")
    options: dict[str, Any] = {name: kwargs.get(name) for name in refused}
    refuse("save_inference_model", **options)
    _require_executor(executor)
    write_model(path_prefix, feed_vars, fetch_vars, kwargs.get("program"))


def write_model(
    prefix: PathName,
    feed_vars: Variable | Sequence[Variable],
    fetch_vars: Variable | Sequence[Variable],
    program: Program | None,
    folder: PathName | None = None,
    weights: Path | None = None,
) -> None:
    """If the caller was given a `folder` and chose the prefix itself, that folder will mean this save too.

    `weights` is the file or the folder that fluid would have saved the weights to. It is left as it is.
    """
    path = readers.with_suffix(prefix, MODEL_SUFFIX)
    feed_vars, fetch_vars = as_sequence(feed_vars), as_sequence(fetch_vars)
    for variable in (*feed_vars, *fetch_vars):
        _require(variable, Variable, "each entry of feed_vars and fetch_vars")
    pruned = inference_part(program, feed_vars, fetch_vars)
    names = [each.name for each in pruned.state if each.name != RANDOM_STATE]
    superseded = finding.marks_for_model(prefix if folder is None else folder, path)
    fields = saved_regularizers.as_field(pruned.state)
    if weights is not None:
        in_files = state_dicts.names_in_files(pruned.state)
        superseded += fluid_folders.marks_for_model(weights, in_files)
        fields |= fluid_folders.as_field(path, weights, in_files)
    # Even an empty list tells this from a model of release 0.1.0, which marked nothing.
    fields[marks.FIELD] = sorted(set(superseded))
    with at_rest(pruned.state):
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
    _require(program, Program, "program")
    feeds = [fed_variable(program.global_block(), each) for each in feed_vars]
    if len({each.name for each in feeds}) < len(feeds):
        raise ValueError("feed_vars lists a variable twice; keep one")
    return prune(program, feeds, fetched_variables(program.global_block(), fetch_vars))


def _program_of(fetch: Variable | str) -> Program:
    """The default program, unless a variable is from neither it nor one that it was cloned from."""
    if not isinstance(fetch, Variable):
        return default_main_program()
    found = default_main_program().global_block().find(fetch.name)
    return (found if found is not None and found.identity is fetch.identity else fetch).block.program


def load_inference_model(
    path_prefix: PathName, executor: Executor | None = None, **kwargs: str | None
) -> list[Any]:
    """Returns [program, feed names, fetch variables], and puts the parameters in the global scope.

    The path is a model of ours, of ONNX or of Paddle: its file, its prefix, or a folder that holds no other.
    `model_filename` and `params_filename` name files in that folder.
    """
    _require_known("load_inference_model", kwargs, "model_filename", "params_filename")
    _require_executor(executor)
    model_name, parameters_name = kwargs.get("model_filename"), kwargs.get("params_filename")
    named = path_prefix if model_name is None else Path(path_prefix, model_name)
    path = finding.find_model(named, any_name=model_name is not None)
    folder = path.parent if model_name is None else path_prefix
    parameters = None if parameters_name is None else Path(folder, parameters_name)
    return read_model(path, finding.find_parameters(Path(named), path, parameters))


def read_model(path: Path, parameters: Path | None) -> list[Any]:
    """Loads what `find_model` and `find_parameters` found."""
    if path.suffix.lower() == ONNX_SUFFIX:
        return onnx.load(path)
    if path.suffix.lower() in OWN_SUFFIXES:
        return load_own_model(path, parameters)
    beside = path.with_suffix(PARAMETERS_SUFFIX)
    if parameters is None and (beside.is_file() or path.suffix in PROGRAM_SUFFIXES):
        parameters = beside
    return variable_files.import_paddles_model(path, parameters)
