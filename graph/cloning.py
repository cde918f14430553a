"""`Program.clone`: a copy of a program, whole or without what only training needs."""

from collections.abc import Sequence
from dataclasses import replace

from oarlock.graph.hooks import extend
from oarlock.graph.program import Block, Operator, Program, Variable


def _clone(self: Program, for_test: bool = False) -> Program:
    """An independent copy, which shares state with this program through the scope.

    `for_test` leaves out gradient and optimizer ops and sets every `is_test` attribute. Gradients
    that a kept op reads, as in a loss on a derivative, stay. Writing one to state counts as training.
    """
    clone = Program()
    clone.schedules = {} if for_test else dict(self.schedules)
    clone._name_counts, clone.models = dict(self._name_counts), set(self.models)
    _copy_block(self.global_block(), clone.global_block(), for_test)
    clone.initializations, clone.file_names = dict(self.initializations), dict(self.file_names)
    clone.built_in_names, clone.defaults = self.built_in_names, self.defaults
    return clone


def _without_own_updates(block: Block) -> list[Operator]:
    """Leaves out the ops that only write state from gradients, such as accumulation or a handwritten step."""
    kept: list[Operator] = []
    from_gradients: set[str] = set()
    for op in block.ops:
        if op.role == "backward" or (
            op.role == "forward" and from_gradients.intersection(op.input_arg_names)
        ):
            from_gradients.update(op.output_arg_names)
            if op.role == "forward" and op.outputs and all(each.persistable for each in op.outputs):
                continue
        kept.append(op)
    return kept


def _ops_for_test(block: Block) -> list[Operator]:
    kept: list[Operator] = []
    needed = {result.name for result in block.results}
    for_training: set[str] = set()
    for op in reversed(_without_own_updates(block)):
        is_read = not needed.isdisjoint(op.output_arg_names)
        # A random draw that only dropout read must go too, or it would advance the random state.
        is_training_only = (
            bool(op.outputs) and op.outputs[0].name in for_training and op.outputs[0].name not in needed
        )
        if (op.role == "forward" and not is_training_only) or (op.role == "backward" and is_read):
            unused = op.definition.training_inputs
            for_training.update(name for slot in unused for name in op.input(slot))
            inputs = {slot: variables for slot, variables in op.inputs.items() if slot not in unused}
            attributes = {**op.attributes, "is_test": True} if "is_test" in op.attributes else op.attributes
            kept.append(replace(op, inputs=inputs, attributes=attributes))
            needed.update(kept[-1].input_arg_names)
    return kept[::-1]


def _copy_block(block: Block, target: Block, for_test: bool) -> Block:
    ops = _ops_for_test(block) if for_test else block.ops
    dropped = {name for op in block.ops for name in op.output_arg_names}
    dropped -= {name for op in ops for name in (*op.output_arg_names, *op.input_arg_names)}
    for variable in block.vars.values():
        if variable.name not in dropped or variable.persistable or variable.is_data:
            target.adopt(variable)

    def counterparts(variables: Sequence[Variable]) -> list[Variable]:
        return [copied for variable in variables if (copied := target.find(variable.name)) is not None]

    for op in ops:
        attributes = dict(op.attributes)
        for name, owned in op.blocks.items():
            attributes[name] = _copy_block(owned, Block(target.program, target), for_test)
        inputs = {slot: counterparts(variables) for slot, variables in op.inputs.items()}
        copied = replace(
            op, block=target, inputs=inputs, outputs=counterparts(op.outputs), attributes=attributes
        )
        target.append(copied)
        for output in copied.outputs:
            output.op = copied
    target.arguments, target.results = counterparts(block.arguments), counterparts(block.results)
    target.positions = block.positions
    return target


extend(Program, clone=_clone)
