"""The public functions that save and load programs and their state. docs/saving.md describes the files."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from oarlock import onnx
from oarlock.arguments import as_sequence, refuse, require_instance
from oarlock.executor.runtime.executor import Executor
from oarlock.graph.files.container import refusing
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.program import Program, Variable
from oarlock.graph.support.interrupts import uninterrupted
from oarlock.importing.paddle.optimizer_state import RATE
from oarlock.saving import (
    finding,
    saved_schedulers,
    saved_state,
    state_dicts,
    variable_files,
)
from oarlock.saving.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from oarlock.saving.own_models import load_own_model, write_model
from oarlock.saving.readers import PathName
from oarlock.saving.suffixes import (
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


def _require_executor(executor: object) -> None:
    """Checks the type only: state is saved from where it is, and reaches a device when a run needs it."""
    if executor is not None:
        require_instance(executor, Executor, "executor")


def _require_known(function: str, given: Mapping[str, object], *known: str) -> None:
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"{function} got an unexpected keyword argument {unknown[0]!r}")


def _listed_state(var_list: Sequence[Variable]) -> list[Variable]:
    variables = as_sequence(var_list)
    for variable in variables:
        require_instance(variable, Variable, "each entry of var_list")
        if not variable.persistable:
            raise ValueError(f"var_list takes persistable variables, and {variable!r} is not one")
    return variables


def _read_state(path: Path, variables: Sequence[Variable] | None, with_schedules: bool = False) -> Checkpoint:
    """Reads what `find_state` found, which may be an ONNX model."""
    if path.suffix.lower() == ONNX_SUFFIX and not path.is_dir():
        from oarlock.onnx.reading import read_weights

        return Checkpoint(read_weights(path), {})
    return read_checkpoint(path, variables, with_schedules)


def save(program: Program, model_path: PathName, protocol: int = 4, **configs: Any) -> None:
    """Writes all that resuming `program` needs: its state in the global scope, and its schedulers'.

    The file is `<model_path>.oarlock-state`. Under `oarlock script`, or if the path ends in .pdparams or
    .pdopt, it is those two files of Paddle's. `protocol` changes nothing.
    """
    require_instance(program, Program, "program")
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
    require_instance(program, Program, "program")
    _require_executor(executor)
    if var_list is None:
        variables, required = saved_state.state_of(program), saved_state.needing_values(program)
        required = [name for name in required if not saved_state.LOSS_SCALING.fullmatch(name)]
    else:
        variables = _listed_state(var_list)
        required = [variable.name for variable in variables]
    path, restores_schedules = finding.find_state(model_path), var_list is None and bool(program.schedules)
    saved = _read_state(path, variables, restores_schedules)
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
    saved = _read_state(path, variables)
    if variables is None:
        return saved.entries
    names = [each.name for each in variables]
    with refusing(path):
        return {str(name): array for name, array in saved.arrays_for(variables, names).items()}


def set_program_state(program: Program, state_dict: Mapping[str, Any]) -> None:
    """Copies arrays into the global scope, or raises and changes nothing. Warns of names on one side only."""
    require_instance(program, Program, "program")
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
