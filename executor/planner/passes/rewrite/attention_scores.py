"""What the rules for attention and for its gradient both look for: the ops that lead to the softmax."""

from typing import Any, NamedTuple

from oarlock.executor.dataflow import Node, Value
from oarlock.executor.planner.passes.rewrite.graph import Graph, operands
from oarlock.graph.builder import apply
from oarlock.graph.dtypes import FLOAT32, HALVES, INDICES
from oarlock.graph.ir.calls import default_accumulator
from oarlock.graph.ops.views import ReshapingOp
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Size

# For each comparison of positions: whether the keys' come first, and whether it is true for hidden keys.
_CAUSAL_TESTS = {
    "less_equal": (True, False),
    "greater_equal": (False, False),
    "greater_than": (True, True),
    "less_than": (False, True),
}


class _MaskedFill(NamedTuple):
    """`where(condition, scores, fill)`, or with `is_inverted` the other way round."""

    scores: Value
    condition: Value
    fill: float
    is_inverted: bool


class Scores(NamedTuple):
    """`where(visible, query @ key^T * scale + mask, fill)`, which a softmax turns into the `weights`."""

    weights: Value
    matmul: Node
    scaling: dict[str, float]
    mask: Value | None
    # A `require_shape`, by which the mask may not broadcast the scores.
    check: Node | None
    masking: _MaskedFill | None
    is_causal: bool

    @property
    def condition(self) -> Value | None:
        """That of the `where`, unless the op makes it for itself."""
        return self.masking.condition if self.masking and not self.is_causal else None

    def visible(self, condition: Variable | None) -> Variable | None:
        is_inverted = condition is not None and self.masking and self.masking.is_inverted
        return apply("logical_not", condition) if is_inverted else condition

    def attributes(self, dropout: Node | None) -> dict[str, Any]:
        found: dict[str, Any] = {**self.scaling}
        found |= {"mask_rule": self.check.attributes["rule"]} if self.check else {}
        found |= {"fill": self.masking.fill} if self.masking else {}
        found |= {"is_causal": True} if self.is_causal else {}
        if dropout:
            found |= {"dropout": dropout.attributes["p"], "dropout_scale": dropout.attributes["scale"]}
        return found

    def suits(self, value: Value) -> bool:
        """Whether the op can weigh these values."""
        (query, key), dtype = operands(self.matmul), value.meta.dtype
        sums = (dtype, default_accumulator(dtype))
        if any(each.meta.dtype != dtype for each in (query, key)):
            return False
        if any(each.meta.dtype not in sums for each in (self.weights, self.mask) if each):
            return False
        # One matrix for a whole batch is a linear layer, which is faster as one tall matmul.
        return min(query.meta.rank, key.meta.rank, value.meta.rank) >= min(max(self.weights.meta.rank, 2), 3)


def find_scores(graph: Graph, softmax: Node) -> Scores | None:
    """The scale may be a division. It, the mask and the `where` may be absent."""
    scores, (weights,) = _before_widening(graph, operands(softmax)[0]), softmax.outputs
    if softmax.attributes["axis"] not in (-1, weights.meta.rank - 1):
        return None
    if masking := _masked_fill(graph, scores):
        scores = masking.scores
    check = graph.producer(scores, "require_shape")
    if not (found := _masked_matmul(graph, check.inputs["X"][0] if check else scores)):
        return None
    matmul, scaling, mask = found
    if matmul.attributes["transpose_x"] or (
        check and not (mask and _asks_for_shape_of(graph, check, matmul))
    ):
        return None
    lengths = (matmul.outputs[0] if check else scores).meta.shape[-2:]
    is_causal = masking is not None and _is_causal(graph, masking, lengths)
    return Scores(weights, matmul, scaling, mask, check, masking, is_causal)


def drops_weights(node: Node) -> bool:
    """Whether it is a dropout in training that draws for each element on its own."""
    if node.type != "dropout" or node.attributes["is_test"]:
        return False
    return node.attributes["p"] < 1 and len(node.attributes["axes"]) == node.outputs[0].meta.rank


def _is_causal(graph: Graph, masking: _MaskedFill, lengths: tuple[Size, ...]) -> bool:
    """Whether the `where` keeps `arange(keys) <= arange(queries)[:, None]`, for those two lengths."""
    test = graph.producer(masking.condition, *_CAUSAL_TESTS)
    if test is None or len(lengths) < 2 or masking.condition.meta.rank > masking.scores.meta.rank:
        return False
    keys_are_first, is_inverted = _CAUSAL_TESTS[test.type]
    rows, columns = reversed(operands(test)) if keys_are_first else operands(test)
    counts = _count_along(graph, rows, -2), _count_along(graph, columns, -1)
    return is_inverted == masking.is_inverted and counts == lengths


def _count_along(graph: Graph, value: Value, axis: int) -> Size | None:
    """The n for which the value is `arange(n)` on that axis, if its other axes have size 1."""
    shape = value.meta.shape
    if len(shape) < -axis or any(size != 1 for each, size in enumerate(shape, -len(shape)) if each != axis):
        return None
    while (node := graph.producer(value)) and isinstance(node.definition, ReshapingOp):
        value = operands(node)[0]
    if node is None or node.type != "arange" or value.meta.dtype not in INDICES:
        return None
    bounds = node.infer()[1]
    return bounds["end"] if bounds["start"] == 0 and bounds["step"] == 1 else None


def _before_widening(graph: Graph, value: Value) -> Value:
    """The 16-bit tensor that the value is a float32 cast of, or else the value."""
    source = cast.inputs["X"][0] if (cast := graph.producer(value, "cast")) else value
    return source if source.meta.dtype in HALVES and value.meta.dtype == FLOAT32 else value


def _masked_fill(graph: Graph, scores: Value) -> _MaskedFill | None:
    if choice := graph.producer(scores, "where"):
        condition, first, second = operands(choice)
        for kept, other, is_inverted in ((first, second, False), (second, first, True)):
            if other.meta.rank <= kept.meta.rank and (fill := graph.number(other, kept)) is not None:
                return _MaskedFill(kept, condition, fill, is_inverted)
    return None


def swapped(matrices: Variable) -> Variable:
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
        if matmul := graph.producer(_before_widening(graph, value), "matmul"):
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
