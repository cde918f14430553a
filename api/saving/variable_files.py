"""A folder with a file for each variable, or one file for all.

They are written in Paddle's format. Release 0.1.0 wrote them in ours, so both are read.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oarlock.arguments import Array
from oarlock.executor.runtime.scope import global_scope
from oarlock.graph.dtypes import INT64, WIDE_UNSIGNED
from oarlock.graph.files.container import is_container, read_file, refusing
from oarlock.graph.files.replacing import Pieces, replace_file
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.importing.paddle.optimizer_state import as_paddle_holds, unused_means
from oarlock.importing.paddle.tensor_files import has_note, is_tensor_file, read_noted, tensor_pieces
from oarlock.importing.problems import blaming
from oarlock.saving import marks
from oarlock.saving.file_sets import is_half_replaced, read_together, replace_files
from oarlock.saving.suffixes import OWN_SUFFIXES, PAIR_SUFFIXES, PARAMETERS_SUFFIX

# Files in the same two formats that are not one variable's.
_OTHER_SUFFIXES = (*OWN_SUFFIXES, *PAIR_SUFFIXES, PARAMETERS_SUFFIX)
# These bytes are near the start of a container that lists variables. A state dict and other programs'
# safetensors files lack them.
_LISTS_STATE = rb"\"state\":[\""


def file_of(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(
            f"the variable {name!r} cannot have a file of its own, which would be outside {folder}"
        )
    return folder / name


def _for_paddle(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The arrays in fluid's form, which has no master weights and no 0-d tensors, not even for the rate.

    Nor has it unsigned integers wider than a byte, so those become int64.
    """
    forms = as_paddle_holds(arrays, with_masters=False).values()
    signed = {name: array.astype(INT64) for name, array in arrays.items() if array.dtype in WIDE_UNSIGNED}
    return {
        **arrays,
        **signed,
        **{name: np.atleast_1d(array) for form in forms for name, array in form.items()},
    }


def _pieces(shown: Mapping[str, Array], arrays: Mapping[str, Array], **fields: Any) -> Pieces:
    exact = {name: array for name, array in arrays.items() if shown.get(name) is not array}
    return tensor_pieces(shown, exact, **fields)


def write_folder(folder: Path, arrays: Mapping[str, Array], superseded: Sequence[str]) -> None:
    files: dict[Path, Pieces] = {}
    for name, array in _for_paddle(arrays).items():
        pieces = _pieces({name: array}, {name: arrays.get(name, array)}, **marks.as_field(superseded))
        if files.setdefault(file_of(folder, name), pieces) is not pieces:
            raise ValueError(f"the variable {name!r} would share its file with another; pass a filename")
    replace_files(folder, files)


def write_combined(path: Path, arrays: Mapping[str, Array], superseded: Sequence[str]) -> None:
    """Writes one file for all. Paddle matches tensors by order, so the random state goes in the note."""
    shown = {name: each for name, each in _for_paddle(arrays).items() if name != RANDOM_STATE}
    replace_file(path, _pieces(shown or arrays, arrays, **marks.as_field(superseded)) if arrays else [])


