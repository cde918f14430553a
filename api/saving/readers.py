"""The names of saved files, and reading one file with the reader for its format."""

import os
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from oarlock.arguments import Array
from oarlock.graph.files.container import Contents, is_container, read_file, refusing
from oarlock.graph.files.from_json import Model, program_from_json
from oarlock.graph.files.values import decode, expect, named_tensor
from oarlock.importing.paddle.checkpoints import read_pickled
from oarlock.importing.paddle.tensor_files import is_tensor_file
from oarlock.saving import marks, saved_regularizers, variable_files
from oarlock.saving.suffixes import OWN_SUFFIXES

# Where a layer's state dict lists the variable's name for each of its keys, such as "features.0.weight".
NAME_TABLE = "StructuredToParameterName@@"
PathName: TypeAlias = str | os.PathLike[str]


class State(NamedTuple):
    """Variables' values by name, and each scheduler's `state_dict` by the name of the variable it sets."""

    arrays: dict[str, Array]
    schedules: dict[str, dict[str, Any]]


def path_text(path: PathName) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise TypeError(f"the path must be a string or a pathlib.Path, but it is {path!r}")
    return text


def with_suffix(prefix: PathName, suffix: str) -> Path:
    """The file of a prefix, which may end in the suffix already."""
    name = path_text(prefix)
    if os.path.basename(name) in ("", ".", ".."):
        raise ValueError(f"the path must end in a file's name, as in 'folder/model', but it is {name!r}")
    return Path(name.removesuffix(suffix) + suffix)


def state_in(contents: Contents) -> State:
    document, tensors = contents
    names = expect(document.get("state"), list, "'state'")
    schedules = {
        name: expect(decode(state, tensors), dict, "a scheduler's state")
        for name, state in expect(document.get("schedules", {}), dict, "'schedules'").items()
    }
    return State({name: named_tensor(name, tensors) for name in names}, schedules)


def read_own_model(path: Path) -> tuple[Model, Contents]:
    contents = read_file(path)
    with refusing(path):
        if "program" not in contents.document:
            raise ValueError("it is a checkpoint, which has no program; read it with static.load")
        expect(contents.document.get(marks.FIELD, []), list, f"{marks.FIELD!r}")
        model = program_from_json(contents.document["program"], contents.tensors, path.name)
        saved_regularizers.restore(model.program, contents.document.get("regularizers", {}))
        return model, contents


def read_object(path: Path, offset: int = 0) -> tuple[Any, Contents | None]:
    """The saved object, and the file's contents or note if Oarlock wrote one with state in it.

    The format is detected from the bytes, since release 0.1.0 wrote ours under Paddle's names too. `offset`
    is where a pickle's trailer starts, to read that instead.
    """
    if not (path.suffix in OWN_SUFFIXES or is_container(path)):
        if is_tensor_file(path):
            return variable_files.read_whole(path), None
        with refusing(path):
            saved, note = read_pickled(path, offset)
            for name in [] if note is None else note.document.get("only_for_paddle", []):
                del saved[name]
            return saved, note
    contents = read_file(path)
    with refusing(path):
        if "object" not in contents.document:
            return state_in(contents).arrays, contents
        return _writable(decode(contents.document["object"], contents.tensors)), None


def _writable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value.flags.writeable = True
    elif isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            _writable(member)
    return value
