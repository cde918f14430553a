"""`oarlock run`."""

import argparse

import numpy as np

from oarlock.arguments import Array
from oarlock.command_line.arrays import add_input_argument, given_arrays, save, writable
from oarlock.command_line.loading import loaded
from oarlock.command_line.messages import listed, print_table, shape_text
from oarlock.command_line.models import add_model_arguments, executor_for
from oarlock.graph.dtypes import BOOL, FLOAT64, FLOATS

SUMMARY = "run a model on arrays from .npy or .npz files"
DESCRIPTION = """\
Runs the model once, and prints each output's name, dtype, shape and a summary.

Floats of another width, such as float64 for a float32 input, are rounded, and
integers of another width are converted if they fit, each with a note.
Integers are never taken for floats, nor floats for integers.
"""
EXAMPLES = """\
examples:
  oarlock run model.onnx --input image.npy
  oarlock run bert.onnx -i input_ids=ids.npy -i attention_mask=mask.npy
  oarlock run bert.onnx --input tokens.npz --output results.npz
  oarlock run inference.pdmodel -i x=image.npy -o scores.npy --place gpu
"""
_MOST_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_argument(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="save the outputs by name to a .npz file, or the only one to a .npy",
    )
    add_model_arguments(parser)


def run(options: argparse.Namespace) -> None:
    path = None if options.output is None else writable(options.output, (".npz", ".npy"), options)
    executor = executor_for(options)
    with loaded(options) as model:
        model.require_dense()
        names = [each.name for each in model.outputs]
        if path is not None and path.suffix.lower() == ".npy" and len(set(names)) != 1:
            raise ValueError(
                f"a .npy file holds one array, but the outputs are {listed(model.outputs)}; "
                "save to a .npz file, or choose one with --fetch"
            )
        feed = given_arrays(model, options.input)
        if missing := [variable for name, variable in model.inputs.items() if name not in feed]:
            raise ValueError(
                f"nothing is given for {listed(missing)}; add --input {missing[0].name}=FILE.npy"
            )
        results = dict(zip(names, model.run(executor, feed), strict=True))
    # First, so that a reader who closes the pipe early still gets the file.
    if path is not None:
        save(path, results)
    print_table(
        [(name, each.dtype.name, shape_text(each.shape), _summary(each)) for name, each in results.items()]
    )


def _summary(array: Array) -> str:
    def text(number: float) -> str:
        return f"{float(number):.6g}" if array.dtype in FLOATS else str(number)

    if array.size <= _MOST_SHOWN:
        return " ".join(map(text, array.flat)) or "empty"
    if array.dtype == BOOL:
        return f"{np.count_nonzero(array)} of {array.size} true"
    finite = array[np.isfinite(array)]
    parts = [
        f"{count} {what}"
        for what, test in (("NaN", np.isnan), ("infinite", np.isinf))
        if (count := test(array).sum())
    ]
    if finite.size:
        with np.errstate(over="ignore"):
            mean = finite.mean(dtype=FLOAT64)
        parts[:0] = [f"min {text(finite.min())}", f"mean {mean:.6g}", f"max {text(finite.max())}"]
    return ", ".join(parts)
