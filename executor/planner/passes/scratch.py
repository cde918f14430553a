"""Lets a pass make nodes with the ordinary builder, in a scratch program whose variables stand for values."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager

from oarlock.executor.dataflow import Node, Value
from oarlock.graph import builder
from oarlock.graph.program import Operator, Program, Variable


class Scratch:
    def __init__(self) -> None:
        self._block = Program().global_block()
        self.values: dict[Variable, Value] = {}

    def variable(self, value: Value) -> Variable:
        variable = Variable(self._block, self._block.program.fresh_name(value.variable), value.meta)
        self._block.add_variable(variable)
        self.values[variable] = value
        return variable

    def marked_as(self, origin: Node) -> AbstractContextManager[None]:
        """Ops made inside the `with` block go here, and are marked as the node is."""
        return builder.building(
            block=self._block,
            source=origin.source,
            device=origin.device,
            nesting=origin.nesting,
            role=origin.role,
            call_site=origin.call_site,
            wanted_precision=origin.wanted_precision,
        )

    def repeat(self, node: Node, data: Sequence[Variable]) -> Sequence[Variable]:
        """Appends the node's op again, with `data` in place of its first inputs, and returns the outputs."""
        given, definition, inputs = iter(data), node.definition, dict[str, list[Variable]]()
        for slot, value in node.reads():
            variable = next(given, None)
            inputs.setdefault(slot.name, []).append(self.variable(value) if variable is None else variable)
        attributes = builder.given_attributes(definition, inputs, node.attributes)
        return builder.append_op(node.type, definition.arguments(inputs), attributes).outputs

    def discard(self, ops: Collection[Operator]) -> None:
        """Leaves these ops out of what `collect` returns."""
        self._block.set_ops([op for op in self._block.ops if op not in ops])

    def collect(self, given: Mapping[Variable, Value], stem: str) -> list[Node]:
        """Removes the new ops and returns them as nodes. A result not in `given` is named after `stem`."""
        nodes = []
        for op in self._block.ops:
            for output in op.outputs:
                suffix = f"@{output.name.partition('.')[0]}"
                self.values[output] = given.get(output) or Value(stem, output.meta, suffix)
            inputs = {slot: [self.values[each] for each in passed] for slot, passed in op.inputs.items()}
            outputs = [self.values[output] for output in op.outputs]
            marks = op.source, op.device, op.nesting, op.role, op.call_site, op.wanted_precision
            nodes.append(Node(op.definition, inputs, outputs, op.attributes, *marks))
        self._block.set_ops([])
        return nodes
