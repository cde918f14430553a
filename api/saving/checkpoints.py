"""Writing a program's state as our file or as Paddle's two, and reading it from any kind of checkpoint."""

import contextlib
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from oarlock.arguments import Array
from oarlock.compat import mode
from oarlock.executor.runtime.scope import global_scope
from oarlock.graph.files.container import is_container, refusing, write_file
from oarlock.graph.files.replacing import replace_file
from oarlock.graph.loaded import without_suffixes
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.program import Program, Variable
from oarlock.importing.paddle.checkpoints import pickled, trailer_offset
from oarlock.importing.paddle.notes import CHECKSUM, SIZE
from oarlock.importing.paddle.optimizer_state import as_paddle_holds
from oarlock.importing.paddle.tensor_files import is_tensor_file
from oarlock.saving import (
    finding,
    fluid_folders,
    marks,
    readers,
    saved_schedulers,
    saved_state,
    state_dicts,
    variable_files,
)
from oarlock.saving.file_sets import read_together, replace_files
from oarlock.saving.readers import NAME_TABLE, PathName
from oarlock.saving.suffixes import (
    CHECKPOINT_SUFFIX,
    OPTIMIZER_SUFFIX,
    OWN_SUFFIXES,
    PAIR_SUFFIXES,
    PARAMETERS_SUFFIX,
    PROGRAM_SUFFIXES,
    WEIGHTS_SUFFIX,
)

# In a .pdopt's note, the checksum of the weights that it was saved with.
_WEIGHTS = "weights_sha256"
# An empty parameter that Paddle 3 gives every program with a recurrent layer.
_DROPOUT_STATE = "dropout_state__non_persistable"


def _file_for(given: PathName) -> Path:
    """The file to write. `given` is a prefix unless it has a checkpoint's suffix.

    In a script, a path that ends in one of Paddle's suffixes is a prefix too, as it is in Paddle.
    """
    path = readers.with_suffix(given, "")
    if mode.is_script and path.suffix != CHECKPOINT_SUFFIX:
        return Path(f"{path}{WEIGHTS_SUFFIX}")
    if path.suffix in PAIR_SUFFIXES:
        return path.with_suffix(WEIGHTS_SUFFIX)
    return readers.with_suffix(path, CHECKPOINT_SUFFIX)


def write_checkpoint(program: Program, prefix: PathName, folder: PathName | None = None) -> None:
    """Saves the program's state under `prefix`.

    If the user gave a `folder` and the caller chose the prefix, loading that folder will find this save too.
    """
    path = _file_for(prefix)
    superseded = finding.marks_for_state(prefix if folder is None else folder, path)
    variables = saved_state.state_of(program)
    with global_scope().lock.reading():
        held = saved_state.held_arrays(variables, saved_state.needing_values(program))
        arrays = {str(name): array for name, array in held.items()}
        if program.global_block().has_var(RANDOM_STATE):
            arrays[RANDOM_STATE] = np.array(global_scope().random_counter(), np.int64)
        if path.suffix == CHECKPOINT_SUFFIX:
            names = list(arrays)
            schedules = saved_schedulers.as_fields(program, arrays)
            write_file(path, {"state": names, **schedules, **marks.as_field(superseded)}, arrays)
        else:
            wants_optimizer_file = mode.is_script or Path(prefix).suffix == OPTIMIZER_SUFFIX
            _write_pickles(program, path, arrays, superseded, wants_optimizer_file)
    other = Path(prefix).with_suffix(WEIGHTS_SUFFIX)
    if mode.is_script and Path(prefix).suffix in PAIR_SUFFIXES and other.is_file():
        warnings.warn(
            f"as in Paddle, the checkpoint was saved as {path}, and a load of {prefix} still reads {other}; "
            f"to replace that, save to {other.with_suffix('')}",
            stacklevel=3,
        )


def _recurrent_state(program: Program, parameters: Mapping[str, Array]) -> dict[str, Array]:
    """The extra parameters of Paddle's recurrent layers: the joined weight and the dropout state.

    In Paddle's older mode the weights are views of the joined one, so that must have their values too.
    """
    joined = {
        name: np.concatenate([parameters[part].ravel() for part in parts])
        for name, parts in dict(filter(None, (each.flat_weight for each in program.all_parameters()))).items()
        if name not in parameters and all(part in parameters for part in parts)
    }
    return joined and joined | {_DROPOUT_STATE: np.zeros(0, np.uint8)}


