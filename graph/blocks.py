"""Building the blocks that control-flow ops own: the branches of a `cond` and the body of a loop.

A user's function is traced into an open block, whose ops read and write outer variables freely. Closing
it turns those into arguments and results, so that everything later sees a pure function.
"""

import copy
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from oarlock.graph import builder
from oarlock.graph.definition import OpDefinition, Slot
from oarlock.graph.dtypes import BOOL, FLOATS
from oarlock.graph.layouts import ANY_LAYOUT
from oarlock.graph.meta import KernelKey, TensorMeta
from oarlock.graph.program import Block, Operator, Variable


class BlockOp(OpDefinition):
    """An op whose attributes include blocks. It passes its `many` inputs to them: see `Block.taken`.

    Its `gradient` also gets `wanted`, the names of the inputs that need a gradient, because autodiff cannot
    prune the unneeded ones from inside a block afterwards. And it gets `totals`, the gradients that some
    inputs have so far. It may remove one and add to it inside its blocks, which spares them a tensor of zeros
    for each row that they read.
    """

    outputs = (Slot("Out", many=True),)
    infers_kinds = True
    # Whether a block may run more than once, in which case its inputs are best copied to it beforehand.
    repeats = False
    # A block first yields this many control values, such as a loop's condition, and then one for each output.
    steering_results = 0

    def carried_count(self, inputs: Mapping[str, Sequence[Any]]) -> int:
        """How many outputs are loop-carried: they become the first arguments, so they cannot be dropped."""
        return 0

    def argument_metas(
        self, inputs: Mapping[str, Sequence[TensorMeta]], attributes: Mapping[str, Any]
    ) -> list[TensorMeta]:
        """The metas of what it passes to its blocks, with only the facts that hold in every iteration."""
        return [meta for slot in self.inputs if slot.many for meta in inputs[slot.name]]

    def arguments_behind(self, blocks: Iterable[Block], carried: int, outputs: Collection[int]) -> set[int]:
        """The passed inputs that a gradient of these outputs can reach, all by position.

        The others must get no gradient, since a zero would become NaN where a derivative is infinite.
        """
        found = {position for position in outputs if position < carried}
        for block in blocks:
            followed: set[int] = set()
            pending = set(outputs)
            while pending:
                results = (block.results[self.steering_results + position] for position in pending)
                names = names_behind(block.ops, results)
                numbered = zip(block.positions or itertools.count(), block.arguments, strict=False)
                found.update(position for position, each in numbered if each.name in names)
                followed |= pending
                pending = {position for position in found if position < carried} - followed
        return found

    def get_expected_kernel_type(self, backend: str, inputs: Any, outputs: Any) -> KernelKey:
        return KernelKey(backend, ANY_LAYOUT, BOOL)

    def get_kernel_type_for_var(self, slot: str, meta: TensorMeta, expected: KernelKey) -> KernelKey:
        # No input is transformed for the op itself. Each block's own plan transforms what it reads.
        return expected


def names_behind(ops: Sequence[Operator], targets: Iterable[Variable]) -> set[str]:
    """The variables that `ops` read from earlier ops and that a gradient of `targets` can reach."""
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
        # The outer variables that it writes, each with its meta at the end of the block.
        self.written: dict[Variable, TensorMeta] = {}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """New ops go to the block. On exit, the outer variables that they wrote get their old metas back."""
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

    def local_for(self, outer: Variable) -> Variable:
        """The block's own variable of the same name, which `close` puts in the outer one's place."""
        if outer.name not in self.block.vars:
            own = self.block.vars[outer.name] = Variable(self.block, outer.name, outer.meta)
            own.stop_gradient = outer.stop_gradient
        return self.block.vars[outer.name]

    def argument_for(self, outer: Variable, meta: TensorMeta) -> Variable:
        """A new argument that gives `local_for(outer)` its first value, since no op may write an argument."""
        argument, own, ops = self.declare("argument", meta), self.local_for(outer), self.block.ops
        own.meta = meta
        with builder.building(block=self.block):
            self.block.set_ops([builder.append_op("assign", [argument], {}, [own]), *ops])
        own.meta = self.written.get(outer, meta)
        return argument

    def close(self, arguments: Sequence[Variable], results: Sequence[Variable]) -> Block:
        """Replaces each outer variable, in the ops and in the two lists, by its local counterpart."""

        def own(variables: Iterable[Variable]) -> list[Variable]:
            return [each if each.block is self.block else self.local_for(each) for each in variables]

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


def replay(block: Block, passed: Sequence[Variable]) -> list[Variable]:
    """Appends an owned block's ops to the current block, reading from `passed`, and returns its results.

    A gradient recomputes the values inside a block this way. No side effect happens a second time.
    """
    current = {old.name: new for old, new in zip(block.arguments, block.taken(passed), strict=True)}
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
