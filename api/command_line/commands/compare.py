"""`oarlock compare`."""

import argparse
import json
import math

from oarlock import static
from oarlock.arguments import Array
from oarlock.command_line.arrays import add_input_argument, given_arrays, writable
from oarlock.command_line.generated import generated
from oarlock.command_line.loading import loaded
from oarlock.command_line.messages import note, print_lines, print_table, shape_text
from oarlock.command_line.models import (
    Model,
    add_model_arguments,
    count_argument,
    executor_for,
    place_argument,
)
from oarlock.command_line.shapes import add_shape_argument, completed, given_shapes
from oarlock.executor.planner.passes.precision import PRECISIONS
from oarlock.executor.planner.pipeline import MODES
from oarlock.graph.files.replacing import replace_file
from oarlock.graph.places import HOST

SUMMARY = "run a model two ways, and find where the results first differ"
DESCRIPTION = """\
Runs the model as --place, --mode and --precision say, and again as their
--other- twins say: by default op by op on the CPU, in float32. It prints the
first variable that differs beyond the tolerance, with its op and layer, and
the error by layer.

Inputs that no --input gives are generated, as `oarlock profile` does.
The exit status is 0 if the two ways agree, and 3 if they differ.
"""
EXAMPLES = """\
examples:
  oarlock compare model.onnx --shape x=1,3,640,640
  oarlock compare bert.onnx --input tokens.npz --place gpu --tolerance 1e-4
  oarlock compare model.onnx --place gpu --other-mode compiled -o errors.json
  oarlock compare model.onnx --place simulated --precision bfloat16
"""
# 1 and 2 are the statuses of errors, after which nothing is known.
_DIFFER = 3
_MOST_INPUTS = 6


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of at least 0")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_argument(parser)
    add_input_argument(parser)
    add_model_arguments(parser)
    # Each option of `executor_for` has a twin here, whose name begins with "other".
    parser.add_argument("--other-place", type=place_argument, default=HOST, help="default: cpu")
    parser.add_argument("--other-mode", choices=MODES, default="reference", help="default: reference")
    parser.add_argument("--other-precision", choices=PRECISIONS, default="float32", help="default: float32")
    parser.add_argument(
        "--tolerance",
        type=_tolerance,
        help="the largest relative error (default: 1e-3 for float32, 0.02 for float16, 0.1 for bfloat16)",
    )
    parser.add_argument("--depth", type=count_argument, help="list every layer down to this depth")
    parser.add_argument("-o", "--output", metavar="FILE", help="also write every error to this .json file")


def _inputs(model: Model, options: argparse.Namespace) -> dict[str, Array]:
    """It prints what they are."""
    feed, rows = given_arrays(model, options.input), []
    shapes = given_shapes(model, options.shape) | {name: array.shape for name, array in feed.items()}
    shapes = completed(model, shapes)
    for name, variable in model.inputs.items():
        origin = "from its file"
        if name not in feed:
            feed[name], origin = generated(model, variable, shapes[name])
        rows.append((name, variable.dtype.name, shape_text(shapes[name]), origin))
    print_table(rows[:_MOST_INPUTS])
    if len(rows) > _MOST_INPUTS:
        print(f"and {len(rows) - _MOST_INPUTS} more")
    return feed


def run(options: argparse.Namespace) -> int:
    path = None if options.output is None else writable(options.output, (".json",), options)
    twins = {name[len("other_") :]: each for name, each in vars(options).items() if name.startswith("other_")}
    executor, other = executor_for(options), executor_for(argparse.Namespace(**twins))
    if executor.description == other.description:
        note(f"both ways are {executor.description}; change one with --other-mode or --other-place")
    with loaded(options) as model:
        model.require_dense()
        feed = _inputs(model, options)
        found = static.compare(
            model.program, feed, executor, other, model.outputs, tolerance=options.tolerance
        )
    if path is not None:
        replace_file(path, [json.dumps(found.to_dict()).encode()])
    print_lines(f"\n{found.text(options.depth)}")
    return 0 if found.agrees else _DIFFER
