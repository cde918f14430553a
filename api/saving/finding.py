"""Which file a path means. Every loader asks here, and so does every save whose path is not a full name.

A full name means that file. A prefix or a folder means the one file that fits it. If several fit, those that
another has marked as superseded drop out, and if several are still left, that is an error. A save marks
the other files that its path could mean, so what is saved to a path comes back from it.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from oarlock.arguments import refuse
from oarlock.compat import mode
from oarlock.graph.files.container import is_container, read_file
from oarlock.importing.paddle.checkpoints import is_pickle
from oarlock.importing.paddle.tensor_files import has_note, is_tensor_file
from oarlock.saving import variable_files
from oarlock.saving.file_sets import finish_killed_saves
from oarlock.saving.fluid_folders import FLUID_MODEL
from oarlock.saving.marks import FIELD, REPLACES, are_marked, marks_for, marks_in
from oarlock.saving.readers import PathName, path_text
from oarlock.saving.suffixes import (
    CHECKPOINT_SUFFIX,
    MODEL_SUFFIX,
    MODEL_SUFFIXES,
    ONNX_SUFFIX,
    OPTIMIZER_SUFFIX,
    OWN_SUFFIXES,
    PAIR_SUFFIXES,
    PARAMETERS_SUFFIX,
    PROGRAM_SUFFIXES,
    WEIGHTS_SUFFIX,
)

_STATE_SUFFIXES = (CHECKPOINT_SUFFIX, WEIGHTS_SUFFIX)
# What fleet calls a folder's model and its checkpoint.
FLEET_MODEL, FLEET_STATE = "model", "persistables"


class _Candidates(NamedTuple):
    """What a path could mean. One of `others` counts only if all of `likely` are superseded."""

    likely: list[Path]
    others: Sequence[Path] = ()


def _choose(given: PathName, what: str, candidates: _Candidates) -> Path | None:
    everything = [*candidates.likely, *candidates.others]
    if len(everything) < 2:
        return everything[0] if everything else None
    marks = marks_in(file for each in everything for file in _marked_files(each))
    left = [each for each in everything if not are_marked(_files_of(each), marks)] or everything
    left = [each for each in left if each in candidates.likely] or left
    if len(left) > 1:
        home = Path(given) if all(each.parent == Path(given) for each in left) else Path(given).parent
        names = ", ".join(os.path.relpath(each, home) + os.sep * each.is_dir() for each in left)
        advice = "move all but one away" if Path(given) in left and Path(given).is_file() else "name one"
        raise ValueError(f"{os.fspath(given)} could mean several {what}, so {advice} of them: {names}")
    return left[0]


def _marked_files(candidate: Path) -> list[Path]:
    return variable_files.files_in(candidate) if candidate.is_dir() else [candidate]


def _files_of(candidate: Path) -> list[Path]:
    """All files that loading `candidate` reads, so that new weights for an old program are a change."""
    if candidate.is_dir():
        return variable_files.files_in(candidate)
    if candidate.suffix == WEIGHTS_SUFFIX:
        return _existing(candidate, candidate.with_suffix(OPTIMIZER_SUFFIX))
    if candidate.suffix in PROGRAM_SUFFIXES:
        return _existing(candidate, candidate.with_suffix(PARAMETERS_SUFFIX))
    if is_paddles_program(candidate):
        weights = filter(is_tensor_file, variable_files.files_in(candidate.parent))
        return [candidate, *(each for each in weights if not has_note(each))]
    return [candidate]


def _marks_over(rivals: Iterable[Path], written: Path) -> list[str]:
    # A file that the save writes through a link is replaced, not superseded.
    kept = (each for each in rivals if os.path.realpath(each) != os.path.realpath(written))
    return marks_for(dict.fromkeys(file for each in kept for file in _files_of(each)))


def _existing(*paths: Path) -> list[Path]:
    return [path for path in paths if path.is_file()]


def _with_each(prefix: Path, suffixes: Iterable[str]) -> list[Path]:
    return _existing(*(Path(f"{prefix}{suffix}") for suffix in suffixes))


def _names_folder(given: PathName) -> bool:
    return os.path.basename(path_text(given)) in ("", ".", "..")


def _states_in(folder: Path) -> list[Path]:
    """The saved states in a folder. The folder itself is one if it holds files of single variables."""
    variables = [folder] if variable_files.files_in(folder) else []
    return variables + _with_each(folder / FLEET_STATE, _STATE_SUFFIXES)


def _states_at(given: PathName) -> _Candidates:
    path = Path(path_text(given))
    finish_killed_saves(path.parent)
    finish_killed_saves(path)
    if _names_folder(given):
        return _Candidates(_states_in(path))
    by_prefix = _with_each(path, _STATE_SUFFIXES)
    if not path.is_file():
        return _Candidates(by_prefix + _states_in(path))
    if path.suffix in (*OWN_SUFFIXES, *PAIR_SUFFIXES) or _is_inference_model(path):
        return _Candidates([path], by_prefix)
    is_state = is_container(path) or is_pickle(path) or is_tensor_file(path)
    return _Candidates([path, *by_prefix] if is_state else by_prefix)


def _is_inference_model(path: Path) -> bool:
    """Whether the file is a model. Paddle's `static.save` also writes a program, but no .pdiparams."""
    if path.suffix in PROGRAM_SUFFIXES:
        return path.with_suffix(PARAMETERS_SUFFIX).is_file() and is_paddles_program(path)
    return path.suffix.lower() in (MODEL_SUFFIX, ONNX_SUFFIX)


