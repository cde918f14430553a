"""Inputs for a model when the user gives none. They are the same each time."""

from collections.abc import Iterable

import numpy as np

from oarlock.arguments import Array
from oarlock.command_line.models import Model
from oarlock.graph.dtypes import FLOATS
from oarlock.graph.ops.views import ReshapingOp
from oarlock.graph.program import Block, Variable

_INDEX_SLOTS = ("Ids", "Index", "IndexTensor", "Label", "Rows")
_PASSING_ON = ("cast", "checked_index", "expand", "select", "slice", "split", "transpose")


def _is_index(block: Block, names: Iterable[str]) -> bool:
    """Whether the values of any of these variables, as they are, choose among rows or classes."""
    same = set(names)
    for op in block.ops:
        slots = [slot for slot in op.inputs if not same.isdisjoint(op.input(slot))]
        if (op.type == "in_range" and slots) or any(slot in _INDEX_SLOTS for slot in slots):
            return True
        for inner in op.blocks.values() if slots else ():
            passed = [name for slot in op.definition.inputs if slot.many for name in op.input(slot.name)]
            pairs = zip(inner.arguments, inner.taken(passed), strict=True)
            if _is_index(inner, (argument.name for argument, name in pairs if name in same)):
                return True
        passes_on = isinstance(op.definition, ReshapingOp) or op.type in _PASSING_ON
        if passes_on and op.definition.inputs[0].name in slots:
            same.update(op.output_arg_names)
    return False


def generated(model: Model, variable: Variable, shape: tuple[int, ...]) -> tuple[Array, str]:
    """The array, and a few words on what it holds."""
    if variable.dtype in FLOATS:
        generator = np.random.default_rng(list(model.inputs).index(variable.name))
        return generator.random(shape, np.float32).astype(variable.dtype, copy=False), "random from 0 to 1"
    value = int(not _is_index(model.program.global_block(), [variable.name]))
    return np.full(shape, value, variable.dtype), f"all {value}"
