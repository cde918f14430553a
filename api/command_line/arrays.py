"""NumPy's files: the `--input` option, and saving results. Nothing is ever unpickled."""

import argparse
import io
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from oarlock.arguments import Array
from oarlock.command_line.messages import listed, note
from oarlock.command_line.models import Model, require_fit
from oarlock.graph.dtypes import BFLOAT16, FLOAT32, FLOATS
from oarlock.graph.files.replacing import replace_file
from oarlock.graph.variable import Variable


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


def _read(path: str) -> Array | dict[str, Array]:
    contents = Path(os.path.expanduser(path)).read_bytes()
    if not contents.startswith((b"\x93NUMPY", b"PK")):
        raise ValueError(f"{path} is not a .npy or .npz file; write one with numpy.save")
    try:
        found = np.load(io.BytesIO(contents), allow_pickle=False)
        arrays = found if isinstance(found, np.ndarray) else dict(found)
    # A damaged file fails in NumPy, zipfile, zlib or Python's tokenizer, each with errors of its own.
    except Exception as error:
        if "allow_pickle" in str(error):
            raise ValueError(
                f"{path} holds pickled objects, and reading those could run code; save an array of numbers"
            ) from None
        raise ValueError(f"{path} is cut short or damaged ({error})") from None
    if isinstance(arrays, dict) and not all(isinstance(each, np.ndarray) for each in arrays.values()):
        raise ValueError(f"{path} is a ZIP file, but not of arrays; write one with numpy.savez")
    return arrays


def _converted(variable: Variable, array: Array, source: str) -> Array:
    """Floats are rounded to other floats, and integers and booleans converted if no value changes."""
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
    if isinstance(found, dict):
        if named := [each for each in takers if each.name in found]:
            unused = [name for name in found if name not in model.inputs]
            if variable is None and unused and not quiet:
                note(f"{path} also holds {', '.join(map(repr, unused))}, which the model does not take")
            return [(each, found[each.name], f"{each.name!r} of {path}") for each in named]
        if len(found) != 1:
            names = ", ".join(map(repr, found)) or "nothing"
            raise ValueError(f"{path} holds {names}, but no array named after an input: {listed(takers)}")
        (found,) = found.values()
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


def writable(text: str, suffixes: Sequence[str]) -> Path:
    """The path of an output, checked before any work is spent on what goes in it."""
    path = Path(os.path.expanduser(text))
    folder = Path(os.path.realpath(path)).parent
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"cannot write {text}: its name must end in {' or '.join(suffixes)}")
    if not folder.is_dir():
        raise FileNotFoundError(f"cannot write {text}: there is no folder {folder}")
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {text}: it is {'a folder' if path.is_dir() else 'not a plain file'}")
    if path.suffix == ".json" and path.exists() and path.with_suffix(".pdiparams").exists():
        raise ValueError(f"cannot write {text}: that would replace a Paddle model")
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