def _model_for_state(given: PathName) -> Path | None:
    likely, others = ([*filter(_is_inference_model, each)] for each in _models_at(given))
    found = _choose(given, "models", _Candidates(likely, others))
    return found and _as_script_means(found)


def _prefix_of(given: PathName) -> PathName:
    """The path without a suffix of Paddle's, since Paddle accepts any of its files' names as the prefix."""
    path = Path(given)
    is_paddles = path.suffix in (*PAIR_SUFFIXES, *PROGRAM_SUFFIXES, PARAMETERS_SUFFIX)
    return path.with_suffix("") if is_paddles and not (_names_folder(given) or path.is_dir()) else given


def _checkpoint_at(given: PathName) -> Path | None:
    found, suffix = _choose(given, "checkpoints", _states_at(given)), Path(given).suffix
    # In a script, the name of an inference model's program also refers to the checkpoint with that prefix.
    is_prefix = found is None or (mode.is_script and found.suffix in PROGRAM_SUFFIXES)
    if is_prefix and suffix != PARAMETERS_SUFFIX and (prefix := _prefix_of(given)) != given:
        at_prefix = _Candidates(_with_each(Path(prefix), _STATE_SUFFIXES))
        return _choose(prefix, "checkpoints", at_prefix) or found
    return found


def find_state(given: PathName) -> Path:
    """The checkpoint or folder of variables that a path means; failing that, a model, for its weights."""
    path = Path(given)
    if found := _checkpoint_at(given):
        if mode.is_script and found.suffix == PARAMETERS_SUFFIX:
            programs = _only_models(_with_each(found.with_suffix(""), PROGRAM_SUFFIXES))
            return next((own for each in programs if (own := _as_script_means(each)) != each), found)
        return _as_script_means(found)
    if variable_files.files_in(path, at_any_depth=True):
        return path
    if found := _model_for_state(prefix := _prefix_of(given)):
        return found
    if _names_folder(given):
        raise FileNotFoundError(f"there is no checkpoint in {path}; add the name that was saved in it")
    if path.is_file():
        return path
    if (path := Path(prefix)).suffix in (*OWN_SUFFIXES, ONNX_SUFFIX):
        raise FileNotFoundError(f"there is no file {path}")
    hint = "; the path is a folder, so add the name that was saved in it" if path.is_dir() else ""
    raise FileNotFoundError(
        f"there is no file {path}{CHECKPOINT_SUFFIX}, nor {path.name}{WEIGHTS_SUFFIX}{hint}"
    )


def find_state_in(folder: Path) -> Path:
    """The folder itself, for its files of variables, unless a checkpoint in it is what was saved there."""
    finish_killed_saves(folder)
    return _choose(folder, "checkpoints", _Candidates(_states_in(folder))) or folder


def marks_for_state(given: PathName, written: Path) -> list[str]:
    """The marks that a save to `given` must write, so that `find_state(given)` finds `written`."""
    # A script's save to `m.pdparams` is a checkpoint of its own, and that name still means `m`, as in Paddle.
    if mode.is_script and Path(given).suffix in PAIR_SUFFIXES and Path(given).is_file():
        return []
    return _marks_over(_states_at(given).likely, written)


def is_paddles_program(path: Path) -> bool:
    """Whether the file starts like a program of Paddle's, and is not, say, a JSON file of settings.

    A .pdmodel starts with the protobuf tag of its first block.
    """
    with path.open("rb") as file:
        start = file.read(256)
    if path.suffix == ".json":
        return b'"base_code"' in start
    return start.startswith(b"\x0a") and not is_container(path)


def _only_models(paths: Iterable[Path]) -> list[Path]:
    return [each for each in paths if each.suffix != ".json" or is_paddles_program(each)]


def _models_in(folder: Path) -> list[Path]:
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    fitting = (each for each in files if each.suffix.lower() in MODEL_SUFFIXES or each.name == FLUID_MODEL)
    # macOS leaves a hidden `._model.onnx` beside `model.onnx` in archives and on foreign disks.
    return _only_models(each for each in _existing(*fitting) if not each.name.startswith("."))


