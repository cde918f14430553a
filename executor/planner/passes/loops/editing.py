"""A loop in a form that can be edited, and what its outputs need of its body."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from oarlock.executor.dataflow import Node, Value
from oarlock.executor.planner.passes.scratch import Scratch
from oarlock.graph import builder
from oarlock.graph.definition import find_definition
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.control_flow import BranchOp
from oarlock.graph.ops.views import RESHAPING
from oarlock.graph.program import Block, Operator, Variable


class Carried(NamedTuple):
    argument: Variable
    following: Variable
    first: Variable
    output: Value | None
    is_varying: bool = False


@dataclass
class Loop:
    """A loop in a form that can be edited.

    `scanned` and `captured` map the body's arguments to variables outside it, which belong to a `Scratch`.
    `stacked` maps outputs to the body's results. A `while` has a `condition`, whose argument is unused.
    """

    node: Node
    ops: list[Operator]
    condition: Carried | None
    carried: list[Carried]
    scanned: dict[Variable, Variable]
    captured: dict[Variable, Variable]
    stacked: dict[Value, Variable]
    # The op that writes each variable which is written only once.
    writers: dict[str, Operator] = field(init=False)

    def __post_init__(self) -> None:
        counts = Counter(name for op in self.ops for name in op.output_arg_names)
        self.writers = {name: op for op in self.ops for name in op.output_arg_names if counts[name] == 1}

    def writer(self, variable: Variable, op_type: str) -> Operator | None:
        op = self.writers.get(variable.name)
        return op if op and op.type == op_type and op.device == self.node.device else None

    def original(self, variable: Variable) -> Variable:
        """The earliest variable that is known to hold the same tensor."""
        while (op := self.writers.get(variable.name)) and op.type in RESHAPING:
            (source,) = op.inputs["X"]
            is_same = op.type == "assign" or source.meta.shape == variable.meta.shape
            if not (is_same and source.dtype == variable.dtype and self.has_one_value(source)):
                break
            variable = source
        return variable

    def has_one_value(self, variable: Variable) -> bool:
        return variable.name in self.writers or variable in set(self.node.attributes["body"].arguments)


class Uses(NamedTuple):
    """The ops that some results need, and the arguments whose elements or only whose shapes they need.

    An op that is needed only for the shape that it passes on is replaced by an `assign`.
    """

    ops: list[Operator]
    elements: set[str]
    shapes: set[str]


def opened(node: Node, scratch: Scratch, read: set[Value]) -> Loop:
    body: Block = node.attributes["body"]
    conditions, first, scanned, captured = (
        [scratch.variable(value) for value in node.inputs.get(slot, ())]
        for slot in ("Cond", "Carried", "Scanned", "Input")
    )
    arguments, results = iter(body.arguments), iter(body.results)
    condition = Carried(body.results[0], next(results), conditions[0], None) if conditions else None
    carried = [
        Carried(
            next(arguments),
            next(results),
            each,
            output if output in read else None,
            n in node.attributes["varying"],
        )
        for n, (each, output) in enumerate(zip(first, node.outputs, strict=False))
    ]
    stacked = {
        each: result for each, result in zip(node.outputs[len(first) :], results, strict=True) if each in read
    }
    slices, others = ({next(arguments): each for each in some} for some in (scanned, captured))
    return Loop(node, body.ops, condition, carried, slices, others, stacked)


def append_loop(loop: Loop) -> dict[Value, Variable]:
    """Appends the loop to the scratch program, and returns the variable for each output that is wanted."""
    steering = [loop.condition.following] if loop.condition else []
    results = [*steering, *(each.following for each in loop.carried), *loop.stacked.values()]
    arguments = [*(each.argument for each in loop.carried), *loop.scanned, *loop.captured]
    attributes = {
        "body": loop.node.attributes["body"].edited(
            arguments, _uses_of(loop.ops, results, loop.scanned).ops, results
        ),
        "varying": tuple(number for number, each in enumerate(loop.carried) if each.is_varying),
    }
    first, captured = [each.first for each in loop.carried], list(loop.captured.values())
    if loop.condition:
        op = builder.append_op("while", [loop.condition.first, first, captured], attributes)
    else:
        attributes["reverse"] = loop.node.attributes.get("reverse", False)
        op = builder.append_op("scan", [first, list(loop.scanned.values()), captured], attributes)
    values = [*(each.output for each in loop.carried), *loop.stacked]
    return {value: variable for value, variable in zip(values, op.outputs, strict=True) if value}


def _uses_of(body: Sequence[Operator], results: Iterable[Variable], slices: Iterable[Variable] = ()) -> Uses:
    """The result of an op that has moved out of the loop is among the `slices`."""
    elements, shapes, ops = {each.name for each in results}, set[str](), []
    given, keeping_shape = {each.name for each in slices}, set(_keeping_shape(body))
    for op in reversed(body):
        written = set(op.output_arg_names) - given
        if not (wanted := written & elements | written & shapes):
            continue
        only_shapes: set[str] = set()
        if written.isdisjoint(elements) and op in keeping_shape:
            op = replace(
                op, definition=find_definition("assign"), inputs={"X": op.inputs["X"]}, attributes={}
            )
            only_shapes = set(op.input("X"))
        elif isinstance(op.definition, BranchOp):
            op, only_shapes = _trimmed_branches(op, wanted)
        elements -= written
        shapes -= written
        for slot in op.inputs:
            is_metadata = op.definition.slot(slot).use == "metadata"
            for name in op.input(slot):
                (shapes if is_metadata or name in only_shapes else elements).add(name)
        ops.append(op)
    return Uses(ops[::-1], elements, shapes - elements)


def _trimmed_branches(op: Operator, wanted: set[str]) -> tuple[Operator, set[str]]:
    """The op with only the `wanted` outputs, and the inputs whose elements no branch then reads."""
    kept = [position for position, each in enumerate(op.outputs) if each.name in wanted]
    passed, blocks = op.input("Input"), {}
    unread = set(passed).difference(op.input(op.definition.inputs[0].name))
    for name, block in op.blocks.items():
        uses = _uses_of(block.ops, results := [block.results[position] for position in kept])
        blocks[name] = block.edited(block.arguments, uses.ops, results)
        unread -= {
            each
            for each, own in zip(block.taken(passed), block.arguments, strict=True)
            if own.name in uses.elements
        }
    outputs, metas = [op.outputs[each] for each in kept], [op.output_metas[each] for each in kept]
    return replace(op, outputs=outputs, output_metas=metas, attributes=blocks), unread


def _keeping_shape(ops: Iterable[Operator]) -> Iterator[Operator]:
    """The ops whose one result has the shape and the dtype of their operand `X`."""
    latest: dict[str, TensorMeta] = {}
    for op in ops:
        metas = [*(latest.get(each.name, each.meta) for each in op.inputs.get("X", ())), *op.output_metas]
        is_dense = len(op.outputs) == 1 and len(metas) == 2 and all(each.is_dense for each in metas)
        if is_dense and (metas[0].shape, metas[0].dtype) == (metas[1].shape, metas[1].dtype):
            yield op
        latest.update(zip(op.output_arg_names, op.output_metas, strict=True))


def liveness(loop: Loop) -> tuple[list[Carried], Uses]:
    """The carried values that the loop's wanted outputs depend on, and all that an iteration then uses."""
    roots = [*loop.stacked.values(), *([loop.condition.following] if loop.condition else [])]
    live: list[Carried] = []
    while True:
        uses = _uses_of(loop.ops, [*roots, *(each.following for each in live)], loop.scanned)
        found = [
            each
            for each in loop.carried
            if each.output
            or each.argument.name in uses.elements
            or (each.is_varying and each.argument.name in uses.shapes)
        ]
        if len(found) == len(live):
            return live, uses
        live = found


def prune(loop: Loop) -> Uses:
    """A carried value of which only the shape is needed is passed in from outside instead."""
    live, uses = liveness(loop)
    kept, used = {each.argument for each in live}, uses.elements | uses.shapes
    passed = loop.captured | {each.argument: each.first for each in loop.carried if each.argument not in kept}
    loop.carried, loop.captured = live, {each: passed[each] for each in passed if each.name in used}
    return uses
