"""Moving ops that were appended to a block up to where their inputs exist."""

from collections.abc import Collection

from oarlock.graph.ops.collectives import Collective
from oarlock.graph.program import Block, Operator


def earliest_positions(block: Block, movable: Collection[Operator]) -> dict[Operator, int]:
    """For each op, the position of the one that it must follow if it is `movable`, and otherwise its own."""
    positions: dict[Operator, int] = {}
    written: dict[str, int] = {}
    touched: dict[str, int] = {}
    last_collective = 0
    for position, op in enumerate(block.ops):
        reads, writes, is_collective = (
            op.input_arg_names,
            op.output_arg_names,
            isinstance(op.definition, Collective),
        )
        if op in movable:
            position = max(
                last_collective if is_collective else 0,
                *(written.get(name, 0) for name in reads),
                *(touched.get(name, 0) for name in writes),
            )
        positions[op] = position
        written.update(dict.fromkeys(writes, position))
        touched.update({name: max(touched.get(name, 0), position) for name in (*reads, *writes)})
        if is_collective:
            last_collective = position
    return positions


def hoist(block: Block, movable: Collection[Operator]) -> None:
    """Collectives keep their order."""
    block.set_ops(sorted(block.ops, key=earliest_positions(block, movable).__getitem__))
