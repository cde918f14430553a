"""Finding the file that a path or prefix means, and reading it with the reader for its format."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from oarlock.arguments import Array
from oarlock.graph.files.container import Contents, is_container, read_file, refusing
from oarlock.graph.files.from_json import Model, program_from_json
from oarlock.graph.files.values import decode, expect, named_tensor
from oarlock.static import variable_files

MODEL_SUFFIX, CHECKPOINT_SUFFIX = ".oarlock", ".oarlock-state"
PARAMETERS_SUFFIX, WEIGHTS_SUFFIX, OPTIMIZER_SUFFIX = ".pdiparams", ".pdparams", ".pdopt"
# Where a layer's state dict lists the variable's name for each of its keys, such as "features.0.weight".
NAME_TABLE = "StructuredToParameterName@@"
# In the order in which a prefix tries them.
MODEL_SUFFIXES = (MODEL_SUFFIX, ".onnx", ".pdmodel", ".json")
PathName: TypeAlias = str | os.PathLike[str]


class State(NamedTuple):
    """Variables' values by name, and each scheduler's `state_dict` by the name of the variable it sets."""

    arrays: dict[str, Array]
    schedules: dict[str, dict[str, Any]]


def with_suffix(prefix: PathName, suffix: str) -> Path:
    """The file of a prefix, which may end in the suffix already."""
    name = os.fspath(prefix) if isinstance(prefix, os.PathLike) else prefix
    if not isinstance(name, str):
        raise TypeError(f"the path must be a string or a pathlib.Path, but it is {prefix!r}")
    if os.path.basename(name) in ("", ".", ".."):
        raise ValueError(f"the path must end in a file's name, as in 'folder/model', but it is {name!r}")
    return Path(name.removesuffix(suffix) + suffix)


def find_model(given: PathName) -> Path:
    """The model that a file's name, a prefix or a folder stands for."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"the path must be a string or a pathlib.Path, but it is {given!r}")
    path, suffixes = Path(given), (*MODEL_SUFFIXES, CHECKPOINT_SUFFIX)
    if path.suffix in suffixes and path.is_file():
        return path
    prefix = os.fspath(given).removesuffix(PARAMETERS_SUFFIX)
    if found := [file for suffix in suffixes if (file := Path(prefix + suffix)).is_file()]:
        return found[0]
    if path.is_dir():
        return _only_model(path)
    endings = ", ".join(MODEL_SUFFIXES)
    if path.is_file():
        raise ValueError(f"{path} is not a model, as its name ends in none of {endings}")
    nor = "" if path.suffix in suffixes else f", nor one with any of {endings} added"
    raise FileNotFoundError(f"there is no file {path}{nor}")


def _only_model(folder: Path) -> Path:
    files = sorted(file for file in folder.iterdir() if file.suffix in MODEL_SUFFIXES and file.is_file())
    # Paddle may save one model in both of its formats, and folders hold settings in JSON too.
    models = [
        file
        for file in files
        if file.suffix != ".json" or (file.with_suffix(".pdmodel") not in files and _is_paddles_json(file))
    ]
    if not models and (fluids := folder / variable_files.MODEL_NAME).is_file():
        return fluids
    if not models:
        raise FileNotFoundError(f"the folder {folder} holds no model ({', '.join(MODEL_SUFFIXES)})")
    if len(models) > 1:
        names = ", ".join(file.name for file in models)
        raise ValueError(f"the folder {folder} holds several models, so name one of them: {names}")
    return models[0]


