"""The rule that recognises attention which is spelt out as elementary ops."""

from typing import NamedTuple

from oarlock.executor.dataflow import Node, Value
from oarlock.executor.planner.passes.rewrite.graph import Graph, Match, keeps_meta, operands
from oarlock.executor.planner.passes.rewrite.grouped_heads import (
    RepeatedHeads,
    can_group,
    grouped,
    repeated_heads,
)
from oarlock.graph.builder import apply
from oarlock.graph.dtypes import FLOAT32, HALVES
from oarlock.graph.ir.calls import default_accumulator
from oarlock.graph.ops.activations import widened
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.program import Variable


class _MaskedFill(NamedTuple):
    """`where(condition, scores, fill)`, or with `is_inverted` the other way round."""

    scores: Value
    condition: Value
    fill: float
    is_inverted: bool


class _Guard(NamedTuple):
    """`result = where(condition, 0, weights)`. The condition is `rows`, or without it `isnan(weights)`."""

    result: Value
    rows: Value | None


def attention(graph: Graph, node: Node) -> Match | None:
    """`softmax(where(visible, query @ key^T * scale + mask, fill)) @ value` -> `attention(...)`

    The scale may be a division. It, the mask and the `where` may be absent. A `_Guard` may follow the
    softmax. Key and value heads that are repeated for groups of query heads become an axis that broadcasts.
    Between 16-bit matmuls the scores may be cast to float32, and the weights back.
    """
    scores, (weights,) = _before_widening(graph, operands(node)[0]), node.outputs
    if guard := _guard(graph, weights):
        weights = guard.result
    if (cast := graph.reader(weights, "cast")) and cast.outputs[0].meta.dtype in HALVES:
        weights = cast.outputs[0] if weights.meta.dtype == FLOAT32 else weights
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
    query, scaled_key = operands(first)
    key, key_factor = _tensor_and_factor(graph, scaled_key, first)
    inputs = [query, key, value, mask]
    dtype = weights.meta.dtype
    if any(each.meta.dtype != dtype for each in (query, key, value)):
        return None
    if mask and mask.meta.dtype not in (dtype, default_accumulator(dtype)):
        return None
    # One matrix for a whole batch is a linear layer, which is faster as one tall matmul.
    if min(query.meta.rank, key.meta.rank, value.meta.rank) < min(max(weights.meta.rank, 2), 3):
        return None

    condition, rows = masking.condition if masking else None, guard.rows if guard else None
    repeats = _repeats(graph, query, key, value, [mask, condition, rows])
    attributes: dict[str, object] = {**scaling}
    attributes |= {"mask_rule": check.attributes["rule"]} if check else {}
    attributes |= {"fill": masking.fill} if masking else {}
    attributes |= {"zeroes_nan": True} if guard and not rows else {}

    def build(
        query: Variable,
        key: Variable,
        value: Variable,
        mask: Variable | None,
        condition: Variable | None,
        rows: Variable | None,
        key_factor: Variable | None,
        *expanded: Variable,
    ) -> Variable:
        if repeats:
            key, value = map(RepeatedHeads.once, repeats, expanded)
            sizes = repeats[0].sizes
            query = grouped(query, sizes)
            mask, condition, rows = (
                None if x is None else grouped(x, sizes) for x in (mask, condition, rows)
            )
        key = key if first.attributes["transpose_y"] else _swapped(key)
        # Scaled at this point, the key is read once for each group and is not transposed in memory.
        key = key if key_factor is None else key * key_factor
        value = _swapped(value) if second.attributes["transpose_y"] else value
        visible = apply("logical_not", condition) if masking and masking.is_inverted else condition
        # As the addition did, the op reads a 16-bit mask from before it was rounded, perhaps to -inf.
        mask = None if mask is None else widened(mask)
        result = apply("attention", query, key, value, mask, visible, **attributes)
        if rows is not None:
            # Weights of 0 still give NaN where a value is not finite.
            result = choose(rows, apply("sum", value * 0, axes=(value.ndim - 2,), keepdim=True), result)
        return apply("flatten", result, start=result.ndim - 4, end=result.ndim - 2) if repeats else result

    inputs += [condition, rows, key_factor, *(each.expanded for each in repeats)]
    return Match(second.outputs[0], inputs, build)


def _before_widening(graph: Graph, value: Value) -> Value:
    """The 16-bit tensor that the value is a float32 cast of, or else the value."""
    source = cast.inputs["X"][0] if (cast := graph.producer(value, "cast")) else value
    return source if source.meta.dtype in HALVES and value.meta.dtype == FLOAT32 else value


def _tensor_and_factor(graph: Graph, value: Value, reader: Node) -> tuple[Value, Value | None]:
    """Undoes a multiplication by one number, if only `reader` needs its result."""
    if (node := graph.producer(value, "multiply")) and graph.reader(node.outputs[0]) is reader:
        first, second = operands(node)
        for tensor, factor in ((first, second), (second, first)):
            if factor.meta.size == 1 and keeps_meta(node, tensor) and tensor not in graph.fixed:
                return tensor, factor
    return value, None


def _guard(graph: Graph, weights: Value) -> _Guard | None:
    for choice in graph.all_readers(weights):
        if choice.type != "where":
            continue
        condition, zero, kept = operands(choice)
        if not graph.same(kept, weights) or zero.meta.rank > weights.meta.rank:
            continue
        if graph.number(zero, weights) != 0 or choice.outputs[0].meta.dtype != weights.meta.dtype:
            continue
        if (test := graph.producer(condition, "isnan")) and graph.same(operands(test)[0], weights):
            return _Guard(choice.outputs[0], None)
        if condition.meta.shape[-1:] == (1,) and condition.meta.rank <= weights.meta.rank:
            return _Guard(choice.outputs[0], condition)
    return None


def _repeats(
    graph: Graph, query: Value, key: Value, value: Value, masks: list[Value | None]
) -> list[RepeatedHeads]:
    """How the key and the value are repeated, if both are alike and the other operands can be grouped so."""
    keys, values = repeated_heads(graph, key), repeated_heads(graph, value)
    if not (keys and values and keys.sizes == values.sizes):
        return []
    has_all_heads = query.meta.shape[-3:-2] == key.meta.shape[-3:-2]
    return [keys, values] if has_all_heads and all(can_group(x, keys.sizes) for x in masks if x) else []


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
