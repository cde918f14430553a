"""The index that rewrite rules query: each value's producer and readers, and which values are constant."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.scratch import Scratch
from oarlock.graph.blocks import BlockOp
from oarlock.graph.dtypes import FLOAT32, FLOATS, HALVES
from oarlock.graph.ops.views import ReshapingOp
from oarlock.graph.program import Variable

# The longest chain of ops that a rule follows where matches may overlap. The bound keeps the pass linear.
MOST_STEPS = 6
_EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}


class Match(NamedTuple):
    """What a rule found: `build`, given a variable for each of `inputs`, appends ops that make `result`.

    The matched pattern is every node between `inputs` and `result`, apart from those of fixed values. It also
    ends at the values in `unread`, which the replacement does not need. If the pattern has `other_results`,
    `build` returns a list that has those after the first.
    """

    result: Value
    inputs: Sequence[Value | None]
    build: Callable[..., Variable | Sequence[Variable]]
    unread: Sequence[Value] = ()
    other_results: Sequence[Value] = ()

    @property
    def results(self) -> list[Value]:
        return [self.result, *self.other_results]


class Affine(NamedTuple):
    """`operand * factor + shift`, in the shape and dtype of the operand."""

    operand: Value
    factor: float
    shift: float


def operands(node: Node) -> list[Value]:
    return [value for _, value in node.reads()]


def keeps_meta(node: Node, operand: Value) -> bool:
    """Whether the node neither broadcasts nor promotes that operand, whatever the symbols turn out to be."""
    result = node.outputs[0].meta
    return result.dtype == operand.meta.dtype and result.shape == operand.meta.shape


def _is_copy(node: Node) -> bool:
    if node.type == "dropout":
        return bool(node.attributes["is_test"] and node.attributes["test_scale"] == 1)
    return node.type == "assign" or (node.type == "cast" and keeps_meta(node, node.inputs["X"][0]))


class Graph:
    """Its queries see through ops that only copy. Among the `readers`, None is a fetch or a write.

    A value is `fixed` if it follows from literals and from state that the plan does not write.
    """

    def __init__(self, flow: Dataflow) -> None:
        self.place = flow.place
        self.scratch = Scratch()
        self.producers: dict[Value, Node] = {}
        self.readers: dict[Value, set[Node | None]] = defaultdict(set)
        self.fixed = {*flow.constants, *(flow.state[name] for name in flow.state if name not in flow.writes)}
        self.removed: set[Node] = set()
        self._constants = flow.constants
        self._originals: dict[Value, Value] = {}
        for node in flow.nodes:
            self.add(node)
        for value in (*flow.fetches, *flow.writes.values()):
            self.readers[value].add(None)

    def add(self, node: Node) -> None:
        is_fixed = not node.definition.has_side_effects
        for values in node.inputs.values():
            is_fixed = is_fixed and self.fixed.issuperset(values)
            for value in values:
                self.readers[value].add(node)
        for value in node.outputs:
            self.producers[value] = node
        if is_fixed and not isinstance(node.definition, BlockOp):
            self.fixed.update(node.outputs)
        if _is_copy(node):
            self._originals[node.outputs[0]] = self.original(node.inputs["X"][0])

    def remove(self, node: Node) -> None:
        """Removes the node, and then any producers that are left without readers and have no side effects."""
        pending = [node]
        while pending:
            self.removed.add(node := pending.pop())
            for value in operands(node):
                self.readers[value].discard(node)
                if (producer := self.producers.get(value)) and self._is_dead(producer):
                    pending.append(producer)

    def _is_dead(self, node: Node) -> bool:
        if node in self.removed or node.definition.has_side_effects or isinstance(node.definition, BlockOp):
            return False
        return not any(self.readers[value] for value in node.outputs)

    def original(self, value: Value) -> Value:
        return self._originals.get(value, value)

    def same(self, first: Value, second: Value) -> bool:
        return self.original(first) is self.original(second)

    def producer(self, value: Value, *types: str) -> Node | None:
        """The node whose first result is the value, if it has one of `types`, or if none are given."""
        node = self.producers.get(value := self.original(value))
        return node if node and node.outputs[0] is value and (not types or node.type in types) else None

    def reader(self, value: Value, *types: str) -> Node | None:
        """The value's only reader, if it has one of `types`, or if none are given."""
        while len(self.readers[value]) == 1:
            (node,) = self.readers[value]
            if node is None or not node.outputs:
                break
            if not _is_copy(node):
                return node if not types or node.type in types else None
            value = node.outputs[0]
        return None

    def all_readers(self, value: Value) -> Iterator[Node]:
        """The nodes that read the value or a copy of it, in no particular order."""
        pending = [value]
        while pending:
            for node in filter(None, self.readers[pending.pop()]):
                if _is_copy(node):
                    pending.append(node.outputs[0])
                else:
                    yield node

    def other_operand(self, node: Node, value: Value) -> Value | None:
        """The other operand of a node that has two, if just one of them is `value`."""
        others = [each for each in operands(node) if not self.same(each, value)]
        return others[0] if len(others) == 1 and len(operands(node)) == 2 else None

    def elements(self, value: Value) -> Any:
        """A constant's elements, not necessarily in its shape, or its fill value. None if it is not one."""
        dtypes = []
        for _ in range(MOST_STEPS):
            if value not in self.fixed:
                break
            node = self.producers.get(value)
            if not (node and node.definition.only_rounds(node.attributes)):  # Readers skip such a rounding.
                dtypes.append(value.meta.dtype)
            if node is None or (node.type == "fill_constant" and "ValueTensor" not in node.inputs):
                found = self._constants.get(value) if node is None else np.array(node.attributes["value"])
                with np.errstate(all="ignore"):
                    for dtype in reversed(dtypes):
                        found = None if found is None else found.astype(dtype, copy=False)
                return found
            converts = node.type in ("cast", "fill_constant") and value.meta.dtype in FLOATS
            if not (converts or isinstance(node.definition, ReshapingOp)):
                break
            value = operands(node)[0]
        return None

    def number(self, value: Value, beside: Value) -> float | None:
        """The value of a one-element constant, in the dtype that the operand `beside` it is computed in."""
        if value not in self.fixed or value.meta.size != 1 or (found := self.elements(value)) is None:
            return None
        with np.errstate(all="ignore"):
            return float(found.astype(FLOAT32 if beside.meta.dtype in HALVES else beside.meta.dtype).item())

    def with_number(self, node: Node) -> Iterator[tuple[Value, float, bool]]:
        """If one of two operands is a number: the tensor, the number, and whether the number is first."""
        first, second = operands(node)
        for tensor, other, is_first in ((first, second, False), (second, first, True)):
            if (number := self.number(other, tensor)) is not None and keeps_meta(node, tensor):
                yield tensor, number, is_first

    def affine(self, node: Node | None) -> Affine | None:
        """What the node does, if it only multiplies by a finite number or adds one."""
        found = None
        if node is not None and node.type == "scale":
            factor, shift = node.attributes["scale"], node.attributes["bias"]
            after = shift if node.attributes["bias_after_scale"] else shift * factor
            found = Affine(node.inputs["X"][0], factor, after)
        elif node is not None and node.type in ("add", "subtract", "multiply", "divide"):
            for tensor, number, is_first in self.with_number(node):
                if node.type == "add":
                    found = Affine(tensor, 1, number)
                elif node.type == "subtract":
                    found = Affine(tensor, -1, number) if is_first else Affine(tensor, 1, -number)
                elif node.type == "multiply":
                    found = Affine(tensor, number, 0)
                elif number and not is_first:
                    found = Affine(tensor, 1 / number, 0)
        return found if found and math.isfinite(found.factor) and math.isfinite(found.shift) else None

    def unscaled(self, value: Value) -> Iterator[tuple[Value, float]]:
        """Pairs (x, factor) for which `value = x * factor`, starting with the value itself."""
        factor = 1.0
        for _ in range(MOST_STEPS):
            yield value, factor
            if not (step := self.affine(self.producer(value))) or step.shift:
                return
            value, factor = step.operand, factor * step.factor

    def power(self, node: Node | None) -> tuple[Value, float] | None:
        """The base and the exponent, if the node raises a tensor to a number."""
        if node is None:
            return None
        base = next(iter(operands(node)), None)
        if node.type == "pow":
            return next(((x, number) for x, number, first in self.with_number(node) if not first), None)
        exponent = node.attributes["exponent"] if node.type == "power" else _EXPONENTS.get(node.type)
        if node.type == "multiply" and self.same(*operands(node)):
            exponent = 2
        return (base, exponent) if base and exponent and keeps_meta(node, base) else None