def _is_paddles_json(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"base_code"' in file.read(256)


def find_named(folder: PathName, name: str, suffixes: Sequence[str]) -> Path:
    """The file that `model_filename` or `params_filename` names, with or without its suffix."""
    for suffix in ("", *suffixes):
        if (path := Path(folder, name + suffix)).is_file():
            return path
    raise FileNotFoundError(f"there is no file {Path(folder, name)}")


def _state(contents: Contents) -> State:
    document, tensors = contents
    names = expect(document.get("state"), list, "'state'")
    schedules = {
        name: expect(decode(state, tensors), dict, "a scheduler's state")
        for name, state in expect(document.get("schedules", {}), dict, "'schedules'").items()
    }
    return State({name: named_tensor(name, tensors) for name in names}, schedules)


def read_own_state(path: Path) -> State:
    contents = read_file(path)
    with refusing(path):
        return _state(contents)


def is_own(path: Path) -> bool:
    return path.suffix in (CHECKPOINT_SUFFIX, MODEL_SUFFIX)


def read_own_model(path: Path) -> tuple[Model, State]:
    contents = read_file(path)
    with refusing(path):
        if "program" not in contents.document:
            raise ValueError("it is a checkpoint, which has no program; read it with static.load")
        return program_from_json(contents.document["program"], contents.tensors, path.name), _state(contents)


def read_object(path: Path) -> Any:
    """What `oarlock.save` or Paddle wrote. Scripts give both the same names, so the contents decide."""
    if not is_container(path):
        from oarlock.paddle_files.checkpoints import read_checkpoint

        with refusing(path):
            return read_checkpoint(path)
    contents = read_file(path)
    with refusing(path):
        if "object" not in contents.document:
            return _state(contents).arrays
        return _writable(decode(contents.document["object"], contents.tensors))


def _writable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value.flags.writeable = True
    elif isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            _writable(member)
    return value


def read_state_dict(path: Path) -> dict[str, Any]:
    """A .pdparams together with the .pdopt beside it, if there is one. Any other file stands alone."""
    if path.is_dir():
        return variable_files.read_folder(path)
    files, merged = [path], dict[str, Any]()
    if path.suffix == WEIGHTS_SUFFIX and path.with_suffix(OPTIMIZER_SUFFIX).is_file():
        files.append(path.with_suffix(OPTIMIZER_SUFFIX))
    for file in files:
        if not isinstance(saved := read_object(file), dict):
            raise ValueError(f"cannot load {file}: it holds a {type(saved).__name__}, not a state dict")
        if isinstance(earlier := merged.get(NAME_TABLE), dict) and isinstance(saved.get(NAME_TABLE), dict):
            saved[NAME_TABLE] = earlier | saved[NAME_TABLE]
        merged |= saved
    return merged


def later_saved(own: Path, paddles: Path) -> Path | None:
    """Under Paddle a script's save would have replaced Paddle's file, so the later of the two counts."""
    found = [path for path in (own, paddles) if path.is_file()]
    later = max(found, key=lambda path: path.stat().st_mtime_ns, default=None)
    if len(found) > 1:
        warnings.warn(
            f"both {own} and {paddles} exist; reading {later}, which was saved last. Move one away to choose",
            stacklevel=4,
        )
    return later


def find_state(given: PathName) -> Path:
    """The checkpoint that a prefix or a file's name stands for, else our model or a folder of variables."""
    is_folder = isinstance(given, str | os.PathLike) and any(variable_files.files_in(Path(given)))
    path = with_suffix(os.path.abspath(given) if is_folder else given, "")
    if is_own(path) and path.is_file():
        return path
    # As in Paddle, the name of any file that its `static.save` writes stands for the prefix.
    is_paddles = path.suffix in (WEIGHTS_SUFFIX, OPTIMIZER_SUFFIX, ".pdmodel")
    prefix = path.with_suffix("") if is_paddles else path
    own, model = with_suffix(prefix, CHECKPOINT_SUFFIX), with_suffix(prefix, MODEL_SUFFIX)
    if found := later_saved(own, paddles := with_suffix(prefix, WEIGHTS_SUFFIX)):
        return found
    if model.is_file():
        return model
    if is_folder or (path.suffix == OPTIMIZER_SUFFIX and path.is_file()):
        return path
    hint = "; the path is a folder, so add the name that was saved in it" if path.is_dir() else ""
    raise FileNotFoundError(f"there is no file {own}, nor {paddles.name}{hint}")