def _write_pickles(
    program: Program, path: Path, held: Mapping[str, Array], superseded: list[str], wants_optimizer_file: bool
) -> None:
    """Writes a .pdparams and a .pdopt with the entries that Paddle would write. Their notes hold the rest."""
    names = state_dicts.names_in_files(saved_state.state_of(program))
    arrays = {names[name]: array for name, array in held.items()}
    random_state = {RANDOM_STATE: arrays.pop(RANDOM_STATE)} if RANDOM_STATE in arrays else {}
    for name, scheduler in program.schedules.items():
        arrays.setdefault(name, np.array(scheduler(), np.float64))
    forms = as_paddle_holds(arrays)
    parameters = {name: arrays.pop(name) for name in (names[each.name] for each in program.all_parameters())}
    # Paddle 3 looks for a scheduler's rate among the parameters, and its older mode with the optimizer.
    added = {name: forms.get(name, arrays)[name] for name in program.schedules}
    added |= _recurrent_state(program, parameters)
    weights, beside = pickled(parameters | added, {}), path.with_suffix(OPTIMIZER_SUFFIX)
    is_pair = bool(arrays) or wants_optimizer_file
    if not is_pair and beside.is_file():
        # With nothing to put in its place, an older .pdopt is kept, but it does not go with these weights.
        superseded += marks.marks_for([beside])
    weights.note.document.update(
        marks.as_field(superseded), state=list(random_state), only_for_paddle=list(added)
    )
    weights.note.tensors.update(random_state)
    if not is_pair:
        replace_file(path, weights.pieces())
        return
    optimizer = pickled(arrays, forms)
    optimizer.note.document.update(saved_schedulers.as_fields(program, optimizer.note.tensors))
    optimizer.note.document.update({"state": [], _WEIGHTS: weights.note.document[CHECKSUM]})
    weights.note.document[SIZE] = sum(map(len, weights.rest))
    first, second = weights.pieces(), optimizer.pieces()
    if path.exists():
        replace_files(path.parent, {path: first, beside: second}, trailer=second)
    else:
        # A script that looks for its latest .pdparams must not find one that has no .pdopt yet.
        replace_files(path.parent, {beside: second, path: first})


class Checkpoint(NamedTuple):
    """A checkpoint in memory. `entries` are arrays by name, or whatever a state dict holds."""

    entries: dict[str, Any]
    schedules: dict[str, dict[str, Any]]
    # By the same names, how each scheduler was built, if the file says.
    schedulers: Mapping[str, Any] = MappingProxyType({})
    # Whether the file is in our own format, whose arrays need no conversion from Paddle's forms.
    is_own: bool = False
    # What the user should be told about a file that was left out.
    warning: str = ""

    def arrays_for(self, variables: Sequence[Variable], required: Iterable[str]) -> dict[str, Array]:
        """The variables' saved values.

        Raises ValueError if one does not fit, or a `required` one is missing.
        """
        values = state_dicts.with_suffixes_of(variables, state_dicts.by_variable_name(self.entries))
        arrays = {
            name: np.asarray(each)
            for name, each in values.items()
            if isinstance(each, np.ndarray | np.generic)
        }
        copies = {} if self.is_own else state_dicts.copies_for(variables, arrays, are_from_file=True)
        return saved_state.matching(variables, arrays | copies, required, "it")


