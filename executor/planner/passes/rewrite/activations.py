"""Rules that recognise activations which are spelt out as elementary ops."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import ml_dtypes

from oarlock.executor.dataflow import Node, Value
from oarlock.executor.planner.passes.rewrite.graph import MOST_STEPS, Graph, Match, keeps_meta, operands
from oarlock.graph.builder import apply
from oarlock.graph.dtypes import HALVES

# The coefficient of each power.
Polynomial = Mapping[int, float]

_TANH_SLOPE = math.sqrt(2 / math.pi)
_GELU_ARGUMENTS = {"erf": {1: math.sqrt(0.5)}, "tanh": {1: _TANH_SLOPE, 3: _TANH_SLOPE * 0.044715}}
_BELOW, _ABOVE = ("less_than", "less_equal"), ("greater_than", "greater_equal")


def gelu(graph: Graph, node: Node) -> Match | None:
    """`x * 0.5 * (1 + erf(x / sqrt(2)))` -> `gelu(x)`, in any order of the factors.

    `x * 0.5 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))` -> `gelu(x, approximate=True)`
    """
    for x, slope, offset, result in _gated(graph, node):
        # Unless the two cancel exactly, the result does not vanish for a very negative x.
        is_gate = slope == offset and _is_near(slope, 0.5, x)
        if is_gate and _is_polynomial(graph, node, x, _GELU_ARGUMENTS[node.type]):
            return Match(result, [x], lambda x: apply("gelu", x, approximate=node.type == "tanh"))
    return None


def hard_swish(graph: Graph, node: Node) -> Match | None:
    """`x * clip(x + 3, 0, 6) / 6` or `x * clip(x / 6 + 0.5, 0, 1)` -> `hard_swish(x)`"""
    high = node.attributes["high"]
    if node.attributes["low"] != 0:
        return None
    for x, slope, offset, result in _gated(graph, node):
        is_gate = not offset and _is_near(slope * high, 1, x)
        if is_gate and _is_polynomial(graph, node, x, {0: high / 2, 1: high / 6}):
            return Match(result, [x], lambda x: apply("hard_swish", x))
    return None


def clip(graph: Graph, node: Node) -> Match | None:
    """`minimum(maximum(x, low), high)` -> `clip(x, low, high)`, in either order, or spelt with `where`."""
    outer = _bound(graph, node)
    inner = outer and _bound(graph, graph.producer(outer.operand))
    if not outer or not inner or outer.is_lower == inner.is_lower:
        return None
    low, high = (outer.limit, inner.limit) if outer.is_lower else (inner.limit, outer.limit)
    if not low <= high:
        return None
    return Match(node.outputs[0], [inner.operand], lambda x: apply("clip", x, low=low, high=high))


class _Bound(NamedTuple):
    operand: Value
    limit: float
    is_lower: bool


def _bound(graph: Graph, node: Node | None) -> _Bound | None:
    """What the node does, if it keeps a tensor on one side of a number and lets NaN through."""
    if node is not None and node.type in ("maximum", "minimum"):
        bounds = (_Bound(x, limit, node.type == "maximum") for x, limit, _ in graph.with_number(node))
        return next(bounds, None)
    if node is None or node.type != "where":
        return None
    condition, chosen, x = operands(node)
    test = graph.producer(condition, *_BELOW, *_ABOVE)
    if test is None or (limit := graph.number(chosen, x)) is None or not keeps_meta(node, x):
        return None
    tested, against = operands(test)
    # A wider limit would be compared in its own dtype.
    if graph.same(tested, x) and against.meta.dtype == x.meta.dtype and graph.number(against, x) == limit:
        return _Bound(x, limit, test.type in _BELOW)
    return None


def _gated(graph: Graph, gate: Node) -> Iterator[tuple[Value, float, float, Value]]:
    """Each (x, slope, offset, result) for which `result = x * (gate * slope + offset)`."""
    value, slope, offset = gate.outputs[0], 1.0, 0.0
    while step := graph.affine(node := graph.reader(value)):
        assert node is not None
        value, slope, offset = node.outputs[0], slope * step.factor, offset * step.factor + step.shift
    if node is None or node.type != "multiply" or not keeps_meta(node, value):
        return
    if not (other := graph.other_operand(node, value)) or not keeps_meta(node, other):
        return
    results = [(node.outputs[0], 1.0)]
    while len(results) < MOST_STEPS and (node := graph.reader(results[-1][0])):
        if not (step := graph.affine(node)) or step.shift:
            break
        results.append((node.outputs[0], results[-1][1] * step.factor))
    for (x, before), (result, after) in itertools.product(graph.unscaled(other), results):
        yield x, slope * before * after, offset * before * after, result


def _is_near(number: float, wanted: float, x: Value) -> bool:
    """To within the rounding of a few constants in the dtype of `x`, or of two if it has 16 bits."""
    epsilon = float(ml_dtypes.finfo(x.meta.dtype).eps)  # type: ignore[no-untyped-call]
    return math.isclose(number, wanted, rel_tol=epsilon if x.meta.dtype in HALVES else 2 * epsilon)


def _is_polynomial(graph: Graph, node: Node, x: Value, wanted: Polynomial) -> bool:
    """Whether the node's argument is that polynomial of `x`."""
    found = _polynomial(graph, node.inputs["X"][0], x, MOST_STEPS)
    return found.keys() == wanted.keys() and all(_is_near(found[key], wanted[key], x) for key in wanted)


def _polynomial(graph: Graph, value: Value, x: Value, depth: int) -> Polynomial:
    """Empty unless the value is a sum of positive multiples of powers of `x`, in which nothing can cancel."""
    if graph.same(value, x):
        return {1: 1.0}
    if not depth or not (node := graph.producer(value)) or not keeps_meta(node, x):
        return {}
    if (step := graph.affine(node)) and step.factor > 0 and step.shift >= 0:
        scaled = _product(_polynomial(graph, step.operand, x, depth - 1), {0: step.factor})
        return _sum(scaled, {0: step.shift}) if step.shift else scaled
    if (power := graph.power(node)) and power[1] in (2, 3):
        base = _polynomial(graph, power[0], x, depth - 1)
        return _product(_product(base, base), base) if power[1] == 3 else _product(base, base)
    if node.type in ("add", "multiply"):
        first, second = (_polynomial(graph, each, x, depth - 1) for each in operands(node))
        return _sum(first, second) if node.type == "add" else _product(first, second)
    return {}


def _sum(first: Polynomial, second: Polynomial) -> Polynomial:
    return {key: first.get(key, 0) + second.get(key, 0) for key in {*first, *second} if first and second}


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    """Empty beyond the third power, which no activation has."""
    terms: dict[int, float] = {}
    for (left, factor), (right, other) in itertools.product(first.items(), second.items()):
        terms[left + right] = terms.get(left + right, 0) + factor * other
    return terms if max(terms, default=0) <= 3 else {}
