"""Writing a program's state as our file or as Paddle's two, and reading it from any kind of checkpoint."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oarlock.arguments import Array
from oarlock.executor.scope import global_scope
from oarlock.graph.files.container import is_container, refusing, write_file
from oarlock.graph.files.replacing import replace_file
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.program import Program
from oarlock.graph.variable import Variable
from oarlock.paddle_files.checkpoints import Pickled, pickled
from oarlock.paddle_files.notes import CHECKSUM
from oarlock.paddle_files.optimizer_state import as_paddle_holds
from oarlock.paddle_files.tensor_files import is_tensor_file
from oarlock.scripts import mode
from oarlock.state_turns import at_rest
from oarlock.static import finding, marks, readers, saved_state, state_dicts, variable_files
from oarlock.static.file_sets import read_together, replace_files
from oarlock.static.readers import CHECKPOINT_SUFFIX, NAME_TABLE, OPTIMIZER_SUFFIX, WEIGHTS_SUFFIX, PathName

# In a .pdopt's note, the checksum of the weights that it was saved with.
_WEIGHTS = "weights_sha256"
# A path that ends in one of these stands for the .pdparams and the .pdopt of its prefix.
_PAIRS_NAMES = (WEIGHTS_SUFFIX, OPTIMIZER_SUFFIX, ".pdmodel")


def _file_for(given: PathName) -> Path:
    path = readers.with_suffix(given, "")
    if path.suffix in _PAIRS_NAMES:
        return path.with_suffix(WEIGHTS_SUFFIX)
    if mode.is_script and path.suffix != CHECKPOINT_SUFFIX:
        return readers.with_suffix(path, WEIGHTS_SUFFIX)
    return path if readers.has_paddles_suffix(path) else readers.with_suffix(path, CHECKPOINT_SUFFIX)


def write_checkpoint(program: Program, prefix: PathName, folder: PathName | None = None) -> None:
    """If the caller was given a `folder` and chose the prefix itself, that folder will mean this save too."""
    path = _file_for(prefix)
    superseded = finding.marks_for_state(prefix if folder is None else folder, path)
    with at_rest(variables := saved_state.state_of(program)):
        held = saved_state.held_arrays(variables, saved_state.needing_values(program))
        arrays = {str(name): array for name, array in held.items()}
        if program.global_block().has_var(RANDOM_STATE):
            arrays[RANDOM_STATE] = np.array(global_scope().random_counter(), np.int64)
        if path.suffix == CHECKPOINT_SUFFIX:
            names = list(arrays)
            schedules = saved_state.encoded_schedules(program, arrays)
            write_file(path, {"state": names, "schedules": schedules, **marks.as_field(superseded)}, arrays)
        else:
            wants_optimizer_file = mode.is_script or Path(prefix).suffix == OPTIMIZER_SUFFIX
            _write_pickles(program, path, arrays, superseded, wants_optimizer_file)


def _write_pickles(
    program: Program, path: Path, arrays: dict[str, Array], superseded: list[str], wants_optimizer_file: bool
) -> None:
    """Paddle sees the entries that it would have written itself, and the notes hold the rest."""
    random_state = {RANDOM_STATE: arrays.pop(RANDOM_STATE)} if RANDOM_STATE in arrays else {}
    for name, scheduler in program.schedules.items():
        arrays.setdefault(name, np.array(scheduler(), np.float64))
    forms = as_paddle_holds(arrays)

    def with_schedules(file: Pickled) -> Pickled:
        file.note.document["schedules"] = saved_state.encoded_schedules(program, file.note.tensors)
        return file

    def with_random_state(file: Pickled) -> Pickled:
        file.note.document.update(marks.as_field(superseded), state=list(random_state))
        file.note.tensors.update(random_state)
        return file

    if path.suffix != WEIGHTS_SUFFIX:
        replace_file(path, with_random_state(with_schedules(pickled(arrays, forms))).pieces())
        return
    parameters = {str(each.name): arrays.pop(each.name) for each in program.all_parameters()}
    beside = path.with_suffix(OPTIMIZER_SUFFIX)
    if not (arrays or wants_optimizer_file):
        # With nothing to put in its place, an older .pdopt is kept, but it does not go with these weights.
        superseded += marks.marks_for([beside] if beside.is_file() else [])
        replace_file(path, with_random_state(pickled(parameters, {})).pieces())
        return
    # Paddle 3 looks for a scheduler's rate among the parameters, and its older mode with the optimizer.
    rates = {name: forms.get(name, arrays)[name] for name in program.schedules}
    weights = with_random_state(pickled(parameters | rates, {}))
    weights.note.document["only_for_paddle"] = list(rates)
    optimizer = with_schedules(pickled(arrays, forms))
    optimizer.note.document.update({"state": [], _WEIGHTS: weights.note.document[CHECKSUM]})
    replace_files(path.parent, {beside: optimizer.pieces(), path: weights.pieces()})


class Checkpoint(NamedTuple):
    """`entries` are arrays by name, or all that a state dict holds."""

    entries: dict[str, Any]
    schedules: dict[str, dict[str, Any]]
    # Whether it is a checkpoint or a model in our format, which has all state in the form that we hold it.
    is_own: bool = False

    def arrays_for(self, variables: Sequence[Variable], required: Iterable[str]) -> dict[str, Array]:
        """Raises ValueError if one does not fit its variable, or one that is `required` is missing."""
        values = state_dicts.with_suffixes_of(variables, state_dicts.by_variable_name(self.entries))
        arrays = {
            name: np.asarray(each)
            for name, each in values.items()
            if isinstance(each, np.ndarray | np.generic)
        }
        copies = {} if self.is_own else state_dicts.copies_for(variables, arrays)
        return saved_state.matching(variables, arrays | copies, required, "it")


def read_checkpoint(path: Path, names: Collection[str] | None, with_schedules: bool = False) -> Checkpoint:
    """Reads what `find_state` found. A file that has nothing for `names` is not read; None asks for all."""
    if path.is_dir():
        return Checkpoint(variable_files.read_folder(path, names), {})
    if is_tensor_file(path) and not readers.has_own_suffix(path):
        return Checkpoint(variable_files.read_combined(path, names), {})
    if path.suffix not in (WEIGHTS_SUFFIX, OPTIMIZER_SUFFIX):
        return _read_file(path)[0]
    pair = [path.with_suffix(WEIGHTS_SUFFIX), path.with_suffix(OPTIMIZER_SUFFIX)]
    wanted = None if with_schedules or path.suffix == OPTIMIZER_SUFFIX else names
    return read_together(path.parent, lambda: pair, lambda: _read_pair(path, pair, wanted))


def _read_file(path: Path) -> tuple[Checkpoint, Mapping[str, Any]]:
    """With the file's document, if `static.save` wrote it."""
    saved, contents = readers.read_object(path)
    if not isinstance(saved, dict):
        raise ValueError(f"cannot load {path}: it holds a {type(saved).__name__}, not a state dict")
    if contents is None or "state" not in contents.document:
        return Checkpoint(saved, {}), {}
    with refusing(path):
        state = readers.state_in(contents)
    return Checkpoint(saved | state.arrays, state.schedules, is_container(path)), contents.document


