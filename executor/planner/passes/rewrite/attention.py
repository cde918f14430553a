"""The rule that recognises attention which is spelt out as elementary ops."""

from typing import NamedTuple

from oarlock.executor.dataflow import Node, Value
from oarlock.executor.planner.passes.rewrite.attention_scores import drops_weights, find_scores, swapped
from oarlock.executor.planner.passes.rewrite.graph import Graph, Match, keeps_meta, operands
from oarlock.executor.planner.passes.rewrite.grouped_heads import (
    RepeatedHeads,
    can_group,
    grouped,
    repeated_heads,
)
from oarlock.graph.builder import apply
from oarlock.graph.dtypes import FLOAT32, HALVES
from oarlock.graph.ops.activations import widened
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.program import Variable


class _Guard(NamedTuple):
    """`result = where(condition, 0, weights)`. The condition is `rows`, or without it `isnan(weights)`."""

    result: Value
    rows: Value | None


def attention(graph: Graph, node: Node) -> Match | None:
    """`dropout(softmax(where(visible, query @ key^T * scale + mask, fill))) @ value` -> `attention(...)`

    The dropout may be absent, and a `_Guard` may follow the softmax. Key and value heads that are repeated
    for groups of query heads become an axis that broadcasts. Between 16-bit matmuls the scores may be cast to
    float32, and the weights back.
    """
    (weights,) = node.outputs
    if guard := _guard(graph, weights):
        weights = guard.result
    weights = _after_narrowing(graph, weights)
    if (dropout := graph.reader(weights, "dropout")) and drops_weights(dropout):
        weights = _after_narrowing(graph, dropout.outputs[0])
    second = graph.reader(weights, "matmul")
    if second is None or second.attributes["transpose_x"] or not (scores := find_scores(graph, node)):
        return None
    if not (value := graph.other_operand(second, weights)) or value is not second.inputs["Y"][0]:
        return None
    if value.meta.dtype != weights.meta.dtype or not scores.suits(value):
        return None
    first, mask = scores.matmul, scores.mask
    query, scaled_key = operands(first)
    key, key_factor = _tensor_and_factor(graph, scaled_key, first)
    condition, rows = scores.condition, guard.rows if guard else None
    repeats = _repeats(graph, query, key, value, [mask, condition, rows])
    attributes = scores.attributes(dropout) | ({"zeroes_nan": True} if guard and not rows else {})

    def build(
        query: Variable,
        key: Variable,
        value: Variable,
        mask: Variable | None,
        condition: Variable | None,
        rows: Variable | None,
        key_factor: Variable | None,
        seed: Variable | None,
        *expanded: Variable,
    ) -> Variable:
        if repeats:
            key, value = map(RepeatedHeads.once, repeats, expanded)
            sizes = repeats[0].sizes
            query = grouped(query, sizes)
            mask, condition, rows = (
                None if x is None else grouped(x, sizes) for x in (mask, condition, rows)
            )
        key = key if first.attributes["transpose_y"] else swapped(key)
        # Scaled at this point, the key is read once for each group and is not transposed in memory.
        key = key if key_factor is None else key * key_factor
        value = swapped(value) if second.attributes["transpose_y"] else value
        # As the addition did, the op reads a 16-bit mask from before it was rounded, perhaps to -inf.
        mask = None if mask is None else widened(mask)
        result = apply("attention", query, key, value, mask, scores.visible(condition), seed, **attributes)
        if rows is not None:
            # Weights of 0 still give NaN where a value is not finite.
            result = choose(rows, apply("sum", value * 0, axes=(value.ndim - 2,), keepdim=True), result)
        return apply("flatten", result, start=result.ndim - 4, end=result.ndim - 2) if repeats else result

    seed = dropout.inputs["Key"][0] if dropout else None
    inputs = [query, key, value, mask, condition, rows, key_factor, seed, *(x.expanded for x in repeats)]
    return Match(
        second.outputs[0], inputs, build, unread=[scores.masking.condition] if scores.masking else []
    )


def _after_narrowing(graph: Graph, value: Value) -> Value:
    """The 16-bit cast that is a float32 value's only reader, or else the value."""
    result = cast.outputs[0] if (cast := graph.reader(value, "cast")) else value
    return result if result.meta.dtype in HALVES and value.meta.dtype == FLOAT32 else value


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
