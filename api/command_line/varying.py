"""The `--vary` option: sizes that change from run to run."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from oarlock.command_line.models import Model
from oarlock.command_line.shapes import Shapes, completed
from oarlock.graph.errors import suggest
from oarlock.graph.program import Variable

# An input's name, and one of its axes.
_Axis: TypeAlias = tuple[str, int]
_RANGE = re.compile(r"([0-9]{1,18})(?:\s*(?:\.\.|:)\s*([0-9]{1,18}))?")


def add_vary_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="SIZE=LOW..HIGH",
        help="an open size that changes from run to run, by the model's name for it or as INPUT.AXIS; it may "
        "also be one number, or a sum such as past+1 of sizes given before it; may be repeated",
    )


def _open_sizes(variable: Variable) -> dict[int, str]:
    return {axis: str(size) for axis, size in enumerate(variable.meta.shape) if not isinstance(size, int)}


def _axes_named(model: Model, name: str) -> list[_Axis]:
    """Axes go together if the model gives them one name, or none in inputs that it declares alike."""
    names = {
        (key, axis): size for key, each in model.inputs.items() for axis, size in _open_sizes(each).items()
    }
    found = next((at for at, size in names.items() if name in (size, "{}.{}".format(*at))), None)
    if found is None:
        known = list(dict.fromkeys(names.values()))
        raise ValueError(
            f"the model has no open size {name!r}{suggest(name, known)}; "
            f"its open sizes are {', '.join(known) or 'none'}"
        )
    if names[found] != "{}.{}".format(*found):
        return [at for at, size in names.items() if size == names[found]]
    declared = model.inputs[found[0]].shape
    return [
        (key, axis)
        for (key, axis), size in names.items()
        if axis == found[1] and size == f"{key}.{axis}" and model.inputs[key].shape == declared
    ]


def _series(text: str, earlier: Mapping[str, list[int]], runs: int) -> list[int]:
    """A size for the first run and each later one. A range starts at its top and is then covered evenly."""
    if match := _RANGE.fullmatch(text):
        low, high = int(match[1]), int(match[2] or match[1])
        if low > high:
            raise ValueError(f"the range {text} is empty; write it as {high}..{low}")
        steps = np.random.default_rng(len(earlier)).permutation(runs).tolist()
        return [high, *(low + (high - low) * step // max(runs - 1, 1) for step in steps)]
    terms = [each.strip() for each in text.split("+")]
    if not all(each in earlier or re.fullmatch("[0-9]{1,18}", each) for each in terms):
        raise ValueError(
            f"{text!r} is not a range such as 16..128, a number, or a sum of numbers and earlier --vary sizes"
        )
    return [
        sum(earlier[each][run] if each in earlier else int(each) for each in terms) for run in range(runs + 1)
    ]


def shapes_of_runs(model: Model, texts: Sequence[str], known: Shapes, runs: int) -> list[Shapes]:
    """The shapes of all inputs, for a first run and `runs` more. `known` gives the sizes that do not vary."""
    series: dict[str, list[int]] = {}
    varied: dict[_Axis, list[int]] = {}
    for text in texts:
        name, _, sizes = (each.strip() for each in text.rpartition("="))
        if not name:
            raise ValueError(f"--vary {text} names no size; write it as SIZE=16..128")
        axes = _axes_named(model, name)
        if any(each in varied for each in axes):
            raise ValueError(f"--vary gives the size {name!r} twice")
        series[name] = _series(sizes, series, runs)
        varied |= dict.fromkeys(axes, series[name])
    return [
        _shapes(model, known, {at: sizes[run] for at, sizes in varied.items()}) for run in range(runs + 1)
    ]


def _shapes(model: Model, known: Shapes, varied: Mapping[_Axis, int]) -> Shapes:
    by_name = {
        size: shape[axis]
        for key, shape in known.items()
        for axis, size in _open_sizes(model.inputs[key]).items()
    }
    batch = next((shape[0] for key, shape in known.items() if model.inputs[key].shape[:1] == [-1]), 1)
    shapes = dict(known)
    for key in dict.fromkeys(key for key, _ in varied):
        shape = list(known.get(key, model.inputs[key].shape))
        for axis, name in _open_sizes(model.inputs[key]).items():
            if (key, axis) in varied:
                shape[axis] = varied[key, axis]
            elif shape[axis] < 0:
                if axis and name not in by_name:
                    raise ValueError(
                        f"input {key!r} also has the open size {name}; give it, as in --vary {name}=64"
                    )
                shape[axis] = by_name.get(name, batch)
        shapes[key] = tuple(shape)
    return completed(model, shapes)
