"""Keeps a quantized model's arithmetic in 8 bits.

Such a model is written as float ops between `dequantize` and `quantize`. Here each `dequantize` moves past
the ops that only move elements, and meets a `quantize` that undoes it, or a matmul or a convolution, which
then multiplies the integers and scales their sums.

The pass runs in both modes. A float sum rounds differently on each processor, and the next `quantize` would
now and then turn that into a whole step. Integer sums are exact, so all processors and modes agree. No rule
depends on what else reads a value, unless it changes no bit, so a fetch changes no result either.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.rewrite.graph import Graph, operands
from oarlock.executor.planner.passes.trace import drop_unread
from oarlock.graph.builder import apply, full
from oarlock.graph.dtypes import BYTES, FLOAT32, INT64
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Size, product

# An int32 holds the sum of this many products of two differences of bytes.
_MOST_DEPTH = (2**31 - 1) // 255**2
# Within these bounds no step of a scale overflows or is subnormal.
_LEAST_SCALE, _MOST_SCALE = 2.0**-100, 2.0**100


class Quantized(NamedTuple):
    """The operands of a `dequantize` of bytes. The scale and the zero point do not enlarge the tensor."""

    steps: Value
    scale: Value
    zero: Value

    @property
    def is_per_tensor(self) -> bool:
        return not (self.scale.meta.rank or self.zero.meta.rank)

    def varies_along(self, axis: int) -> bool:
        axis = axis % self.steps.meta.rank - self.steps.meta.rank
        return any(each.meta.rank >= -axis and each.meta.shape[axis] != 1 for each in self[1:])


# A rule appends ops to the graph's scratch program, and returns what replaces each output of the node. It
# appends nothing if it returns None.
Rule = Callable[[Graph, Node], Sequence[Variable] | None]


def _quantized(graph: Graph, value: Value) -> Quantized | None:
    if node := graph.producer(value, "dequantize"):
        found = Quantized(*operands(node))
        if found.steps.meta.dtype in BYTES and (
            found.is_per_tensor or found.steps.meta.shape == node.outputs[0].meta.shape
        ):
            return found
    return None


def _variables(graph: Graph, values: Sequence[Value]) -> list[Variable]:
    return [graph.scratch.variable(each) for each in values]


def _zero_or_none(graph: Graph, zero: Value, variable: Variable) -> Variable | None:
    elements = graph.elements(zero)
    return None if elements is not None and not elements.any() else variable


def _has_ordinary_scale(graph: Graph, tensor: Quantized) -> bool:
    """Whether it is known that dequantizing keeps the elements distinct and in order."""
    scale = graph.number(tensor.scale, tensor.scale)
    return tensor.is_per_tensor and scale is not None and _LEAST_SCALE <= scale <= _MOST_SCALE


def _sums_fit(depth: Size) -> bool:
    return isinstance(depth, int) and depth <= _MOST_DEPTH


def _with_rank(setting: Variable, rank: int) -> Variable:
    """A scale or a zero point with leading axes of size 1 added. A 0-d one stays as it is."""
    added = tuple(range(rank - setting.ndim))
    return apply("unsqueeze", setting, axes=added) if setting.ndim and added else setting


def _transposed(operand: Variable, rank: int) -> Variable:
    if not operand.ndim:
        return operand
    return apply("transpose", _with_rank(operand, rank), perm=(*range(rank - 2), rank - 1, rank - 2))


def _whole_numbers(steps: Variable, zero: Variable) -> Variable:
    return apply("dequantize", steps, full((), 1, FLOAT32), zero)


def _is_unscaled(graph: Graph, tensor: Quantized) -> bool:
    return graph.number(tensor.scale, tensor.scale) == 1


def integer_matmul(graph: Graph, node: Node) -> Sequence[Variable] | None:
    """`dequantize(x, s) @ dequantize(y, t)` -> `integer_matmul(x, y) * (s * t)`

    If int32 might overflow, the whole numbers are multiplied as floats. Their sums are still exact up to
    2 ** 24, which those of attention's weights and values never reach.
    """
    left, right = (_quantized(graph, each) for each in operands(node))
    if not (left and right) or min(left.steps.meta.rank, right.steps.meta.rank) < 2:
        return None
    swaps = node.attributes["transpose_x"], node.attributes["transpose_y"]
    left_depth, right_depth = -2 if swaps[0] else -1, -1 if swaps[1] else -2
    if left.varies_along(left_depth) or right.varies_along(right_depth):
        return None
    fits = _sums_fit(left.steps.meta.shape[left_depth]) or _sums_fit(right.steps.meta.shape[right_depth])
    if not fits and _is_unscaled(graph, left) and _is_unscaled(graph, right):
        return None
    (x, x_scale, x_zero), (y, y_scale, y_zero) = (
        [_transposed(each, side.steps.meta.rank) if swap else each for each in _variables(graph, side)]
        for side, swap in zip((left, right), swaps, strict=True)
    )
    zeros = _zero_or_none(graph, left.zero, x_zero), _zero_or_none(graph, right.zero, y_zero)
    factor = x_scale * y_scale
    if not fits:
        return [(_whole_numbers(x, x_zero) @ _whole_numbers(y, y_zero)) * factor]
    return [apply("integer_matmul", x, y, *zeros).astype(FLOAT32) * factor]


def integer_conv2d(graph: Graph, node: Node) -> Sequence[Variable] | None:
    """`conv2d(dequantize(x, s), dequantize(w, t))` -> `integer_conv2d(x, w) * (s * t)`"""
    image, filter = (_quantized(graph, each) for each in operands(node))
    if not (image and filter and image.is_per_tensor and _sums_fit(product(filter.steps.meta.shape[1:]))):
        return None
    if any(map(filter.varies_along, (1, 2, 3))):
        return None
    (x, x_scale, x_zero), (w, w_scale, w_zero) = _variables(graph, image), _variables(graph, filter)
    w_zero = apply("reshape", w_zero, shape=(-1,)) if w_zero.ndim else w_zero
    zeros = _zero_or_none(graph, image.zero, x_zero), _zero_or_none(graph, filter.zero, w_zero)
    factor = x_scale * (apply("reshape", w_scale, shape=(-1, 1, 1)) if w_scale.ndim else w_scale)
    return [apply("integer_conv2d", x, w, *zeros, **node.attributes).astype(FLOAT32) * factor]


def move_bytes(graph: Graph, node: Node) -> Sequence[Variable] | None:
    """`reshape(dequantize(x))` -> `dequantize(reshape(x))`, and so for all that moves or picks elements."""
    if not (tensor := _quantized(graph, operands(node)[0])) or "Weight" in node.inputs:
        return None
    if node.type == "max_pool2d" and not _has_ordinary_scale(graph, tensor):
        return None
    if not (tensor.is_per_tensor or node.type in ("transpose", "unsqueeze", "gather")):
        return None
    steps, *settings = _variables(graph, tensor)
    settings = [_moved_setting(graph, node, _with_rank(each, steps.ndim)) for each in settings]
    return [apply("dequantize", each, *settings) for each in graph.scratch.repeat(node, [steps])]


def _moved_setting(graph: Graph, node: Node, setting: Variable) -> Variable:
    if not setting.ndim:
        return setting
    if node.type == "gather" and setting.shape[node.attributes["axis"]] == 1:
        first = full((1,) * node.inputs["Index"][0].meta.rank, 0, INT64)
        return apply("gather", setting, first, **node.attributes)
    return graph.scratch.repeat(node, [setting])[0]


def sum_whole_numbers(graph: Graph, node: Node) -> Sequence[Variable] | None:
    """`mean(dequantize(x, s))` -> `mean(dequantize(x, 1)) * s`, whose sum is the same in any order."""
    tensor = _quantized(graph, operands(node)[0])
    if not (tensor and tensor.is_per_tensor) or _is_unscaled(graph, tensor):
        return None
    steps, scale, zero = _variables(graph, tensor)
    return [graph.scratch.repeat(node, [_whole_numbers(steps, zero)])[0] * scale]


def cancel_quantize(graph: Graph, node: Node) -> Sequence[Variable] | None:
    """`quantize(dequantize(x, s, z), s, z)` -> `x`"""
    x, *settings = operands(node)
    tensor = _quantized(graph, x)
    if not (tensor and _has_ordinary_scale(graph, tensor)):
        return None
    for ours, theirs in zip(settings, tensor[1:], strict=True):
        number = graph.number(ours, ours)
        is_equal = graph.same(ours, theirs) or (number is not None and number == graph.number(theirs, theirs))
        if not is_equal or ours.meta.rank or ours.meta.dtype != theirs.meta.dtype:
            return None
    return [apply("assign", graph.scratch.variable(tensor.steps))]


def join_bytes(graph: Graph, node: Node) -> Sequence[Variable] | None:
    """`quantize(concat([x, y]))` -> `concat([quantize(x), quantize(y)])`, and so for `pad` and its value."""
    x, *settings = operands(node)
    joining = graph.producer(x, "concat", "pad")
    if (
        not joining
        or graph.reader(joining.outputs[0]) is not node
        or any(each.meta.rank for each in settings)
    ):
        return None
    parts = [value for slot, value in joining.reads() if slot.use == "data"]
    if any(each.meta.dtype != FLOAT32 for each in parts):
        return None
    given = _variables(graph, settings)
    return graph.scratch.repeat(
        joining, [apply("quantize", each, *given) for each in _variables(graph, parts)]
    )


_MOVING = (
    *(
        "reshape",
        "reshape_like",
        "require_shape",
        "flatten",
        "unflatten",
        "squeeze",
        "unsqueeze",
        "transpose",
    ),
    *("slice", "select", "narrow", "split", "gather", "repeat_pixels", "resample", "max_pool2d"),
)
RULES: Mapping[str, Sequence[Rule]] = {
    "matmul": [integer_matmul],
    "conv2d": [integer_conv2d],
    "quantize": [cancel_quantize, join_bytes],
    **dict.fromkeys(("mean", "sum", "avg_pool2d"), (sum_whole_numbers,)),
    **dict.fromkeys(_MOVING, (move_bytes,)),
}


def keep_quantized(flow: Dataflow) -> None:
    if not any(node.type == "dequantize" for node in flow.nodes):
        return
    graph = Graph(flow)

    def rewritten(node: Node) -> Iterator[Node]:
        """The new nodes define the same `Value` objects as the old one, and are offered to the rules too."""
        for rule in RULES.get(node.type, ()):
            with graph.scratch.marked_as(node):
                results = rule(graph, node)
            if results is not None:
                flow.rewrites[rule.__name__] += 1
                given = dict(zip(results, node.outputs, strict=True))
                nodes = graph.scratch.collect(given, node.outputs[0].variable)
                for each in nodes:
                    graph.add(each)
                graph.remove(node)
                for each in nodes:
                    yield from rewritten(each)
                return
        yield node

    flow.nodes = [each for node in flow.nodes for each in rewritten(node)]
    drop_unread(flow)
