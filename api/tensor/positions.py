"""Working out, while a loop's body is traced, how an index follows from the loop's counters."""

from collections.abc import Sequence
from typing import NamedTuple

from oarlock.graph import builder
from oarlock.graph.dtypes import INDICES
from oarlock.graph.meta import TensorMeta
from oarlock.graph.program import Block, Operator, Variable

# Ops that give the one element of their first input.
_COPIES = {"assign", "cast", "in_range", "require_shape", "reshape", "squeeze", "unsqueeze"}
_SIGNS = {"add": 1, "subtract": -1}


class Origin(NamedTuple):
    """`offset` plus what the variable named `counter` held as the iteration began. A constant has none."""

    counter: str | None
    offset: int


def known_integer(meta: TensorMeta) -> int | None:
    return value if meta.contents and isinstance(value := meta.contents[0], int) else None


def enclosing_blocks(outermost: Block | None = None) -> list[Block]:
    """The current block and those around it, from the innermost, up to but not including `outermost`."""
    blocks = []
    block: Block | None = builder.current_block()
    while block is not None and block is not outermost:
        blocks.append(block)
        block = block.parent
    return blocks


def origin(index: int | Variable, body: Block) -> Origin | None:
    """None if the index is not known to be a counter of that loop plus a constant."""
    if isinstance(index, int):
        return Origin(None, index)
    blocks = enclosing_blocks(body.parent)
    if any(block.is_loop_body for block in blocks[:-1]):
        return None
    return _after([op for block in reversed(blocks) for op in block.ops], index, blocks)


def _after(ops: Sequence[Operator], x: Variable, blocks: Sequence[Block]) -> Origin | None:
    if x.dtype not in INDICES:
        return None
    at = next((at for at in reversed(range(len(ops))) if x.name in ops[at].output_arg_names), None)
    if at is None:
        value = None if any(x in block.overwritten for block in blocks) else known_integer(x.meta)
        return Origin(x.name, 0) if value is None else Origin(None, value)
    op, earlier = ops[at], ops[:at]
    if (value := known_integer(op.output_metas[op.output_arg_names.index(x.name)])) is not None:
        return Origin(None, value)
    operands = list(op.input_variables)
    if op.type in _COPIES:
        return _after(earlier, operands[0], blocks)
    if op.type not in _SIGNS or (second := _after(earlier, operands[1], blocks)) is None:
        return None
    if (first := _after(earlier, operands[0], blocks)) is None:
        return None
    if second.counter is not None and (first.counter is not None or op.type != "add"):
        return None
    return Origin(first.counter or second.counter, first.offset + _SIGNS[op.type] * second.offset)
