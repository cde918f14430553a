"""The options that name a model and a place, and the model as the commands see it."""

import argparse
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from oarlock import static
from oarlock.arguments import Array
from oarlock.command_line.messages import listed, shape_text
from oarlock.executor.planner.passes.precision import PRECISIONS
from oarlock.executor.planner.pipeline import MODES
from oarlock.executor.report.explained import ExplainedPlan
from oarlock.executor.report.wording import Hints
from oarlock.graph.errors import suggest
from oarlock.graph.places import HOST, Place, as_place
from oarlock.graph.program import Program, Variable


class Model(NamedTuple):
    program: Program
    inputs: dict[str, Variable]
    outputs: list[Variable]
    # Inputs that take any shape. Only a model that could not be loaded yet has them.
    rankless: Collection[str] = ()

    def split(self, text: str) -> tuple[Variable | None, str]:
        """The input that `name=value` starts with, and the rest. A name may hold anything, even "="."""
        for name in sorted(self.inputs, key=len, reverse=True):
            if text.startswith(name) and (rest := text[len(name) :].lstrip()).startswith("="):
                return self.inputs[name], rest[1:].strip()
        return None, text

    def no_such_input(self, name: str) -> ValueError:
        return ValueError(
            f"the model has no input {name!r}{suggest(name, self.inputs)}; "
            f"its inputs are {listed(self.inputs.values())}"
        )

    def run(self, executor: static.Executor, feed: Mapping[str, Array]) -> list[Array]:
        return executor.run(self.program, feed, self.outputs)

    def plan(self, options: argparse.Namespace, shapes: Mapping[str, Sequence[int]]) -> ExplainedPlan:
        place, mode, precision = _way_to_run(options)
        plan = static.plan(self.program, place, self.outputs, shapes, mode=mode, precision=precision)
        plan.summary.hints = Hints(shapes="give --shape", expand="oarlock plan --expand")
        return plan

    def require_dense(self) -> None:
        if odd := [each for each in (*self.inputs.values(), *self.outputs) if each.lod_level]:
            raise ValueError(f"{odd[0].name!r} has a LoD, which a NumPy file cannot hold; run it from Python")


def count_argument(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def place_argument(text: str) -> Place:
    try:
        return as_place(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, gpu, gpu:N or simulated") from None


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="an .onnx, .pdmodel, .json or .oarlock file, its prefix, or its folder"
    )
    parser.add_argument("--place", type=place_argument, help="cpu (the default), gpu, gpu:N or simulated")
    parser.add_argument(
        "--mode", choices=MODES, help="compiled (the default) fuses ops; reference runs them one by one"
    )
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="of the operands of matmuls, convolutions and attention, where the place can (default: float32)",
    )
    parser.add_argument(
        "--fetch",
        action="append",
        metavar="NAME",
        help="an output, or any variable of the program, in place of all the outputs; may be repeated",
    )


def _way_to_run(options: argparse.Namespace) -> tuple[Place, str, str]:
    return options.place or HOST, options.mode or "compiled", options.precision or "float32"


def executor_for(options: argparse.Namespace) -> static.Executor:
    place, mode, precision = _way_to_run(options)
    return static.Executor(place, mode, precision=precision)


def fits(variable: Variable, shape: Sequence[int]) -> bool:
    pairs = zip(variable.shape, shape, strict=False)
    return len(shape) == variable.ndim and all(declared in (-1, size) for declared, size in pairs)


def require_fit(variable: Variable, shape: Sequence[int], source: str) -> None:
    if not fits(variable, shape):
        hint = "; add a first axis for the batch" if fits(variable, [1, *shape]) else ""
        raise ValueError(
            f"input {variable.name!r} takes shape {shape_text(variable.shape)}, "
            f"but {source} has {shape_text(shape)}{hint}"
        )
