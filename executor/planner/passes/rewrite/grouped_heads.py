"""Finds the key heads that a program repeats for its query heads, so that attention need not copy them."""

from typing import NamedTuple

from oarlock.executor.dataflow import Node, Value
from oarlock.executor.planner.passes.rewrite.graph import MOST_STEPS, Graph, operands
from oarlock.graph.builder import apply
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Shape


class RepeatedHeads(NamedTuple):
    """A tensor of [..., groups * repeats, rows, columns], in which the heads of a group are all the same.

    It is made from `expanded`, which has the groups on `axis` and the repeats on the next one, by merging
    those two and putting the axes in `order`.
    """

    expanded: Value
    axis: int
    order: tuple[int, ...]

    @property
    def sizes(self) -> Shape:
        """The numbers of groups and of repeats."""
        return self.expanded.meta.shape[self.axis : self.axis + 2]

    def once(self, expanded: Variable) -> Variable:
        """The tensor as [..., groups, 1, rows, columns]."""
        heads = apply("slice", expanded, axis=self.axis + 1, start=0, end=1, step=1)
        *outer, _, rows, columns = (each + (each > self.axis) for each in self.order)
        return apply("transpose", heads, perm=(*outer, self.axis, self.axis + 1, rows, columns))


def repeated_heads(graph: Graph, value: Value) -> RepeatedHeads | None:
    order = tuple(range(value.meta.rank))
    for _ in range(MOST_STEPS):
        if len(order) < 3 or (node := graph.producer(value)) is None:
            break
        if node.type == "transpose":
            perm = node.attributes["perm"]
            value, order = operands(node)[0], tuple(perm[axis] % len(perm) for axis in order)
        elif node.type in ("reshape", "flatten") and _merges_repeats(graph, node, order[-3]):
            return RepeatedHeads(node.inputs["X"][0], order[-3], order)
        else:
            break
    return None


def _merges_repeats(graph: Graph, node: Node, axis: int) -> bool:
    """Whether the node only merges `axis` with the next, along which an `expand` has repeated its input."""
    expanded = node.inputs["X"][0]
    shape, expand = expanded.meta.shape, graph.producer(expanded, "expand")
    if expand is None or len(shape) != node.outputs[0].meta.rank + 1:
        return False
    groups, repeats, source = shape[axis], shape[axis + 1], expand.inputs["X"][0].meta.shape
    return (
        isinstance(groups, int)
        and isinstance(repeats, int)
        and groups * repeats > 0
        and (*[1] * (len(shape) - len(source)), *source)[axis + 1] == 1
        and node.outputs[0].meta.shape == (*shape[:axis], groups * repeats, *shape[axis + 2 :])
    )


def can_group(value: Value, sizes: Shape) -> bool:
    """Whether it is known to have all the heads, or one for all."""
    return value.meta.rank < 3 or value.meta.shape[-3] in (1, sizes[0] * sizes[1])


def grouped(x: Variable, sizes: Shape) -> Variable:
    """With its heads split into groups and repeats."""
    if x.ndim < 3:
        return x
    return apply("unflatten", x, axis=x.ndim - 3, shape=(1, 1) if x.meta.shape[-3] == 1 else sizes)
