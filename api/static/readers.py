"""Finding the file that a path or prefix means, and reading it with the reader for its format."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

from oarlock.arguments import Array
from oarlock.graph.files.container import Contents, read_file, refusing
from oarlock.graph.files.from_json import Model, program_from_json
from oarlock.graph.files.values import decode, expect, named_tensor

MODEL_SUFFIX, CHECKPOINT_SUFFIX = ".oarlock", ".oarlock-state"
PARAMETERS_SUFFIX = ".pdiparams"
# In the order in which a prefix tries them.
MODEL_SUFFIXES = (MODEL_SUFFIX, ".onnx", ".pdmodel", ".json")
PathName: TypeAlias = str | os.PathLike[str]
Read = TypeVar("Read")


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


def read(prefix: PathName, readers: Mapping[str, Callable[[Path], Read]]) -> tuple[Path, Read]:
    """A path that has one of the readers' suffixes is that file. Otherwise the first that exists is read."""
    candidates = [(with_suffix(prefix, suffix), reader) for suffix, reader in readers.items()]
    for path, reader in sorted(candidates, key=lambda candidate: candidate[0] != Path(prefix)):
        if path.is_file():
            return path, reader(path)
    hint = "; the path is a folder, so add the name that was saved in it" if Path(prefix).is_dir() else ""
    raise FileNotFoundError(f"there is no file {candidates[0][0]}{hint}")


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


def _read_state(path: Path) -> State:
    contents = read_file(path)
    with refusing(path):
        return _state(contents)


def read_own_model(path: Path) -> tuple[Model, State]:
    contents = read_file(path)
    with refusing(path):
        if "program" not in contents.document:
            raise ValueError("it is a checkpoint, which has no program; read it with static.load")
        return program_from_json(contents.document["program"], contents.tensors, path.name), _state(contents)


def _unsupported(kind: str, advice: str) -> Callable[[Path], NoReturn]:
    def refuse(path: Path) -> NoReturn:
        raise NotImplementedError(f"{path} is {kind}, which Oarlock does not read; {advice}")

    return refuse


STATE_READERS: dict[str, Callable[[Path], State]] = {
    CHECKPOINT_SUFFIX: _read_state,
    MODEL_SUFFIX: _read_state,
    ".pdparams": _unsupported(
        "a Paddle checkpoint", "read it with Paddle and pass its arrays to static.set_program_state"
    ),
}
