"""Rules that move the arithmetic after a product into its weights, where a segment does it only once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oarlock.executor.dataflow import Node, Value
from oarlock.executor.passes.rewrite.graph import Graph, Match, keeps_meta, operands
from oarlock.graph.builder import append_op, apply, elementwise, full
from oarlock.graph.sizes import Shape, is_static
from oarlock.graph.variable import Variable
from oarlock.kernels.context import HostArray

_VIEWS = ("transpose", "squeeze")
_SHIFTS = ("add", "subtract")
# A literal factor beyond this, or below its reciprocal, could take the weights out of their range.
_LARGEST_FACTOR = 2.0**32


def fold_into_filter(graph: Graph, node: Node) -> Match | None:
    """`batch_norm(conv2d(x, filter) + bias) * gain + shift` -> `conv2d(x, new filter) + new bias`

    Likewise for a transposed convolution, and for any chain of such steps with fixed scalars or vectors that
    have an element for each channel.
    """
    if node.type == "conv2d":
        return _fold(graph, node, position=1, channel_axis=1, weight_axis=0)
    groups = node.attributes["groups"]
    if groups == 1:
        return _fold(graph, node, position=1, channel_axis=1, weight_axis=1)

    def swap_channels(filter: Variable) -> Variable:
        """Between [inputs, outputs / groups, height, width] and [outputs, inputs / groups, height, width]."""
        first, second, *window = filter.shape
        grouped = apply("reshape", filter, shape=(groups, first // groups, second, *window))
        swapped = apply("transpose", grouped, perm=(0, 2, 1, 3, 4))
        return apply("reshape", swapped, shape=(groups * second, first // groups, *window))

    return _fold(graph, node, position=1, channel_axis=1, weight_axis=0, rearrange=swap_channels)


def fold_into_matrix(graph: Graph, node: Node) -> Match | None:
    """`(x @ weight + bias) * gain` -> `x @ (weight * gain) + bias * gain`, and chains as for a filter."""
    (left, right), rank = operands(node), node.outputs[0].meta.rank
    if right in graph.fixed and right.meta.rank == 2:
        weight_axis = int(not node.attributes["transpose_y"])
        return _fold(graph, node, position=1, channel_axis=rank - 1, weight_axis=weight_axis)
    if left.meta.rank == 2 and right.meta.rank >= 2:
        weight_axis = int(node.attributes["transpose_x"])
        return _fold(graph, node, position=0, channel_axis=rank - 2, weight_axis=weight_axis)
    return None


class _Step(NamedTuple):
    """A node of the chain, and what it reads beside the chain's value."""

    node: Node
    parameters: list[Value | None]


def _fold(
    graph: Graph,
    product: Node,
    *,
    position: int,
    channel_axis: int,
    weight_axis: int,
    rearrange: Callable[[Variable], Variable] = lambda weight: weight,
) -> Match | None:
    """The weight is the operand at `position`. Once rearranged, it has the channels on `weight_axis`."""
    inputs, out = operands(product), product.outputs[0].meta
    weight = inputs[position]
    if weight not in graph.fixed or weight.meta.dtype != out.dtype or weight.meta.size == 0:
        return None
    if not is_static([*weight.meta.shape, out.shape[channel_axis]]):
        return None
    steps = _chain(graph, product.outputs[0], channel_axis)
    arithmetic = [step for step in steps if step.node.type not in _VIEWS]
    if [step.node.type in _SHIFTS for step in arithmetic] in ([], [True]):
        return None

    def build(*variables: Variable) -> Variable:
        scratch, arguments = graph.scratch, list(variables)
        folded = _Folded(rearrange(arguments[position]), weight_axis, out.rank - channel_axis - 1)
        for node, parameters in arithmetic:
            with scratch.marked_as(node):
                folded.take(node, *(scratch.variable(each) if each else None for each in parameters))
        arguments[position] = rearrange(folded.weight)
        result = apply(product.type, *arguments, **product.attributes)
        if folded.bias is not None:
            with scratch.marked_as(arithmetic[-1].node):
                result = result + folded.bias
        for node, _ in steps:
            if node.type in _VIEWS:
                with scratch.marked_as(node):
                    result = apply(node.type, result, **node.attributes)
        return result

    return Match(steps[-1].node.outputs[0], inputs, build)


def _chain(graph: Graph, value: Value, axis: int) -> list[_Step]:
    """The nodes that can be folded, with the changes of format between them. `axis` has the channels."""
    steps: list[_Step] = []
    device = graph.producers[value].device
    while (node := graph.reader(value)) and node.device == device:
        rank = value.meta.rank
        parameters: list[Value | None] | None = []
        if node.type == "transpose":
            axis = [each % rank for each in node.attributes["perm"]].index(axis)
        elif node.type == "squeeze" and axis not in (
            gone := {each % rank for each in node.attributes["axes"]}
        ):
            axis -= sum(each < axis for each in gone)
        elif node.type == "squeeze" or not keeps_meta(node, value):
            break
        else:
            parameters = _parameters(graph, node, value, axis)
        if parameters is None:
            break
        steps.append(_Step(node, parameters))
        value = node.outputs[0]
    while steps and steps[-1].node.type in _VIEWS:
        steps.pop()
    return steps


