"""The rule that recognises the gradient of attention, as autodiff has spelt it out.

It checks what each op computes, and not where it came from. So it serves attention however that was written,
and leaves the small ops wherever something else needs one of their results, as a mask's own gradient or a
gradient of second order does.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from oarlock.executor.dataflow import Node, Value
from oarlock.executor.planner.passes.rewrite.attention_scores import (
    Scores,
    drops_weights,
    find_scores,
    swapped,
)
from oarlock.executor.planner.passes.rewrite.graph import Graph, Match, operands
from oarlock.graph.builder import append_op
from oarlock.graph.dtypes import FLOAT32, HALVES
from oarlock.graph.ir.calls import default_accumulator
from oarlock.graph.ops.activations import widened
from oarlock.graph.ops.attention import example_attention_grad
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.program import Variable
from oarlock.kernels.backend import backend_of

# With no more queries or keys than this, or than the head size, the scores take little memory, and it is
# quicker to store them than to compute them again.
_MOST_STORED_LENGTH = 64


class _Source(NamedTuple):
    """A tensor in the weights' shape is `value`, perhaps after a dropout and a `where` that zeroes some.

    That `where` finds the weights that are NaN, or else has a condition for whole `rows`.
    """

    value: Value
    dropout: Node | None
    is_guarded: bool
    rows: Value | None


def attention_grad(graph: Graph, node: Node) -> Match | None:
    """The gradients of the query, the key and the value of an `attention` pattern -> `attention_grad(...)`

    With `g = dropout(grad @ value^T)` and `s = weights * (g - sum(g * weights))`, masked and scaled, they are
    `s @ key`, `s^T @ query` and `dropout(weights)^T @ grad`. Any of them may be absent.
    """
    (weights,) = node.outputs
    if not (found := _softmax_gradient(graph, weights)) or not (scores := find_scores(graph, node)):
        return None
    size = operands(scores.matmul)[0].meta.shape[-1:]
    most = max([_MOST_STORED_LENGTH, *(each for each in size if isinstance(each, int))])
    if any(isinstance(length, int) and length <= most for length in weights.meta.shape[-2:]):
        return None
    walk, (of_weights, of_scores) = _Walk(graph, scores), found
    source = walk.source(of_weights)
    matmul = graph.producer(source.value, "matmul")
    if matmul is None or matmul.attributes["transpose_x"] or not (of_dots := walk.through_masks(of_scores)):
        return None
    (query, key), (grad, value) = operands(scores.matmul), operands(matmul)
    if not scores.suits(value) or grad.meta.dtype != value.meta.dtype or not _is_whole(grad, value, weights):
        return None
    if not backend_of(graph.place).supports(example_attention_grad(default_accumulator(value.meta.dtype))):
        return None

    # Whether each operand has its length on its last axis but one, as the op wants it.
    upright = [True, scores.matmul.attributes["transpose_y"], matmul.attributes["transpose_y"]]
    of_value, zeroes_nan = walk.value_gradient(source, grad, upright[2])
    products = [
        _product(graph, (of_dots, False), (key, not upright[1]), True),
        _product(graph, (of_dots, True), (query, False), upright[1]),
        of_value,
    ]
    summed = (
        each and _summed_to(graph, each, like)
        for each, like in zip(products, (query, key, value), strict=True)
    )
    results = {number: each for number, each in enumerate(summed) if each}
    if not results.keys() & {0, 1}:
        return None
    attributes = scores.attributes(source.dropout) | ({"zeroes_nan": True} if zeroes_nan else {})

    def build(
        grad: Variable,
        query: Variable,
        key: Variable,
        value: Variable,
        mask: Variable | None,
        condition: Variable | None,
        seed: Variable | None,
        rows: Variable | None,
    ) -> list[Variable]:
        # If these rows see no key, their weights are NaN, which `zeroes_nan` keeps from the values' gradient.
        grad = grad if rows is None else choose(rows, 0, grad)
        matrices = (
            x if is_upright else swapped(x)
            for x, is_upright in zip((query, key, value), upright, strict=True)
        )
        masks = None if mask is None else widened(mask), scores.visible(condition)
        made = append_op("attention_grad", [grad, *matrices, *masks, seed], attributes).outputs
        return [made[n] if upright[n] else swapped(made[n]) for n in results]

    seed = source.dropout.inputs["Key"][0] if source.dropout else None
    first, *others = results.values()
    return Match(
        first,
        [grad, query, key, value, scores.mask, scores.condition, seed, source.rows],
        build,
        walk.ends,
        others,
    )


def _is_whole(grad: Value, value: Value, weights: Value) -> bool:
    """Whether the gradient has all the axes that the attention's result has."""
    sizes = grad.meta.shape[-3::-1]
    pairs = (pair for each in (weights, value) for pair in zip(sizes, each.meta.shape[-3::-1], strict=False))
    has_rank = grad.meta.rank == max(weights.meta.rank, value.meta.rank)
    return has_rank and all(own != 1 or size == 1 for own, size in pairs)


def _softmax_gradient(graph: Graph, weights: Value) -> tuple[Value, Value] | None:
    """The `g` and the result of `weights * (g - sum(g * weights))`, unless there are several."""
    found = []
    for product in (each for each in graph.all_readers(weights) if each.type == "multiply"):
        other = graph.other_operand(product, weights)
        if not (difference := other and graph.producer(other, "subtract")):
            continue
        grad, expected = operands(difference)
        total = graph.producer(expected, "sum")
        if not total or total.attributes != {"axes": (weights.meta.rank - 1,), "keepdim": True}:
            continue
        terms = graph.producer(operands(total)[0], "multiply")
        if terms and (factor := graph.other_operand(terms, weights)) and graph.same(factor, grad):
            found.append((grad, product.outputs[0]))
    return found[0] if len(found) == 1 else None


