"""The text of ops and blocks, which `print(program)` shows."""

from typing import Any

import numpy as np

from oarlock.graph.hooks import extend
from oarlock.graph.program import Block, Operator


def format_attribute(value: Any) -> str:
    if isinstance(value, Block):
        return f"block {value.idx}"
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= 8 else f"<{value.size} values>"
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_attribute, value))}]"
    return "..." if value is ... else str(value)


def _op_text(op: Operator) -> str:
    arguments = []
    for slot in op.definition.inputs:
        if names := ", ".join(op.input(slot.name)):
            listed = f"[{names}]" if slot.many else names
            arguments.append(f"{slot.name}={listed}" if slot.optional else listed)
    arguments += [f"{name}={format_attribute(value)}" for name, value in op.attributes.items()]
    note = f"  # in {op.wanted_precision.dtype}" if op.wanted_precision else ""
    return f"{', '.join(map(repr, op.outputs))} = {op.type}({', '.join(arguments)}){note}"


def _block_text(block: Block) -> str:
    arguments = f"({', '.join(map(repr, block.arguments))})" if block.parent else ""
    lines = [f"block {block.idx}{arguments}:"]
    for variable in block.vars.values():
        if variable.is_data:
            lines.append(f"  data {variable!r}")
        elif variable.persistable:
            lines.append(f"  {'parameter' if variable.is_parameter else 'state'} {variable!r}")
    role = "forward"
    for op in block.ops:
        if op.role != role:
            role = op.role
            lines.append(f"  # {role}")
        lines.append(f"  {op!r}")
    if block.parent:
        lines.append(f"  return {', '.join(result.name for result in block.results)}")
    return "\n".join(lines)


extend(Operator, __repr__=_op_text)
extend(Block, __str__=_block_text)