def _read_pair(named: Path, pair: Sequence[Path], names: Collection[str] | None) -> Checkpoint:
    weights_path, optimizer_path = pair
    if not all(each.is_file() for each in pair):
        return _read_file(named)[0]
    weights, weights_document = _read_file(weights_path)
    with refusing(weights_path):
        found = {*state_dicts.by_variable_name(weights.entries), RANDOM_STATE}
    if names is not None and found.issuperset(names):
        return weights
    if marks.are_marked([optimizer_path], set(weights_document.get("supersedes", ()))):
        return weights if named == weights_path else _read_file(named)[0]
    optimizer, optimizer_document = _read_file(optimizer_path)
    checksums = weights_document.get(CHECKSUM), optimizer_document.get(_WEIGHTS)
    if all(checksums) and checksums[0] != checksums[1]:
        raise ValueError(
            f"cannot load {weights_path} with {optimizer_path}, since they are from different saves. Copy "
            "both files of one save, or load only the weights with var_list=program.all_parameters()"
        )
    entries = weights.entries | optimizer.entries
    tables = weights.entries.get(NAME_TABLE), optimizer.entries.get(NAME_TABLE)
    if isinstance(tables[0], dict) and isinstance(tables[1], dict):
        entries[NAME_TABLE] = tables[0] | tables[1]
    return Checkpoint(entries, optimizer.schedules)
