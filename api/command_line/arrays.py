"""NumPy's files: the `--input` option, and saving results. Nothing is ever unpickled."""

import argparse
import io
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from oarlock.arguments import Array
from oarlock.command_line.messages import listed, note
from oarlock.command_line.models import Model, require_fit
from oarlock.graph.dtypes import BFLOAT16, FLOAT32, FLOATS
from oarlock.graph.files.replacing import replace_file
from oarlock.graph.program import Variable
from oarlock.saving.finding import find_model, is_paddles_program

# NumPy's files have no bfloat16, so `numpy.save` writes it as records of two bytes.
_SAVED_BFLOAT16 = np.dtype("V2")


class _NotNumbersError(ValueError):
    """An array that is not numeric. It may be skipped if the model has no input of its name."""


def add_input_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="a .npy file for one input, whose name may be left out if there is no other; or a .npz file "
        "with arrays named after the inputs; may be repeated",
    )


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    # A damaged file fails in NumPy, zipfile, zlib or Python's tokenizer, each with errors of its own.
    except Exception as error:
        if "allow_pickle" in str(error):
            raise _NotNumbersError(
                f"{source} holds pickled objects, and reading those could run code; save an array of numbers"
            ) from None
        raise ValueError(f"{source} is cut short or damaged ({error})") from None


def _read(path: str) -> Array | Mapping[str, Any]:
    """The members of a .npz file are not read until `_member` asks for one."""
    contents = Path(os.path.expanduser(path)).read_bytes()
    if not contents.startswith((b"\x93NUMPY", b"PK")):
        raise ValueError(f"{path} is not a .npy or .npz file; write one with numpy.save")
    with _reading(path):
        found: Array | Mapping[str, Any] = np.load(io.BytesIO(contents), allow_pickle=False)
    return found


def _member(archive: Mapping[str, Any], name: str, path: str) -> Array:
    with _reading(source := f"{name!r} of {path}"):
        array = archive[name]
    if not isinstance(array, np.ndarray):
        raise _NotNumbersError(f"{source} is not an array; write the file with numpy.savez")
    return array


def _arrays_of_numbers(archive: Mapping[str, Any], path: str) -> Iterator[str]:
    for name in archive:
        with suppress(_NotNumbersError):
            if (dtype := _member(archive, name, path).dtype).kind in "biuf" or dtype == _SAVED_BFLOAT16:
                yield name


def _converted(variable: Variable, array: Array, source: str) -> Array:
    """Floats are rounded to other floats, and integers and booleans converted if no value changes."""
    if array.dtype == _SAVED_BFLOAT16 and variable.dtype == BFLOAT16:
        return array.view(BFLOAT16)
    given, wanted = array.dtype.newbyteorder("="), variable.dtype
    if given == wanted:
        return array.astype(wanted, copy=False)
    problem = f"input {variable.name!r} takes {wanted}, but {source} holds {given}"
    if given.kind not in ("f" if wanted in FLOATS else "biu"):
        raise TypeError(f"{problem}; convert it yourself, with any scaling that the model expects")
    with np.errstate(all="ignore"):
        result = array.astype(wanted)
    if (np.isinf(result) != np.isinf(array) if wanted in FLOATS else result != array).any():
        raise ValueError(f"{problem} with values that do not fit")
    note(f"converted {source} from {given} to {wanted} for input {variable.name!r}")
    return result


def _assigned(model: Model, text: str, quiet: bool = False) -> list[tuple[Variable, Array, str]]:
    """What one `--input` gives: inputs, each with its array and the words for where that is from."""
    variable, path = model.split(text)
    if variable is None and "=" in text and not os.path.exists(os.path.expanduser(text)):
        raise model.no_such_input(text.partition("=")[0].strip())
    if not path:
        raise ValueError(f"--input {text} names no file")
    found, takers = _read(path), list(model.inputs.values()) if variable is None else [variable]
    if not isinstance(found, np.ndarray):
        if named := [each for each in takers if each.name in found]:
            unused = [name for name in found if name not in model.inputs]
            if variable is None and unused and not quiet:
                note(f"{path} also holds {', '.join(map(repr, unused))}, which the model does not take")
            return [(each, _member(found, each.name, path), f"{each.name!r} of {path}") for each in named]
        usable = list(found) if len(found) == 1 else list(_arrays_of_numbers(found, path))
        if len(usable) != 1:
            names = ", ".join(map(repr, found)) or "nothing"
            raise ValueError(f"{path} holds {names}, but no array named after an input: {listed(takers)}")
        if len(found) > 1 and not quiet:
            note(f"took {usable[0]!r} of {path}, which is its only array of numbers")
        found = _member(found, usable[0], path)
    if len(takers) != 1:
        raise ValueError(f"say which input {path} is for, as in NAME={path}; the inputs are {listed(takers)}")
    return [(takers[0], found, path)]


def given_arrays(model: Model, texts: Sequence[str]) -> dict[str, Array]:
    feed: dict[str, Array] = {}
    for variable, array, source in (each for text in texts for each in _assigned(model, text)):
        if variable.name in feed:
            raise ValueError(f"input {variable.name!r} is given twice")
        require_fit(variable, array.shape, source)
        feed[variable.name] = _converted(variable, array, source)
    return feed


def array_shapes(model: Model, texts: Sequence[str]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for variable, array, source in (each for text in texts for each in _assigned(model, text, quiet=True)):
        if variable.name not in model.rankless:
            require_fit(variable, array.shape, source)
        shapes[variable.name] = array.shape
    return shapes


def _files_read(options: argparse.Namespace) -> Iterator[str | Path]:
    """An input's name may hold "=" too, so its path may start after any of them."""
    yield find_model(os.path.expanduser(options.model))
    for text in getattr(options, "input", ()):
        parts = text.split("=")
        yield from (os.path.expanduser("=".join(parts[start:]).strip()) for start in range(len(parts)))


def writable(text: str, suffixes: Sequence[str], options: argparse.Namespace) -> Path:
    """The path of an output, checked before any work is spent on what goes in it."""
    path = Path(os.path.expanduser(text))
    folder = Path(os.path.realpath(path)).parent
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"cannot write {text}: its name must end in {' or '.join(suffixes)}")
    if not folder.is_dir():
        raise FileNotFoundError(f"cannot write {text}: there is no folder {folder}")
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {text}: it is {'a folder' if path.is_dir() else 'not a plain file'}")
    if path.exists():
        if path.suffix == ".json" and (is_paddles_program(path) or path.with_suffix(".pdiparams").exists()):
            raise ValueError(f"cannot write {text}: that would replace a Paddle model")
        if any(os.path.exists(each) and path.samefile(each) for each in _files_read(options)):
            raise ValueError(f"cannot write {text}: that would replace a file that the command reads")
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(f"cannot write {text}: permission denied")
    return path


def save(path: Path, results: Mapping[str, Array]) -> None:
    """A .npy file takes one result. NumPy's files have no bfloat16, so that is saved as float32."""
    arrays = {
        name: each.astype(FLOAT32) if each.dtype == BFLOAT16 else each for name, each in results.items()
    }
    contents = io.BytesIO()
    if path.suffix.lower() == ".npy":
        (array,) = arrays.values()
        np.save(contents, array)
    else:
        # Not `savez`, to which some names, such as "file", mean something else.
        with zipfile.ZipFile(contents, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    replace_file(path, [contents.getbuffer()])