def _models_at(given: PathName) -> _Candidates:
    path = Path(path_text(given))
    if _names_folder(given):
        return _Candidates(_models_in(path))
    by_prefix = _only_models(_with_each(path, MODEL_SUFFIXES))
    if not path.is_file():
        return _Candidates(by_prefix + _models_in(path))
    if path.suffix.lower() in MODEL_SUFFIXES:
        return _Candidates([path], by_prefix)
    if path.suffix == PARAMETERS_SUFFIX:
        return _Candidates(_only_models(_with_each(path.with_suffix(""), PROGRAM_SUFFIXES)), by_prefix)
    return _Candidates([path, *by_prefix] if is_paddles_program(path) else by_prefix)


def _as_script_means(model: Path) -> Path:
    """Our model, if a script saved it in place of this program of Paddle's, and otherwise `model`.

    A script loads by the names of the files that its `save_inference_model` would have written under Paddle.
    """
    if mode.is_script and model.suffix in PROGRAM_SUFFIXES:
        for own in _existing(model.with_suffix(MODEL_SUFFIX)):
            if are_marked(_files_of(model), marks_in([own], REPLACES), REPLACES):
                return own
            if FIELD not in read_file(own).document:
                raise ValueError(
                    f"in a script, {model} could also mean {own}, which release 0.1.0 saved with no record "
                    f"of which is newer; pass {own.name}, save the model again, or move one of them away"
                )
    return model


def find_model(given: PathName, any_name: bool = False) -> Path:
    """The model that a name, a prefix or a folder means. With `any_name`, a file needs no known suffix."""
    if found := _choose(given, "models", _models_at(given)):
        return _as_script_means(found)
    path = Path(given)
    if path.suffix in (*PROGRAM_SUFFIXES, PARAMETERS_SUFFIX):
        at_prefix = _only_models(_with_each(path.with_suffix(""), MODEL_SUFFIXES))
        if found := _choose(path.with_suffix(""), "models", _Candidates(at_prefix)):
            return found
    endings = ", ".join(MODEL_SUFFIXES)
    if path.is_dir():
        raise FileNotFoundError(f"the folder {path} holds no model ({endings})")
    if path.is_file() and not (any_name or path.suffix == CHECKPOINT_SUFFIX):
        raise ValueError(f"{path} is not a model, as its name ends in none of {endings}")
    # These are not models, but their readers give a more specific error.
    if last_resorts := _with_each(path, ("", ".json", CHECKPOINT_SUFFIX)):
        return last_resorts[0]
    nor = "" if path.suffix in MODEL_SUFFIXES else f", nor one with any of {endings} added"
    raise FileNotFoundError(f"there is no file {path}{nor}")


def find_fluid_model(folder: Path) -> Path:
    """The model that fluid or fleet saves in a folder when it is given no name for it."""
    path = folder / FLUID_MODEL
    likely = _with_each(path, ("", MODEL_SUFFIX))
    if found := _choose(
        path, "models", _Candidates(likely, _with_each(folder / FLEET_MODEL, [MODEL_SUFFIX]))
    ):
        return found
    raise FileNotFoundError(f"there is no file {path}, nor {path.name}{MODEL_SUFFIX} beside it")


def find_parameters(named: Path, model: Path, parameters: Path | None) -> Path | None:
    """Where the weights of `model` are, which `find_model` found for the path `named`.

    `parameters` is the file that the user named, if any. Our own model holds its weights. Unless it was asked
    for by its full name, the result is then the file or folder where fluid's functions may have saved later
    ones.
    """
    if model.suffix == MODEL_SUFFIX and model != named:
        if parameters in (None, model.with_suffix(PARAMETERS_SUFFIX)):
            return model.parent
        # Fluid's `save_inference_model` takes both names, and writes one file.
        if model.stem == named.name:
            return parameters
    if parameters is None:
        return None
    if model.suffix.lower() in (*OWN_SUFFIXES, ONNX_SUFFIX):
        refuse("load_inference_model", f"{model.name} holds its parameters", params_filename=parameters)
    if found := _with_each(parameters, ("", PARAMETERS_SUFFIX)):
        return found[0]
    # A model with no weights has no such file.
    if parameters == model.with_suffix(PARAMETERS_SUFFIX):
        return parameters
    raise FileNotFoundError(f"there is no file {parameters}")


def marks_for_model(given: PathName, written: Path) -> list[str]:
    """The marks that a save to `given` must write, so that `find_model(given)` finds `written`."""
    rivals = _models_at(given).likely
    marks = _marks_over(rivals, written)
    if mode.is_script:
        paddles = (each for each in rivals if each.suffix in PROGRAM_SUFFIXES)
        replaced = (each for each in paddles if each.with_suffix(MODEL_SUFFIX) == written)
        marks += marks_for((file for each in replaced for file in _files_of(each)), REPLACES)
    return marks
