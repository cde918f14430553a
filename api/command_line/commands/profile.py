"""`oarlock profile`."""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import numpy as np

from oarlock.arguments import Array
from oarlock.command_line.arrays import add_input_argument, given_arrays, writable
from oarlock.command_line.loading import loaded
from oarlock.command_line.messages import print_table, shape_text
from oarlock.command_line.models import Model, add_model_arguments, executor_for
from oarlock.command_line.shapes import add_shape_argument, completed, given_shapes
from oarlock.executor.profiler.tables import SORT_KEYS, Profile
from oarlock.graph.dtypes import FLOATS
from oarlock.graph.files.replacing import replace_file
from oarlock.graph.ops.views import ReshapingOp
from oarlock.graph.program import Variable

SUMMARY = "time a model, and show where the time goes"
DESCRIPTION = """\
Prints the time of the first run, which plans and compiles, and the median of
later ones. Then it profiles as many more, and prints the profiler's table: by
fused kernel, or with --mode reference by op.

Inputs that no --input gives are generated. Floats are random from 0 to 1.
Integers that serve as indices, such as token ids, are 0, and other integers and
booleans, such as masks, are 1. An input without a --shape takes that of one
that is declared like it, and an open batch size is 1.
"""
EXAMPLES = """\
examples:
  oarlock profile model.onnx --shape x=1,3,640,640
  oarlock profile bert.onnx --shape 8x128 --runs 50
  oarlock profile inference.pdmodel --input image.npy --trace trace.json
"""
_INDEX_SLOTS = ("Ids", "Index", "IndexTensor", "Label", "Rows")
_PASSING_ON = ("cast", "checked_index", "expand", "select", "slice", "split", "transpose")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_argument(parser)
    add_input_argument(parser)
    parser.add_argument("-n", "--runs", type=_count, default=10, help="how many runs to time (default: 10)")
    parser.add_argument(
        "--sort", choices=SORT_KEYS, default="total", help="the table's order (default: total)"
    )
    parser.add_argument("--trace", metavar="FILE", help="also write a Chrome trace to this .json file")
    add_model_arguments(parser)


def _is_index(model: Model, variable: Variable) -> bool:
    """Whether its values, as they are, choose among rows or classes."""
    same = {variable.name}
    for op in model.program.global_block().ops:
        slots = [slot for slot in op.inputs if not same.isdisjoint(op.input(slot))]
        if (op.type == "in_range" and slots) or any(slot in _INDEX_SLOTS for slot in slots):
            return True
        passes_on = isinstance(op.definition, ReshapingOp) or op.type in _PASSING_ON
        if passes_on and op.definition.inputs[0].name in slots:
            same.update(op.output_arg_names)
    return False


def _generated(model: Model, variable: Variable, shape: tuple[int, ...]) -> tuple[Array, str]:
    if variable.dtype in FLOATS:
        generator = np.random.default_rng(list(model.inputs).index(variable.name))
        return generator.random(shape, np.float32).astype(variable.dtype, copy=False), "random from 0 to 1"
    value = int(not _is_index(model, variable))
    return np.full(shape, value, variable.dtype), f"all {value}"


def _milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def run(options: argparse.Namespace) -> None:
    trace = None if options.trace is None else writable(options.trace, (".json",), options)
    executor = executor_for(options)
    with loaded(options) as model:
        model.require_dense()
        feed, rows = given_arrays(model, options.input), []
        shapes = given_shapes(model, options.shape) | {name: array.shape for name, array in feed.items()}
        shapes = completed(model, shapes)
        for name, variable in model.inputs.items():
            origin = "from its file"
            if name not in feed:
                feed[name], origin = _generated(model, variable, shapes[name])
            rows.append((name, variable.dtype.name, shape_text(shapes[name]), origin))
        print_table(rows)

        first, *later = (_milliseconds(lambda: model.run(executor, feed)) for _ in range(1 + options.runs))
        # Apart from the timed runs, since profiling slows a run.
        profile = Profile("All", "Default")
        profile.recording.start()
        try:
            for _ in range(options.runs):
                model.run(executor, feed)
        finally:
            profile.recording.stop()
    if trace is not None:
        replace_file(trace, [json.dumps(profile.chrome_trace()).encode()])
    print(f"\non {executor.place}, {executor.mode} mode")
    print(f"first run  {first:.3f} ms, with planning and any compiling")
    spread = f"of {len(later)} more, from {min(later):.3f} to {max(later):.3f}"
    print(f"median     {statistics.median(later):.3f} ms {spread}\n")
    print(profile.table(options.sort))