def _product(
    graph: Graph, left: tuple[Value, bool], right: tuple[Value, bool], is_upright: bool
) -> Value | None:
    """The matmul of two operands that are each transposed or not. Unless it `is_upright`, its transpose."""
    pair = [left, right] if is_upright else [(each, not is_turned) for each, is_turned in (right, left)]
    (x, transpose_x), (y, transpose_y) = pair
    for node in graph.all_readers(left[0]):
        is_alike = node.type == "matmul" and all(map(graph.same, operands(node), (x, y)))
        if is_alike and node.attributes == {"transpose_x": transpose_x, "transpose_y": transpose_y}:
            return node.outputs[0]
    return None


def _summed_to(graph: Graph, gradient: Value, operand: Value) -> Value | None:
    """The gradient once it has the operand's shape."""
    if gradient.meta.shape == operand.meta.shape:
        return gradient
    total = graph.reader(gradient, "sum_like")
    return total.outputs[0] if total and graph.same(total.inputs["Like"][0], operand) else None


def _only_rounds(node: Node) -> bool:
    values = (*operands(node), *node.outputs)
    return node.type == "cast" and all(each.meta.dtype in (FLOAT32, *HALVES) for each in values)


class _Walk:
    """Follows the ops on tensors in the scores' shape. `ends` gathers the forward values that they read."""

    def __init__(self, graph: Graph, scores: Scores) -> None:
        self._graph, self._scores = graph, scores
        self.ends = [scores.weights, *([scores.masking.condition] if scores.masking else [])]

    def source(self, value: Value) -> _Source:
        graph, weights = self._graph, self._scores.weights
        dropout, is_guarded, rows = None, False, None
        while node := graph.producer(value):
            first, *others = operands(node) or [value]
            if _only_rounds(node):
                value = first
            elif drops_weights(node) and not dropout and first.meta.rank == weights.meta.rank:
                value, dropout = first, node
            elif node.type == "sum_like" and others[0].meta.shape == weights.meta.shape:
                value = first
                self.ends += others
            elif node.type == "where" and not is_guarded and graph.number(others[0], weights) == 0:
                if first.meta.shape[-1:] == (1,) and first.meta.rank <= weights.meta.rank:
                    rows = graph.original(first)
                elif not self._finds_nan(first):
                    break
                value, is_guarded = others[1], True
                self.ends.append(first)
            else:
                break
        return _Source(value, dropout, is_guarded, rows)

    def _finds_nan(self, condition: Value) -> bool:
        test = self._graph.producer(condition, "isnan")
        return test is not None and self._graph.same(operands(test)[0], self._scores.weights)

    def value_gradient(self, like: _Source, grad: Value, is_upright: bool) -> tuple[Value | None, bool]:
        """`dropout(weights)^T @ grad`, and whether weights that are NaN count as 0 in it."""
        graph, zeroed = self._graph, self._zeroed(like)
        for used in self._multiplied_by(grad):
            source = self.source(used)
            is_alike = graph.same(source.value, self._scores.weights) and self._zeroed(source) == zeroed
            if is_alike and (found := _product(graph, (used, True), (grad, False), is_upright)):
                self.ends.append(used)
                return found, source.is_guarded
        return None, False

    def _multiplied_by(self, value: Value) -> Iterator[Value]:
        for node in self._graph.all_readers(value):
            if node.type == "matmul" and (other := self._graph.other_operand(node, value)):
                yield other

    def _zeroed(self, source: _Source) -> object:
        """It is equal for two sources that have the same elements zeroed, and the rest scaled alike."""
        if (dropout := source.dropout) is None:
            return source.rows
        key = self._graph.original(dropout.inputs["Key"][0])
        return source.rows, key, dropout.attributes["p"], dropout.attributes["scale"]

    def through_masks(self, gradient: Value) -> Value | None:
        """From the gradient of the softmax's input to that of the dot products."""
        graph, scores, masking = self._graph, self._scores, self._scores.masking
        gradient = self._past_plumbing(gradient)
        if masking:
            if not (choice := graph.reader(gradient, "where")):
                return None
            condition, *choices = operands(choice)
            kept, zero = reversed(choices) if masking.is_inverted else choices
            if not (graph.same(condition, masking.condition) and graph.same(kept, gradient)):
                return None
            if graph.number(zero, kept) != 0:
                return None
            gradient = self._past_plumbing(choice.outputs[0])
        factor = scores.scaling["scale"] / scores.scaling.get("divisor", 1)
        node = graph.reader(gradient)
        if node and (step := graph.affine(node)) and not step.shift:
            gradient, factor = self._past_plumbing(node.outputs[0]), factor / (step.factor or math.nan)
        return gradient if math.isclose(factor, 1, rel_tol=1e-7) else None

    def _past_plumbing(self, gradient: Value) -> Value:
        """Skips casts, and what brings a gradient to the shape that the scores had before a mask."""
        graph, scores = self._graph, self._scores
        earlier = [scores.matmul.outputs[0], *([scores.masking.scores] if scores.masking else [])]
        checked = scores.check.inputs["X"] if scores.check else []
        while (node := graph.reader(gradient)) and graph.same(operands(node)[0], gradient):
            like = operands(node)[-1]
            undoes_broadcast = node.type == "sum_like" and any(
                like.meta.shape == x.meta.shape for x in earlier
            )
            if undoes_broadcast or (node.type == "reshape_like" and like in checked):
                self.ends.append(like)
            elif not _only_rounds(node):
                break
            gradient = node.outputs[0]
        return gradient
