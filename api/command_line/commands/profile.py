"""`oarlock profile`."""

import argparse
import functools
import json
import operator
import os
import statistics
import time
from collections.abc import Callable, Mapping

from oarlock import static
from oarlock.arguments import Array
from oarlock.command_line.arrays import add_input_argument, given_arrays, writable
from oarlock.command_line.generated import generated
from oarlock.command_line.loading import loaded
from oarlock.command_line.messages import print_table, shape_text
from oarlock.command_line.models import Model, add_model_arguments, count_argument, executor_for
from oarlock.command_line.shapes import Shapes, add_shape_argument, given_shapes
from oarlock.command_line.varying import add_vary_argument, shapes_of_runs
from oarlock.executor.profiler.kernel_totals import format_shapes
from oarlock.executor.profiler.tables import SORT_KEYS, Profile
from oarlock.graph.files.replacing import replace_file

SUMMARY = "time a model, and show where the time goes"
DESCRIPTION = """\
Prints the time of the first run, which plans and compiles, and the median of
later ones. Then it profiles as many more, and prints Paddle's table, and then
the time by layer and by kernel, with shapes, FLOP/s and bytes a second.

Inputs that no --input gives are generated. Floats are random from 0 to 1.
Integers that serve as indices, such as token ids, are 0, and other integers and
booleans, such as masks, are 1. An input without a --shape takes that of one
that is declared like it, and an open batch size is 1. With --vary, each run
takes the front of an input's file.
"""
EXAMPLES = """\
examples:
  oarlock profile model.onnx --shape x=1,3,640,640
  oarlock profile bert.onnx --shape 8x128 --runs 50
  oarlock profile bert.onnx --vary sequence_length=16..128 --json profile.json
  oarlock profile inference.pdmodel --input image.npy --trace trace.json
"""
_MOST_INPUTS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_argument(parser)
    add_input_argument(parser)
    add_vary_argument(parser)
    parser.add_argument(
        "-n", "--runs", type=count_argument, default=10, help="how many runs to time (default: 10)"
    )
    parser.add_argument(
        "--sort", choices=SORT_KEYS, default="total", help="the order of Paddle's table (default: total)"
    )
    parser.add_argument("--trace", metavar="FILE", help="also write a Chrome trace to this .json file")
    parser.add_argument("--json", metavar="FILE", help="also write the tables' figures to this .json file")
    parser.add_argument(
        "--graph", metavar="FILE", help="also write the graph, coloured by time, to this .html file"
    )
    parser.add_argument("--expand", action="store_true", help="show every layer and kernel, with none folded")
    add_model_arguments(parser)


def _milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def _cut(feed: Mapping[str, Array], shapes: Shapes) -> dict[str, Array]:
    """The front of each array, in memory of its own if it is not the whole."""
    return {
        name: array if array.shape == shapes[name] else array[tuple(map(slice, shapes[name]))].copy()
        for name, array in feed.items()
    }


def _inputs(model: Model, options: argparse.Namespace) -> tuple[dict[str, Array], list[Shapes]]:
    """Arrays that are large enough for every run, and the shapes of each run. It prints what they are."""
    feed, rows = given_arrays(model, options.input), []
    known = given_shapes(model, options.shape) | {name: array.shape for name, array in feed.items()}
    runs = shapes_of_runs(model, options.vary, known, options.runs)
    for name, variable in model.inputs.items():
        ranges = tuple((min(sizes), max(sizes)) for sizes in zip(*(each[name] for each in runs), strict=True))
        largest, origin = tuple(high for _, high in ranges), "from its file"
        if name not in feed:
            feed[name], origin = generated(model, variable, largest)
        elif any(map(operator.lt, feed[name].shape, largest)):
            raise ValueError(
                f"--vary makes input {name!r} as large as {shape_text(largest)}, but its file has only "
                f"{shape_text(feed[name].shape)}"
            )
        rows.append((name, variable.dtype.name, format_shapes((ranges,)), origin))
    print_table(rows if len(rows) <= _MOST_INPUTS or options.expand else rows[: _MOST_INPUTS - 1])
    if len(rows) > _MOST_INPUTS and not options.expand:
        print(f"({len(rows) - _MOST_INPUTS + 1} more inputs)")
    return feed, runs


def _as_json(profile: Profile, times: list[float], options: argparse.Namespace) -> dict[str, object]:
    return {
        "runs": options.runs,
        "first_run_ms": times[0],
        "run_ms": times[1:],
        "layers": [row._asdict() for row in profile.layer_rows(not options.expand)],
        "kernels": [row._asdict() for row in profile.kernel_rows(not options.expand)],
        "events": [row._asdict() for row in profile.rows(options.sort)],
    }


def run(options: argparse.Namespace) -> None:
    trace, data = (
        None if each is None else writable(each, (".json",), options)
        for each in (options.trace, options.json)
    )
    if trace and data and os.path.realpath(trace) == os.path.realpath(data):
        raise ValueError("--trace and --json name the same file")
    page = None if options.graph is None else writable(options.graph, (".html",), options)
    executor = executor_for(options)
    with loaded(options) as model:
        model.require_dense()
        feed, runs = _inputs(model, options)
        times = [_milliseconds(functools.partial(model.run, executor, _cut(feed, each))) for each in runs]
        # Apart from the timed runs, since profiling slows a run.
        profile = Profile("All", "Default")
        profile.recording.start()
        try:
            for shapes in runs[1:]:
                model.run(executor, _cut(feed, shapes))
        finally:
            profile.recording.stop()
        if page:
            static.dump(model.program, page, profile=profile)
    if trace:
        replace_file(trace, [json.dumps(profile.chrome_trace()).encode()])
    if data:
        replace_file(data, [json.dumps(_as_json(profile, times, options)).encode()])
    first, *later = times
    precision = "" if executor.precision == "float32" else f", precision {executor.precision}"
    print(f"\non {executor.place}, {executor.mode} mode{precision}")
    print(f"first run  {first:.3f} ms, with planning and any compiling")
    spread = f"of {len(later)} more, from {min(later):.3f} to {max(later):.3f}"
    print(f"median     {statistics.median(later):.3f} ms {spread}\n")
    print(profile.table(options.sort), end="\n\n")
    print(profile.breakdown(expand=options.expand, runs=options.runs))
