"""The calls that a branch or a loop makes of its blocks, so that a comparison can follow it inside."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from oarlock.graph.ops.control_flow import BranchOp, Cond
from oarlock.graph.program import Operator
from oarlock.kernels.context import HostArray


class BlockCall(NamedTuple):
    """`block` is the name of the op's attribute. A scan's `iteration` is the number of its slice."""

    block: str
    iteration: int | None
    feed: dict[str, HostArray]


def block_calls(
    op: Operator, inputs: Mapping[str, Sequence[HostArray]], run: Callable[[BlockCall], list[HostArray]]
) -> Iterator[BlockCall]:
    """Each call in turn. `run` gives a call's results, from which a loop's next call follows."""

    def call(name: str, iteration: int | None, passed: Sequence[HostArray]) -> BlockCall:
        block = op.blocks[name]
        names = (each.name for each in block.arguments)
        return BlockCall(name, iteration, dict(zip(names, block.taken(passed), strict=True)))

    captured = inputs.get("Input", ())
    if isinstance(op.definition, BranchOp):
        names = op.definition.branch_names(len(op.blocks))
        selector = inputs[op.definition.inputs[0].name][0].item()
        number = int(not selector) if isinstance(op.definition, Cond) else selector
        yield call(names[number if 0 <= number < len(names) else -1], None, captured)
        return
    carried = inputs.get("Carried", ())
    if scanned := inputs.get("Scanned"):
        for number in range(len(scanned[0]))[:: -1 if op.attributes["reverse"] else 1]:
            yield (made := call("body", number, [*carried, *(x[number, ...] for x in scanned), *captured]))
            carried = run(made)[: len(carried)]
        return
    condition, numbers = inputs["Cond"][0], itertools.count()
    while condition.item():
        yield (made := call("body", next(numbers), [*carried, *captured]))
        condition, *carried = run(made)[: 1 + len(carried)]