def read_checkpoint(
    path: Path, variables: Sequence[Variable] | None, with_schedules: bool = False
) -> Checkpoint:
    """Reads what `find_state` found, other than an ONNX model.

    A file that has none of the `variables` is not read. None asks for all.
    """
    names = None if variables is None else list(state_dicts.names_in_files(variables).values())
    if path.is_dir():
        if names is not None:
            variable_files.refuse_combined_files(path, names)
        return Checkpoint(fluid_folders.read_variables(path, path, names), {})
    if is_tensor_file(path) and path.suffix not in OWN_SUFFIXES:
        return Checkpoint(variable_files.read_combined(path, names), {})
    if path.suffix in PROGRAM_SUFFIXES and finding.is_paddles_program(path):
        return Checkpoint(_read_model_weights(path), {})
    if path.suffix not in PAIR_SUFFIXES:
        return _read_file(path)[0]
    pair = [path.with_suffix(each) for each in PAIR_SUFFIXES]
    needs_both = with_schedules or path.suffix == OPTIMIZER_SUFFIX
    checkpoint = read_together(path.parent, lambda: pair, lambda: _read_pair(path, pair, names, needs_both))
    # It is given only now, since an attempt that met a save halfway has been repeated.
    if checkpoint.warning:
        warnings.warn(checkpoint.warning, stacklevel=4)
    return checkpoint


def _read_model_weights(path: Path) -> dict[str, Array]:
    """Only the weights of Paddle's inference model, so its ops need not be supported."""
    from oarlock.importing.paddle.building import read_program
    from oarlock.importing.paddle.parameters import read_parameters

    variable_files.require_undamaged(parameters := path.with_suffix(PARAMETERS_SUFFIX))
    with refusing(path):
        return read_parameters(parameters, read_program(path).weights)


def _read_file(path: Path, offset: int = 0) -> tuple[Checkpoint, Mapping[str, Any]]:
    """The checkpoint in one file, and the file's document if `static.save` wrote it."""
    saved, contents = readers.read_object(path, offset)
    if not isinstance(saved, dict):
        raise ValueError(f"cannot load {path}: it holds a {type(saved).__name__}, not a state dict")
    if contents is None or "state" not in contents.document:
        return Checkpoint(saved, {}), {}
    with refusing(path):
        state, schedulers = readers.state_in(contents), saved_schedulers.descriptions_in(contents.document)
    checkpoint = Checkpoint(saved | state.arrays, state.schedules, schedulers, is_container(path))
    return checkpoint, contents.document


def _read_pair(
    named: Path, pair: Sequence[Path], names: Collection[str] | None, needs_both: bool
) -> Checkpoint:
    weights_path, optimizer_path = pair
    if not weights_path.is_file():
        return _read_file(named)[0]
    weights, document = _read_file(weights_path)
    with refusing(weights_path):
        found = {
            *map(without_suffixes, map(str, state_dicts.by_variable_name(weights.entries))),
            RANDOM_STATE,
        }
    if not needs_both and names is not None and found.issuperset(map(without_suffixes, names)):
        return weights
    # A save that was killed between its two renames has left its .pdopt at the end of the .pdparams.
    if (offset := trailer_offset(weights_path, document)) is not None:
        with contextlib.suppress(ValueError):  # It was copied while the save was cutting that off.
            return _joined(weights, _read_file(weights_path, offset)[0])
    if not optimizer_path.is_file() or marks.are_marked([optimizer_path], set(document.get(marks.FIELD, ()))):
        return weights if named == weights_path else _read_file(named)[0]
    optimizer, optimizer_document = _read_file(optimizer_path)
    checksums = document.get(CHECKSUM), optimizer_document.get(_WEIGHTS)
    if not all(checksums) or checksums[0] == checksums[1]:
        return _joined(weights, optimizer)
    mismatch = f"{weights_path} with {optimizer_path}, since they are from different saves"
    if names is not None:
        raise ValueError(
            f"cannot load {mismatch}. Copy both files of one save, or load only the weights with "
            "var_list=program.all_parameters()"
        )
    loaded = weights if named == weights_path else optimizer
    return loaded._replace(warning=f"only {named} is loaded, and not {mismatch}")


def _joined(weights: Checkpoint, optimizer: Checkpoint) -> Checkpoint:
    entries = weights.entries | optimizer.entries
    tables = weights.entries.get(NAME_TABLE), optimizer.entries.get(NAME_TABLE)
    if isinstance(tables[0], dict) and isinstance(tables[1], dict):
        entries[NAME_TABLE] = tables[0] | tables[1]
    return Checkpoint(entries, optimizer.schedules, optimizer.schedulers)