def _parameters(graph: Graph, node: Node, value: Value, axis: int) -> list[Value | None] | None:
    """None unless the node multiplies and shifts each channel of `value` by fixed numbers."""
    if node.type == "scale":
        return [] if _is_moderate(np.array(node.attributes["scale"])) else None
    if node.type == "batch_norm":
        _, *parameters = node.definition.arguments(node.inputs)
        is_stored = node.attributes["is_test"] and parameters[-1] is not None
        is_fixed = all(each is None or each in graph.fixed for each in parameters)
        is_alone = not any(graph.readers[each] for each in node.outputs[1:])
        is_across = node.attributes["axis"] % value.meta.rank == axis
        return parameters if is_stored and is_fixed and is_alone and is_across else None
    if node.type not in (*_SHIFTS, "multiply", "divide") or not (other := graph.beside(node, value)):
        return None
    if other not in graph.fixed or other.meta.dtype != value.meta.dtype:
        return None
    if node.type in ("subtract", "divide") and other is not node.inputs["Y"][0]:
        return None
    sizes = enumerate(other.meta.shape, value.meta.rank - other.meta.rank)
    if not is_static(other.meta.shape) or any(size != 1 for each, size in sizes if each != axis):
        return None
    literal = None if node.type in _SHIFTS else graph.elements(other)
    if literal is not None and not (_is_moderate(literal) and (node.type == "multiply" or literal.all())):
        return None
    return [other]


def _is_moderate(factors: HostArray) -> bool:
    sizes = np.abs(factors[factors != 0].astype(np.float64))
    return bool(((sizes >= 1 / _LARGEST_FACTOR) & (sizes <= _LARGEST_FACTOR)).all())


class _Folded:
    """A weight and a bias that take in one step after another. The bias has `trailing` axes of size 1."""

    def __init__(self, weight: Variable, axis: int, trailing: int) -> None:
        self.weight, self._axis, self._trailing = weight, axis, trailing
        self.bias: Variable | None = None

    def take(self, node: Node, *parameters: Variable | None) -> None:
        if node.type == "batch_norm":
            self._normalize(node, *parameters)
        elif node.type == "scale":
            factor, shift = node.attributes["scale"], node.attributes["bias"]
            self.weight = apply("scale", self.weight, scale=factor, bias=0.0, bias_after_scale=True)
            if self.bias is not None or shift:
                self.bias = apply("scale", self._bias_or_zeros(()), **node.attributes)
        else:
            (operand,) = parameters
            assert operand is not None
            self._combine(node.type, operand)

    def _combine(self, op_type: str, operand: Variable) -> None:
        if op_type not in _SHIFTS:
            self.weight = apply(op_type, self.weight, _spread(operand, self.weight.ndim - self._axis - 1))
        if self.bias is not None:
            self.bias = apply(op_type, self.bias, _spread(operand, self._trailing))
        elif op_type in _SHIFTS:
            shift = _spread(operand, self._trailing)
            self.bias = shift if op_type == "add" else elementwise("subtract", 0, shift)

    def _normalize(self, node: Node, *parameters: Variable | None) -> None:
        """The norm itself does both: to the bias as to any image, and to the weight with no shift."""
        scale, _, _, variance = parameters
        channels = self.weight.meta.shape[self._axis]
        zeros = full((channels,), 0, self.weight.dtype)
        self.weight = append_op(
            node.type, [self.weight, scale, None, zeros, variance], {**node.attributes, "axis": self._axis}
        ).outputs[0]
        bias = self._bias_or_zeros(shape := (channels, *[1] * self._trailing))
        bias = bias if bias.meta.shape == shape else apply("expand", bias, shape=shape)
        self.bias = append_op(node.type, [bias, *parameters], {**node.attributes, "axis": 0}).outputs[0]

    def _bias_or_zeros(self, shape: Shape) -> Variable:
        return full(shape, 0, self.weight.dtype) if self.bias is None else self.bias


def _spread(vector: Variable, trailing: int) -> Variable:
    """A scalar or an element for each channel, with `trailing` axes after the channels and none before."""
    shape = (vector.meta.size, *[1] * trailing)
    fits = vector.meta.shape == shape or (vector.meta.size == 1 and vector.ndim <= len(shape))
    return vector if fits else apply("reshape", vector, shape=shape)
