"""The rule that recognises attention which is spelt out as elementary ops."""

from typing import NamedTuple

from oarlock.executor.dataflow import Node, Value
from oarlock.executor.planner.passes.rewrite.graph import Graph, Match, operands
from oarlock.graph.builder import apply
from oarlock.graph.program import Variable


class _MaskedFill(NamedTuple):
    """`where(condition, scores, fill)`, or with `is_inverted` the other way round."""

    scores: Value
    condition: Value
    fill: float
    is_inverted: bool


def attention(graph: Graph, node: Node) -> Match | None:
    """`softmax(where(visible, query @ key^T * scale + mask, fill)) @ value` -> `attention(...)`

    The scale may be a division. It, the mask and the `where` may be absent.
    """
    (scores,), (weights,) = operands(node), node.outputs
    second = graph.reader(weights, "matmul")
    if second is None or node.attributes["axis"] not in (-1, weights.meta.rank - 1):
        return None
    if not (value := graph.other_operand(second, weights)) or value is not second.inputs["Y"][0]:
        return None
    if masking := _masked_fill(graph, scores):
        scores = masking.scores
    check = graph.producer(scores, "require_shape")
    if not (found := _masked_matmul(graph, check.inputs["X"][0] if check else scores)):
        return None
    first, scaling, mask = found
    if first.attributes["transpose_x"] or second.attributes["transpose_x"]:
        return None
    if check and not (mask and _asks_for_shape_of(graph, check, first)):
        return None
    query, key = operands(first)
    inputs = [query, key, value, mask]
    if any(each and each.meta.dtype != weights.meta.dtype for each in inputs):
        return None
    # One matrix for a whole batch is a linear layer, which is faster as one tall matmul.
    if min(query.meta.rank, key.meta.rank, value.meta.rank) < min(max(weights.meta.rank, 2), 3):
        return None

    def build(
        query: Variable, key: Variable, value: Variable, mask: Variable | None, condition: Variable | None
    ) -> Variable:
        key = key if first.attributes["transpose_y"] else _swapped(key)
        value = _swapped(value) if second.attributes["transpose_y"] else value
        visible = apply("logical_not", condition) if masking and masking.is_inverted else condition
        attributes: dict[str, object] = {**scaling}
        attributes |= {"mask_rule": check.attributes["rule"]} if check else {}
        attributes |= {"fill": masking.fill} if masking else {}
        return apply("attention", query, key, value, mask, visible, **attributes)

    return Match(second.outputs[0], [*inputs, masking.condition if masking else None], build)


def _masked_fill(graph: Graph, scores: Value) -> _MaskedFill | None:
    if choice := graph.producer(scores, "where"):
        condition, first, second = operands(choice)
        for kept, other, is_inverted in ((first, second, False), (second, first, True)):
            if other.meta.rank <= kept.meta.rank and (fill := graph.number(other, kept)) is not None:
                return _MaskedFill(kept, condition, fill, is_inverted)
    return None


def _swapped(matrices: Variable) -> Variable:
    rank = matrices.ndim
    return apply("transpose", matrices, perm=(*range(rank - 2), rank - 1, rank - 2))


def _masked_matmul(graph: Graph, scores: Value) -> tuple[Node, dict[str, float], Value | None] | None:
    """The matmul, the attributes that scale it, and the mask, for which `scores = scaled matmul + mask`."""
    choices: list[tuple[Value, Value | None]] = [(scores, None)]
    if total := graph.producer(scores, "add"):
        left, right = operands(total)
        choices = [(left, right), (right, left)]
    for value, mask in choices:
        scaling, node = {"scale": 1.0}, graph.producer(value)
        if node and (step := graph.affine(node)) and not step.shift:
            # The division stays: multiplying by a reciprocal would round an exact quotient, and break ties.
            if node.type == "divide":
                scaling["divisor"] = next(number for _, number, _ in graph.with_number(node))
            else:
                scaling["scale"] = step.factor
            value = step.operand
        if matmul := graph.producer(value, "matmul"):
            return matmul, scaling, mask
    return None


def _asks_for_shape_of(graph: Graph, check: Node, matmul: Node) -> bool:
    """Whether the check only requires that adding the mask does not broadcast the scores."""
    if "ShapeTensor" not in check.inputs:
        return bool(check.attributes["shape"] == matmul.outputs[0].meta.shape)
    sizes = graph.producer(check.inputs["ShapeTensor"][0], "shape")
    return sizes is not None and any(
        graph.same(value, matmul.outputs[0]) for value, _ in graph.unscaled(sizes.inputs["Input"][0])
    )
