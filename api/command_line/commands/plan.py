"""`oarlock plan`."""

import argparse

from oarlock.command_line.loading import loaded
from oarlock.command_line.messages import print_lines
from oarlock.command_line.models import add_model_arguments
from oarlock.command_line.shapes import add_shape_argument, given_shapes

SUMMARY = "print the kernels, copies and memory that a run would take"
DESCRIPTION = """\
Prints the plan: each step with its fused kernels, each change of layout, dtype
or place with its reason, what is not compiled, and the peak memory with
the layers that hold it. Layers that repeat are printed once, with a count.

Nothing is run, so a plan for a GPU needs no GPU. Sizes that the model leaves
open are shown as symbols, unless --shape gives them.
"""
EXAMPLES = """\
examples:
  oarlock plan model.onnx --place gpu
  oarlock plan inference.pdmodel --shape x=1,3,640,640
  oarlock plan model.onnx --expand
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_argument(parser)
    parser.add_argument("--expand", action="store_true", help="list every repeated layer, and fold nothing")
    add_model_arguments(parser)


def run(options: argparse.Namespace) -> None:
    with loaded(options) as model:
        print_lines(model.plan(options, given_shapes(model, options.shape)).text(expand=options.expand))
