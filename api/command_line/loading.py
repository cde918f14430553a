"""Loading the model that the options name."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from oarlock import onnx, static
from oarlock.command_line.arrays import array_shapes
from oarlock.command_line.messages import listed
from oarlock.command_line.models import Model
from oarlock.command_line.shapes import given_shapes
from oarlock.graph.errors import suggest
from oarlock.graph.program import Program
from oarlock.saving.finding import find_model


@contextmanager
def loaded(options: argparse.Namespace) -> Iterator[Model]:
    """The model, with its weights in a scope of its own. That needs no device."""
    path = str(find_model(os.path.expanduser(options.model)))
    with static.scope_guard(static.Scope()):
        is_onnx = path.lower().endswith(".onnx")
        program, names, outputs = _load_onnx(path, options) if is_onnx else static.load_inference_model(path)
        block = program.global_block()
        for name in options.fetch or ():
            if block.named(name) is None:
                raise ValueError(
                    f"the model has no variable {name!r}{suggest(name, block.vars)}; "
                    f"its outputs are {listed(outputs)}"
                )
        fetches = [block.var(name) for name in options.fetch] if options.fetch else outputs
        yield Model(program, {name: block.var(name) for name in names}, fetches)


def _load_onnx(path: str, options: argparse.Namespace) -> list[Any]:
    """Sizes stay open, unless the import needs those that the options give, or has to guess at ranks."""
    from oarlock.onnx.graphs import InputsNeededError

    found = None
    try:
        program, names, _ = found = onnx.load(path)
        if program.defaults is None or program.defaults.reversed_guesses is None:
            return found
        inputs_only = Model(program, {name: program.global_block().var(name) for name in names}, [])
    except InputsNeededError as error:
        inputs_only = Model(Program(), error.declared, [], error.rankless)
    shapes = given_shapes(inputs_only, getattr(options, "shape", ()))
    shapes |= array_shapes(inputs_only, getattr(options, "input", ()))
    if found is not None and not shapes:
        return found
    try:
        return onnx.load(path, shapes=shapes)
    except InputsNeededError as error:
        if unsized := sorted(error.inputs - shapes.keys()):
            advice = f"Give {unsized} with {'--shape' if 'shape' in options else '--input'}"
        else:
            advice = f"Load it from Python, with the values of {sorted(error.inputs)} as constants="
        raise NotImplementedError(f"{error.problem}. {advice}") from None
