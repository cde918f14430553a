"""Finding the constants from which a program's shapes were worked out, and which therefore cannot be fed."""

from dataclasses import replace

from oarlock.graph.meta import TensorMeta
from oarlock.graph.program import Block, Operator, Variable


def decides_shapes(variable: Variable) -> bool:
    """Whether some size that the program takes as known would be unknown if the variable were fed."""
    return variable.meta.has_known_elements and _reach_sizes(variable.block, {variable.name})


def _metas_if_fed(op: Operator, names: set[str]) -> list[TensorMeta]:
    def fed(each: Variable) -> TensorMeta:
        is_fed = each.name in names and each.meta.can_hold_sizes
        return replace(each.meta, contents=each.meta.unknown_contents(each.name)) if is_fed else each.meta

    return op.definition.infer(
        {slot: [*map(fed, given)] for slot, given in op.inputs.items()}, op.attributes
    )[0]


def _reach_sizes(block: Block, names: set[str]) -> bool:
    """Whether a known size depends on the contents of these variables. Adds their dependents to `names`."""
    for op in block.ops:
        if names.isdisjoint(op.input_arg_names):
            continue
        for output, built, fed in zip(op.outputs, op.output_metas, _metas_if_fed(op, names), strict=True):
            if any(
                isinstance(one, int) and one != other
                for one, other in zip(built.shape, fed.shape, strict=True)
            ):
                return True
            if built.has_known_elements and built.contents != fed.contents:
                names.add(output.name)
        passed = [each for slot in op.definition.inputs if slot.many for each in op.inputs.get(slot.name, ())]
        for owned in op.blocks.values():
            inner = zip(owned.arguments, owned.taken(passed), strict=True)
            if _reach_sizes(owned, {own.name for own, each in inner if each.name in names}):
                return True
    return False
