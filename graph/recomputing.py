"""Marks regions of a forward pass whose values the backward pass computes again, instead of keeping them.

The mark is a part of an op's `Nesting`, so its gradient ops and all that the planner derives from it have it
too. The program gains no ops: `executor/planner/passes/recompute.py` makes the copies.
"""

from collections.abc import Iterable, Sequence

from oarlock.graph.program import Block, Operator, Variable


def mark_region(block: Block, ops: Iterable[Operator]) -> None:
    name = block.program.fresh_name("region")
    for op in ops:
        op.nesting = op.nesting._replace(recomputed=name)
    block.program.changed()


def mark_between(block: Block, checkpoints: Sequence[Variable]) -> None:
    """Ends a region at each checkpoint's op. Those after the last are in none: their gradients come first."""
    ends, region = {each.op for each in checkpoints}, list[Operator]()
    for op in block.ops:
        if op.role == "forward" and not op.nesting.recomputed:
            region.append(op)
        if op in ends:
            mark_region(block, region)
            region = []
