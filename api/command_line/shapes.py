"""The `--shape` option."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from oarlock.command_line.messages import listed, shape_text
from oarlock.command_line.models import Model, fits, require_fit

Shapes: TypeAlias = dict[str, tuple[int, ...]]
_SEPARATOR = r"\s*[,xX*\N{MULTIPLICATION SIGN}]\s*|\s+"


def add_shape_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-s",
        "--shape",
        action="append",
        default=[],
        metavar="[NAME=]SIZES",
        help="an input's sizes, as 1,3,640,640 or 1x3x640x640; without a name, those of each input that "
        "they fit; may be repeated",
    )


def with_whole_shapes(words: Sequence[str]) -> list[str]:
    """Joins what a shell makes of `--shape [1, 3, 640, 640]` without quotes."""
    joined: list[str] = []
    is_open = False
    for word in words:
        if is_open and re.fullmatch(r"[\d,xX=\[\]()]+", word):
            joined[-1] += f" {word}"
        else:
            is_open = joined[-1:] in (["-s"], ["--shape"]) or word.startswith("--shape=")
            joined.append(word)
    return joined


def _sizes(text: str) -> tuple[int, ...]:
    inner = text.strip().lstrip("[(").rstrip("])").strip().removesuffix(",")
    words = re.split(_SEPARATOR, inner) if inner else []
    if not all(word.isdecimal() and len(word) < 19 for word in words):
        raise ValueError(f"{text!r} is not a shape; give each size as a number, as in 1,3,640,640")
    return tuple(map(int, words))


def given_shapes(model: Model, texts: Sequence[str]) -> Shapes:
    named: Shapes = {}
    unnamed: Shapes = {}
    for text in texts:
        variable, rest = model.split(text)
        if variable is None and "=" in text:
            raise model.no_such_input(text.rpartition("=")[0].strip())
        shape, inputs = _sizes(rest), list(model.inputs.values())
        if variable is not None:
            if variable.name not in model.rankless:
                require_fit(variable, shape, "--shape")
            if named.setdefault(variable.name, shape) != shape:
                raise ValueError(f"input {variable.name!r} is given two shapes")
        elif fitting := [each.name for each in inputs if each.name in model.rankless or fits(each, shape)]:
            unnamed.update(dict.fromkeys(fitting, shape))
        else:
            raise ValueError(f"shape {shape_text(shape)} fits none of the model's inputs: {listed(inputs)}")
    return unnamed | named


def completed(model: Model, known: Mapping[str, tuple[int, ...]]) -> Shapes:
    """An input without a shape takes that of one declared like it, or else the others' batch size, or 1."""
    shapes = dict(known)
    batch = next((shape[0] for name, shape in known.items() if model.inputs[name].shape[:1] == [-1]), 1)
    for name, variable in model.inputs.items():
        if name in shapes:
            continue
        if alike := [other for other in known if model.inputs[other].shape == variable.shape]:
            shapes[name] = known[alike[0]]
        elif -1 not in variable.shape[1:]:
            shapes[name] = tuple(batch if size < 0 else size for size in variable.shape)
        else:
            example = ",".join(
                str(size if size >= 0 else 64 if axis else 1) for axis, size in enumerate(variable.shape)
            )
            raise ValueError(
                f"input {name!r} has shape {shape_text(variable.shape)}; say what the open sizes are, "
                f"as in --shape {name}={example}"
            )
    return shapes
