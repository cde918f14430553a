"""Making the blocks that ops own.

A user's function is traced into an open block, whose ops read and write outer variables freely. Closing
it turns those into arguments and results, so that everything later sees a pure function.
"""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from oarlock.graph import builder
from oarlock.graph.definition import OpDefinition, Slot
from oarlock.graph.dtypes import BOOL, FLOATS
from oarlock.graph.layouts import ANY_LAYOUT
from oarlock.graph.meta import KernelKey, TensorMeta
from oarlock.graph.program import Block, Operator
from oarlock.graph.variable import Variable


class BlockOp(OpDefinition):
    """An op whose attributes include blocks. Its `many` inputs, in order, are each block's arguments.

    Its `gradient` also gets `wanted`, the names of the inputs that need one, since a block's ops are not
    pruned one by one.
    """

    outputs = (Slot("Out", many=True),)
    infers_kinds = True
    # Whether a block may run more than once, so that what it reads is best moved beforehand.
    repeats = False
    # A block yields this many values that the host reads to steer by, and then one for each output.
    steering_results = 0

    def carried_count(self, inputs: Mapping[str, Sequence[Any]]) -> int:
        """How many outputs are passed back in as the first arguments. The others can be left out."""
        return 0

    def argument_metas(self, block: Block, inputs: Mapping[str, Sequence[TensorMeta]]) -> list[TensorMeta]:
        """What holds for the block's arguments every time it runs."""
        return [meta for slot in self.inputs if slot.many for meta in inputs[slot.name]]

    def arguments_behind(self, blocks: Iterable[Block], carried: int, outputs: Collection[int]) -> set[int]:
        """The arguments that a gradient of these outputs can reach, all by position.

        The others must get none: a gradient of zeros would turn into NaN at an infinite slope.
        """
        found = {position for position in outputs if position < carried}
        for block in blocks:
            followed: set[int] = set()
            pending = set(outputs)
            while pending:
                results = (block.results[self.steering_results + position] for position in pending)
                names = names_behind(block.ops, results)
                found.update(position for position, each in enumerate(block.arguments) if each.name in names)
                followed |= pending
                pending = {position for position in found if position < carried} - followed
        return found

    def get_expected_kernel_type(self, backend: str, inputs: Any, outputs: Any) -> KernelKey:
        return KernelKey(backend, ANY_LAYOUT, BOOL)

    def get_kernel_type_for_var(self, slot: str, meta: TensorMeta, expected: KernelKey) -> KernelKey:
        # Each block is planned on its own, and that decides what is moved.
        return expected


def names_behind(ops: Sequence[Operator], targets: Iterable[Variable]) -> set[str]:
    """The variables from before `ops` that a gradient of `targets` can reach through them."""
    names = {each.name for each in targets if each.dtype in FLOATS}
    for op in reversed(ops):
        outputs = [
            index for index, each in enumerate(op.outputs) if each.name in names and not each.stop_gradient
        ]
        names.difference_update(op.output_arg_names)
        if not outputs:
            continue
        definition = op.definition
        slots = (slot for slot in definition.inputs if slot.use in ("data", "scalar"))
        read = [each for slot in slots for each in op.inputs.get(slot.name, ())]
        if isinstance(definition, BlockOp):
            carried = definition.carried_count(op.inputs)
            read = [
                read[index] for index in definition.arguments_behind(op.blocks.values(), carried, outputs)
            ]
        names.update(each.name for each in read if each.dtype in FLOATS)
    return names


class OpenBlock:
    """A block inside the current one, while it is being traced."""

    def __init__(self) -> None:
        parent = builder.current_block()
        self.block = Block(parent.program, parent)
        # The outer variables that it writes, and what they hold at its end.
        self.written: dict[Variable, TensorMeta] = {}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Ops go to the block. Afterwards the outer variables are again as they were before it."""
        try:
            with builder.building(block=self.block):
                yield
        finally:
            for variable, (meta, writer) in self.block.overwritten.items():
                self.written[variable] = variable.meta
                variable.meta, variable.op = meta, writer
            self.block.overwritten = {}

    def discard(self) -> None:
        del self.block.program.blocks[self.block.idx :]

    def declare(self, stem: str, meta: TensorMeta) -> Variable:
        """A variable that no op writes, to serve as an argument."""
        variable = Variable(self.block, self.block.program.fresh_name(stem), meta)
        self.block.add_variable(variable)
        return variable

    def outer_reads(self, results: Iterable[Variable]) -> list[Variable]:
        read = (*(each for op in self.block.ops for each in op.input_variables), *results)
        return [variable for variable in dict.fromkeys(read) if variable.block is not self.block]

    def stand_in(self, outer: Variable) -> Variable:
        """The block's own variable of the same name, which `close` puts in the outer one's place."""
        if outer.name not in self.block.vars:
            own = self.block.vars[outer.name] = Variable(self.block, outer.name, outer.meta)
            own.stop_gradient = outer.stop_gradient
        return self.block.vars[outer.name]

    def entry_for(self, outer: Variable, meta: TensorMeta) -> Variable:
        """An argument that the stand-in starts from. Arguments themselves are never rewritten."""
        argument, own, ops = self.declare("argument", meta), self.stand_in(outer), self.block.ops
        own.meta = meta
        with builder.building(block=self.block):
            self.block.set_ops([builder.append_op("assign", [argument], {}, [own]), *ops])
        own.meta = self.written.get(outer, meta)
        return argument

    def close(self, arguments: Sequence[Variable], results: Sequence[Variable]) -> Block:
        """Outer variables, in the two lists and in the ops, are replaced by their stand-ins."""

        def own(variables: Iterable[Variable]) -> list[Variable]:
            return [each if each.block is self.block else self.stand_in(each) for each in variables]

        ops = [
            replace(op, inputs={slot: own(each) for slot, each in op.inputs.items()}, outputs=own(op.outputs))
            for op in self.block.ops
        ]
        for op in ops:
            for output in op.outputs:
                output.op = op
        self.block.set_ops(ops)
        self.block.arguments, self.block.results = own(arguments), own(results)
        return self.block


def with_results(block: Block, results: Sequence[Variable]) -> Block:
    """The same ops, yielding other results."""
    changed = copy.copy(block)
    changed.results = list(results)
    return changed


def replay(block: Block, arguments: Sequence[Variable]) -> list[Variable]:
    """Appends an owned block's ops to the current block, reading `arguments`, and returns its results.

    This is how a gradient gets at the values inside a block. No side effect happens a second time.
    """
    current = {old.name: new for old, new in zip(block.arguments, arguments, strict=True)}
    for operator in _for_replay(block).ops:
        definition = operator.definition
        inputs = {
            slot: [current[each.name] for each in variables] for slot, variables in operator.inputs.items()
        }
        attributes = builder.given_attributes(definition, inputs, operator.attributes)
        with builder.copying(operator):
            again = builder.append_op(operator.type, definition.arguments(inputs), attributes)
        for old, new in zip(operator.outputs, again.outputs, strict=True):
            new.stop_gradient = old.stop_gradient
            current[old.name] = new
    return [current[result.name] for result in block.results]


def _for_replay(block: Block) -> Block:
    ops = []
    for op in block.ops:
        attributes = op.definition.without_effects(op.attributes) if op.call_site else op.attributes
        if attributes is None:
            assert op.call_site is not None
            op.call_site.is_replayed, attributes = True, op.attributes
        owned = {name: _for_replay(each) for name, each in op.blocks.items()}
        ops.append(replace(op, attributes={**attributes, **owned}))
    changed = copy.copy(block)
    changed.set_ops(ops)
    return changed