def _holds_variables(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file() and path.suffix not in _OTHER_SUFFIXES:
            with path.open("rb") as file:
                return is_tensor_file(path) or (is_container(path) and _LISTS_STATE in file.read(256))
    return False


def files_in(folder: Path, at_any_depth: bool = False) -> list[Path]:
    """The files of variables, but no hidden ones. A name with a slash has its file in a subfolder."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [each for each in folders if at_any_depth and not each.startswith(".")]
        found += [Path(parent, each) for each in names if not each.startswith(".")]
    return sorted(filter(_holds_variables, found))


def _read(path: Path) -> dict[str, Array] | list[Array]:
    """The file's arrays: by name if Oarlock wrote it, and otherwise in their order."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    if not path.stat().st_size:
        return []
    if not is_tensor_file(path):
        return read_file(path).tensors
    if has_note(path):
        with refusing(path):
            return read_noted(path).tensors
    from oarlock.importing.paddle.parameters import read_tensors

    with refusing(path):
        return read_tensors(path)


def _arrays_in(path: Path) -> list[Array]:
    return list(found.values()) if isinstance(found := _read(path), dict) else found


def _not_one_variable(path: Path) -> ValueError:
    return ValueError(
        f"cannot load {path}: it is not the file of one variable. If it holds them all, pass it as the "
        "filename of fluid.io.load_params or load_persistables"
    )


def read_variable(path: Path) -> Array:
    if len(arrays := _arrays_in(path)) != 1:
        raise _not_one_variable(path)
    return arrays[0]


def read_whole(path: Path) -> Array | dict[str, Array]:
    """The array of a file that has one, or else the arrays by name."""
    if len(found := _read(path)) == 1:
        return next(iter(found.values() if isinstance(found, dict) else found))
    if not isinstance(found, dict):
        raise _not_one_variable(path)
    return found


def read_combined(path: Path, names: Collection[str] | None) -> dict[str, Array]:
    """A file that Paddle wrote has no names, so it must hold exactly these, in their sorted order."""
    if isinstance(found := _read(path), dict):
        return found
    if names is None:
        raise ValueError(f"cannot load {path}: its tensors have no names, so list them in var_list")
    ordered = sorted({*names, *unused_means(set(names)).values()} - {RANDOM_STATE})
    if len(ordered) != len(found):
        raise ValueError(
            f"cannot load {path}: it has {len(found)} tensors with no names, and {len(ordered)} variables "
            "are to be loaded; choose just those that were saved"
        )
    return dict(zip(ordered, found, strict=True))


def read_folder(folder: Path, names: Collection[str] | None) -> dict[str, Array]:
    """Each of the variables that has a file there, or all that have one if `names` is None."""
    if names is None:
        names = [each.relative_to(folder).as_posix() for each in files_in(folder, at_any_depth=True)]
    paths = {str(name): file_of(folder, name) for name in names}

    def read() -> dict[str, Array]:
        if is_half_replaced(folder):
            raise ValueError(
                f"cannot load {folder}: a save was killed halfway, and cannot be completed there; copy the "
                "folder, with its hidden files, to a place that you can write to"
            )
        return {name: read_variable(path) for name, path in paths.items() if path.is_file()}

    return read_together(folder, paths.values, read)


def refuse_combined_files(folder: Path, names: Collection[str]) -> None:
    """Raises if the folder also has a file of several variables, which the user could mean just as well."""
    for other in sorted(set(files_in(folder)).difference(file_of(folder, name) for name in names)):
        try:
            count = len(_arrays_in(other))
        except (OSError, ValueError):
            continue
        if count > 1:
            raise _not_one_variable(other)


def import_paddles_model(path: Path, parameters: Path | None) -> list[Any]:
    """Loads Paddle's inference model. Without `parameters`, each weight has its own file beside the model."""
    from oarlock.importing.paddle.building import import_model
    from oarlock.importing.paddle.pdmodel import read_pdmodel

    if parameters is not None:
        require_undamaged(parameters)
        return import_model(path, parameters, global_scope())
    with refusing(path), blaming("reading the file"):
        names = sorted(weight.name for weight in read_pdmodel(path.read_bytes()).weights)
    with tempfile.TemporaryDirectory() as scratch:
        # A combined file is just the single files back to back.
        with (joined := Path(scratch, "parameters")).open("wb") as whole:
            for name in names:
                if not (single := file_of(path.parent, name)).is_file():
                    raise FileNotFoundError(
                        f"there is no file {single}; if all weights are in one file, pass params_filename"
                    )
                require_undamaged(single)
                with single.open("rb") as part:
                    shutil.copyfileobj(part, whole)
        return import_model(path, joined, global_scope())


def require_undamaged(path: Path) -> None:
    """Verifies the checksum of a file that Oarlock wrote. The importer, like Paddle, skips it."""
    if path.is_file() and has_note(path):
        _read(path)
