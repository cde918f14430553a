"""The rule that recognises a layer norm which is spelt out as elementary ops."""

from oarlock.executor.dataflow import Node, Value
from oarlock.executor.planner.passes.rewrite.graph import Graph, Match, keeps_meta, operands
from oarlock.graph.builder import append_op, apply
from oarlock.graph.program import Variable

# The result, the scale and the bias.
_Tail = tuple[Value, Value | None, Value | None]


def layer_norm(graph: Graph, node: Node) -> Match | None:
    """`(x - mean(x)) / sqrt(mean((x - mean(x))**2) + epsilon) * scale + bias` -> `layer_norm(x, scale, bias)`

    The means are over the last axes. The division may be a product with `rsqrt`, and the scale and the bias
    may be absent.
    """
    if not (root := graph.power(node)) or abs(root[1]) != 0.5:
        return None
    shifted = graph.affine(graph.producer(root[0]))
    variance = graph.producer(shifted.operand if shifted else root[0], "mean")
    epsilon = shifted.shift if shifted else 0.0
    if variance is None or epsilon < 0 or (shifted and shifted.factor != 1):
        return None
    square = graph.power(graph.producer(variance.inputs["X"][0]))
    if not square or square[1] != 2 or not (difference := graph.producer(square[0], "subtract")):
        return None
    x, centre = operands(difference)
    mean = graph.producer(centre, "mean")
    if mean is None or not graph.same(mean.inputs["X"][0], x):
        return None
    if (axis := _first_axis(mean)) is None or axis != _first_axis(variance):
        return None

    deviation, exponent = node.outputs[0], root[1]
    if exponent > 0 and _inverts(graph, inverse := graph.reader(deviation)):
        assert inverse is not None
        deviation, exponent = inverse.outputs[0], -0.5
    tail = _centred_first(graph, square[0], deviation, exponent, axis)
    if tail is None and exponent < 0:
        tail = _scaled_first(graph, x, centre, deviation, axis)
    if tail is None:
        return None

    def build(x: Variable, *parameters: Variable | None) -> Variable:
        shape = x.meta.shape[axis:]
        fitted = [
            each if each is None or each.ndim == len(shape) else apply("reshape", each, shape=shape)
            for each in parameters
        ]
        return append_op("layer_norm", [x, *fitted], {"axis": axis, "epsilon": float(epsilon)}).outputs[0]

    return Match(tail[0], [x, *tail[1:]], build)


def _first_axis(mean: Node) -> int | None:
    """The first axis that a mean reduces, if it reduces the trailing axes and keeps them."""
    axes, rank = sorted(mean.attributes["axes"]), mean.outputs[0].meta.rank
    # Over the pixels of an image it is an instance norm, and as separate ops it keeps its layout.
    if not axes or not mean.attributes["keepdim"] or (rank == 4 and len(axes) > 1):
        return None
    return axes[0] if axes == list(range(axes[0], rank)) else None


def _inverts(graph: Graph, node: Node | None) -> bool:
    if node is not None and node.type == "divide":
        return any(number == 1 and is_first for _, number, is_first in graph.with_number(node))
    return (power := graph.power(node)) is not None and power[1] == -1


def _parameter(graph: Graph, node: Node | None, value: Value, x: Value, axis: int) -> Value | None:
    """The node's operand besides `value`, if it has the shape of the normalized axes of `x`."""
    if node is None or not (other := graph.other_operand(node, value)) or other.meta.dtype != x.meta.dtype:
        return None
    row, shape = x.meta.shape[axis:], other.meta.shape
    is_known = all(isinstance(size, int) and size for size in row)
    padded = is_known and other.meta.rank <= x.meta.rank and shape == (1,) * (len(shape) - len(row)) + row
    return other if shape == row or padded else None


def _centred_first(
    graph: Graph, centred: Value, deviation: Value, exponent: float, axis: int
) -> _Tail | None:
    """`centred / deviation * scale + bias`. With a negative exponent, `*` takes the place of `/`."""
    node = graph.reader(deviation, "divide" if exponent > 0 else "multiply")
    if node is None or not (other := graph.other_operand(node, deviation)) or not graph.same(other, centred):
        return None
    if (exponent > 0 and operands(node)[0] is not other) or not keeps_meta(node, centred):
        return None
    result, parameters = node.outputs[0], []
    for op_type in ("multiply", "add"):
        node = graph.reader(result, op_type)
        parameters.append(_parameter(graph, node, result, centred, axis))
        result = node.outputs[0] if node and parameters[-1] else result
    return result, parameters[0], parameters[1]


def _scaled_first(graph: Graph, x: Value, mean: Value, inverse: Value, axis: int) -> _Tail | None:
    """TensorFlow's order: `x * factor + (bias - mean * factor)`, where `factor = inverse * scale`."""
    node = graph.reader(inverse, "multiply")
    if node is None or not (scale := _parameter(graph, node, inverse, x, axis)):
        return None
    factor = node.outputs[0]
    products = {
        graph.original(other): each.outputs[0]
        for each in graph.readers[factor]
        if each and each.type == "multiply" and (other := graph.other_operand(each, factor))
    }
    scaled, moved = products.get(graph.original(x)), products.get(graph.original(mean))
    if not scaled or not moved or not (shift := graph.reader(moved, "subtract")):
        return None
    bias, total = _parameter(graph, shift, moved, x, axis), graph.reader(scaled, "add")
    if bias is not operands(shift)[0] or total is None or total is not graph.reader(shift.outputs[0]):
        return None
    return total.outputs[0], scale, bias
