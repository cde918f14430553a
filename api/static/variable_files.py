"""A folder with a file for each variable, or one file for all. We write our format, and read Paddle's too."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oarlock.arguments import Array
from oarlock.executor.scope import global_scope
from oarlock.graph.dtypes import FLOAT64
from oarlock.graph.files.container import is_container, read_file, refusing, write_file
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.variable import Variable
from oarlock.importing.problems import blaming

# Paddle's files start with a version of 0, and ours with the length of their header.
_PADDLES_START = bytes(4)
MODEL_NAME = "__model__"
# Files in the same two formats that are not one variable's.
_OTHER_SUFFIXES = (".oarlock", ".oarlock-state", ".pdiparams", ".pdparams", ".pdopt")


def file_of(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(
            f"the variable {name!r} cannot have a file of its own, which would be outside {folder}"
        )
    return folder / name


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    write_file(path, {"state": list(arrays)}, dict(arrays))


def _is_paddles(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_PADDLES_START)) == _PADDLES_START


def files_in(folder: Path) -> Iterator[Path]:
    for path in folder.rglob("*"):
        is_candidate = path.is_file() and path.suffix not in _OTHER_SUFFIXES and path.name[0] != "."
        if is_candidate and (_is_paddles(path) or is_container(path)):
            yield path


def read_folder(folder: Path) -> dict[str, Array]:
    """Each variable that has a file there, by that file's name."""
    arrays = {}
    for path in sorted(files_in(folder)):
        name = path.relative_to(folder).as_posix()
        if _is_paddles(path):
            from oarlock.paddle_files.parameters import read_variable

            with refusing(path):
                array = read_variable(path)
        else:
            array = read_file(path).tensors.get(name)
        if array is None:
            raise ValueError(
                f"cannot load {path}: it is not the file of one variable of that name. If it holds them all, "
                "pass it as the filename of fluid.io.load_params or load_persistables"
            )
        arrays[name] = array
    return arrays


def read_arrays(path: Path, variables: Sequence[Variable]) -> Mapping[str, Array]:
    """Paddle's file has no names, so it must hold exactly these variables."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    if not _is_paddles(path):
        return read_file(path).tensors
    with refusing(path):
        return _read_paddles(path, [each for each in variables if each.name != RANDOM_STATE])


def _read_paddles(path: Path, variables: Sequence[Variable]) -> dict[str, Array]:
    from oarlock.paddle_files.nodes import Declared, Source
    from oarlock.paddle_files.parameters import read_parameters

    # An optimizer's rate and its powers of beta.
    scalars = {each.name for each in variables if each.dtype == FLOAT64 and not each.ndim}
    types = {each.name: Declared(each.dtype.name, tuple(each.shape)) for each in variables}
    types |= dict.fromkeys(scalars, Declared("float32", (1,)))
    arrays = read_parameters(path, [Source(name, name, declared) for name, declared in types.items()])
    return arrays | {name: np.array(arrays[name].item(), FLOAT64) for name in scalars}


def import_paddles_model(path: Path, parameters: Path | None) -> list[Any]:
    """Without `parameters`, each weight is in a file of its own beside the model."""
    from oarlock.paddle_files.building import import_model
    from oarlock.paddle_files.pdmodel import read_pdmodel

    if parameters is not None:
        return import_model(path, parameters, global_scope())
    with refusing(path), blaming("reading the file"):
        names = sorted(weight.name for weight in read_pdmodel(path.read_bytes()).weights)
    with tempfile.TemporaryDirectory() as scratch:
        # The file for all is these files back to back.
        with (joined := Path(scratch, "parameters")).open("wb") as whole:
            for name in names:
                if not (single := file_of(path.parent, name)).is_file():
                    raise FileNotFoundError(
                        f"there is no file {single}; if all weights are in one file, pass params_filename"
                    )
                with single.open("rb") as part:
                    shutil.copyfileobj(part, whole)
        return import_model(path, joined, global_scope())
