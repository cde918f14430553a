"""`oarlock dump`."""

import argparse

from oarlock import static
from oarlock.command_line.arrays import writable
from oarlock.command_line.loading import loaded
from oarlock.command_line.messages import print_lines
from oarlock.command_line.models import add_model_arguments
from oarlock.command_line.shapes import add_shape_argument, given_shapes

SUMMARY = "write a model's graph as a page, a picture, JSON or text"
DESCRIPTION = """\
Writes the model's program, in the format that the output's suffix names: .html,
.svg, .dot, .json or .txt. Only .svg needs Graphviz's `dot` program.

With --plan, or any of --place, --mode, --precision, --shape and --fetch, it
writes the plan instead, with its fused kernels and copies. That needs no device.
"""
EXAMPLES = """\
examples:
  oarlock dump model.onnx -o graph.html
  oarlock dump model.onnx --plan -o plan.svg
  oarlock dump inference.pdmodel --place gpu --shape 1x3x640x640 -o plan.json
  oarlock dump model.oarlock | less
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="the file to write; without one, text is printed"
    )
    parser.add_argument("--plan", action="store_true", help="write the plan and not the program")
    add_shape_argument(parser)
    add_model_arguments(parser)


def run(options: argparse.Namespace) -> None:
    path = (
        None
        if options.output is None
        else writable(options.output, (".html", ".svg", ".dot", ".json", ".txt"), options)
    )
    wants_plan = any(
        (options.plan, options.place, options.mode, options.precision, options.shape, options.fetch)
    )
    with loaded(options) as model:
        shown = model.plan(options, given_shapes(model, options.shape)) if wants_plan else model.program
        if path is None:
            print_lines(shown)
        else:
            static.dump(shown, path)
