"""Which weights are current in a folder that has both a fluid model and files of variables.

Fluid keeps a model's weights in the very files that `save_params` writes, so whichever was saved last gives
the weights of both. Our model holds its own. It records where fluid would have put them, and each kind of
save marks what the other has left there, so a load can tell which came last.

That place is called `weights` here. It is the folder, for a file per variable, or the one file for all.
"""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from oarlock.arguments import Array
from oarlock.graph.files.container import Contents, read_file, refusing
from oarlock.saving import marks, variable_files
from oarlock.saving.suffixes import MODEL_SUFFIX

# What fluid calls a folder's model.
FLUID_MODEL = "__model__"
_FIELD = "fluid_weights"


class _Model:
    """Our model, with its weights under the names that they have in files of variables."""

    def __init__(self, path: Path, contents: Contents) -> None:
        self.path, document = path, contents.document
        with refusing(path):
            # Release 0.1.0 recorded no place, and left no marks.
            self._has_marks = _FIELD in document
            field = document.get(_FIELD, {"place": "."} if path.stem == FLUID_MODEL else {})
            place = Path(field.get("place", ".."))
            self.weights = None if place.is_absolute() or ".." in place.parts else path.parent / place
            self.names = {field.get("names", {}).get(name, name): name for name in document["state"]}
            self.arrays = {saved: contents.tensors[name] for saved, name in self.names.items()}
            self.marks = set(document.get(marks.FIELD, ()))

    def files_after(self, weights: Path) -> dict[str, Path]:
        """The file of each of its weights that has one, unless the model has superseded it."""
        files = _files_at(weights, self.names)
        old = {file for file in set(files.values()) if marks.are_marked([file], self.marks)}
        return {name: file for name, file in files.items() if file not in old}

    def require_order(self, files: Mapping[str, Path], saved: Mapping[str, Array]) -> None:
        """Raises if it cannot be told whether the files or the model were saved last, and they differ.

        That happens only for a model without marks, and a file that has not marked it.
        """
        if not self._has_marks:
            own = marks.marks_for([self.path])
            unordered = {file for file in set(files.values()) if marks.marks_in([file]).isdisjoint(own)}
            for name, file in files.items():
                if file in unordered and name in saved:
                    _require_equal(name, (file, saved[name]), (self.path, self.arrays[name]))


def _files_at(weights: Path, names: Collection[str]) -> dict[str, Path]:
    if not weights.is_dir():
        return dict.fromkeys(names, weights) if weights.is_file() else {}
    files = {}
    for name in names:
        with contextlib.suppress(ValueError, OSError):  # Not every name can be a file's.
            if (file := variable_files.file_of(weights, name)).is_file():
                files[name] = file
    return files


def _require_equal(name: str, first: tuple[Path, Array], second: tuple[Path, Array]) -> None:
    if len({(array.dtype, array.shape, array.tobytes()) for _, array in (first, second)}) > 1:
        raise ValueError(
            f"{first[0]} and {second[0]} have different values for {name!r}, and neither says that it was "
            "saved after the other; move one of them away, or load a model by its full name"
        )


def _models_of(weights: Path, folder: Path) -> list[_Model]:
    models = []
    for path in sorted(folder.glob(f"*{MODEL_SUFFIX}")):
        # A model that cannot be read must not stop the saving and loading of other files.
        with contextlib.suppress(OSError, ValueError):
            if (model := _Model(path, read_file(path))).weights == weights:
                models.append(model)
    return models


def marks_for_variables(weights: Path, folder: Path) -> list[str]:
    """The marks that a save of variables must write, to supersede the weights of the models there."""
    return marks.marks_for(model.path for model in _models_of(weights, folder))


def marks_for_model(weights: Path, names: Mapping[str, str]) -> list[str]:
    """The marks that a model must write, to supersede the files of its variables.

    `names` maps each weight's name in the model to its name in those files.
    """
    return marks.marks_for(set(_files_at(weights, names.values()).values()))


def as_field(model: Path, weights: Path, names: Mapping[str, str]) -> dict[str, Any]:
    """What to add to the document of a model."""
    place = Path(os.path.relpath(weights, model.parent)).as_posix()
    return {_FIELD: {"place": place, "names": {own: saved for own, saved in names.items() if own != saved}}}


def read_variables(weights: Path, folder: Path, names: Collection[str] | None) -> dict[str, Array]:
    """The latest value of each variable that has one there, or of all if `names` is None."""
    models = [(model, model.files_after(weights)) for model in _models_of(weights, folder)]
    if weights == folder:
        saved = variable_files.read_folder(folder, names)
    elif all(files for _, files in models):
        return variable_files.read_combined(weights, names)
    else:
        saved = {}
    later: dict[str, tuple[Path, Array]] = {}
    for model, files in models:
        model.require_order(files, saved)
        for name, array in model.arrays.items():
            if name not in files and (names is None or name in names):
                if name in later:
                    _require_equal(name, later[name], (model.path, array))
                later[name] = model.path, array
    return saved | {name: array for name, (_, array) in later.items()}


def later_weights(path: Path, contents: Contents, named: Path) -> dict[str, Array]:
    """The weights that were saved after the model was, by their names in the model.

    `named` is a file of weights, or the model's folder, which means the place that the model recorded.
    """
    model = _Model(path, contents)
    weights = model.weights if named.is_dir() else named
    if weights is None or not (files := model.files_after(weights)):
        return {}
    read = variable_files.read_folder if weights.is_dir() else variable_files.read_combined
    model.require_order(files, saved := read(weights, files))
    if missing := sorted(files.keys() - saved):
        raise ValueError(f"cannot load {path} with {weights}, which has no value for {missing[0]!r}")
    return {model.names[name]: saved[name] for name in files}
