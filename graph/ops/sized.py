"""Ops whose results' sizes come from their arguments, which may be tensors that stay on the host."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.graph.builder import apply, full, shape_of, size_of
from oarlock.graph.definition import (
    LayoutKeepingOp,
    OpDefinition,
    Slot,
    define_op,
    require_dtype,
    size_slot,
    sizes_slots,
)
from oarlock.graph.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INDICES,
    INT64,
    NUMBERS,
    WIDE_FLOATS,
    DType,
    exact_number,
)
from oarlock.graph.ir.formula import constant, position
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided, new_view
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.joining import zeros_for_missing
from oarlock.graph.ops.reductions import positions_along
from oarlock.graph.program import Variable
from oarlock.graph.sizes import (
    Shape,
    Size,
    at_least,
    derive,
    floor_divide,
    format_shape,
    is_static,
    normalize_axis,
    same_size,
    unknown_size,
)

_LARGEST_SCALE = 2**31
_MOST_EXACT_DENOMINATOR = 64


def _section(given: int, rest: int) -> int:
    return rest if given == -1 else given


def _section_sizes(total: Size, sections: int | Shape) -> Shape:
    if isinstance(sections, int):
        size = floor_divide(total, sections)
        if not same_size(size * sections, total):
            raise ValueError(f"an axis of size {total} cannot be split into {sections} equal parts")
        return (size,) * sections
    given = [size for size in sections if size != -1]
    if len(sections) - len(given) > 1 or not all(at_least(size, 0) for size in given):
        raise ValueError(f"only one section may be -1, and none below that, but got {format_shape(sections)}")
    if not (at_least(total, sum(given)) if -1 in sections else same_size(total, sum(given))):
        raise ValueError(f"sections {format_shape(sections)} do not add up to the axis's size, {total}")
    # A section that is read from a tensor may turn out to be the -1.
    rest = total - sum(sections) - 1
    return tuple(
        rest if size == -1 else size if isinstance(size, int) else derive(_section, size, rest)
        for size in sections
    )


@define_op
class Split(LayoutKeepingOp):
    """Splits `X` along an axis. `sections` is a count of equal parts, or their sizes with -1 for the rest."""

    name = "split"
    inputs = (Slot("X"), size_slot("axis", "AxisTensor"), *sizes_slots("sections", "SectionsTensor"))
    outputs = (Slot("Out", many=True),)

    def infer_meta(self, x: TensorMeta, *, axis: Size, sections: int | Shape) -> list[TensorMeta]:
        count = sections if isinstance(sections, int) else len(sections)
        if count < 1:
            raise ValueError(f"there must be at least one part, but {count} were asked for")
        if not isinstance(axis, int):
            return [TensorMeta(tuple(unknown_size() for _ in x.shape), x.dtype) for _ in range(count)]
        axis = normalize_axis(axis, x.rank)
        return [
            TensorMeta((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
            for size in _section_sizes(x.shape[axis], sections)
        ]

    def lower(self, loops: Loops, out: Any, x: Strided, *, axis: int, sections: Any) -> list[Strided]:
        sizes = [meta.shape[axis] for meta in out]
        starts = itertools.accumulate(sizes[:-1], initial=0)
        return [x.sliced(axis % x.rank, start, size) for start, size in zip(starts, sizes, strict=True)]

    def why_not_compiled(self, attributes: Mapping[str, Any]) -> str | None:
        return None if isinstance(attributes["axis"], int) else "its axis is known only at run time"

    def gradient(self, grads: list[Any], outs: list[Variable], x: Variable, *, axis: Any, **_: Any) -> Any:
        return apply("concat", zeros_for_missing(grads, outs), axis=axis)


def _pairs(repeats: Sequence[Any], shape: Sequence[Any]) -> list[tuple[Any, Any]]:
    """(repeats, size) for each axis of a tiled tensor. The shorter list gets ones in front."""
    missing = len(repeats) - len(shape)
    return list(zip([*[1] * -missing, *repeats], [*[1] * missing, *shape], strict=True))


@define_op
class Tile(OpDefinition):
    """Repeats the whole of `X` along each axis."""

    name = "tile"
    inputs = (Slot("X"), *sizes_slots("repeats", "RepeatTimes"))

    def infer_meta(self, x: TensorMeta, *, repeats: Shape) -> TensorMeta:
        if not all(at_least(count, 0) for count in repeats):
            raise ValueError(f"repeat_times cannot be negative, but it is {format_shape(repeats)}")
        return TensorMeta(tuple(count * size for count, size in _pairs(repeats, x.shape)), x.dtype)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, *, repeats: Shape) -> Strided:
        axes = [*[None] * (out.rank - x.rank), *range(x.rank)]
        spread = x.take_axes([each for axis in axes for each in (None, axis)])
        blocks = spread.broadcast_to(tuple(size for pair in _pairs(repeats, x.shape) for size in pair))
        return loops.reshape(blocks, out.shape)

    def gradient(self, grad: Variable, out: Variable, x: Variable, *, repeats: Any) -> Variable:
        counts = [repeats] if isinstance(repeats, Variable) and not repeats.ndim else list(repeats)
        pairs = _pairs(counts, [size_of(x, axis) for axis in range(x.ndim)])
        blocks = apply("reshape", grad, shape=[size for pair in pairs for size in pair])
        total = apply("sum", blocks, axes=tuple(range(0, blocks.ndim, 2)), keepdim=False)
        return apply("reshape_like", total, x)


@define_op
class Narrow(LayoutKeepingOp):
    """`length` elements of an axis, from `start` on. Unlike a slice, they must all exist, as `rule` says."""

    name = "narrow"
    inputs = (Slot("X"), size_slot("start", "Start"), size_slot("length", "Length"))

    def infer_meta(self, x: TensorMeta, *, axis: int, start: Size, length: Size, rule: str) -> TensorMeta:
        axis = normalize_axis(axis, x.rank)
        if not (at_least(start, 0) and at_least(length, 0) and at_least(x.shape[axis], start + length)):
            raise ValueError(
                f"{rule}: cannot take {length} elements from position {start} of axis {axis}, "
                f"which has size {x.shape[axis]}"
            )
        return TensorMeta((*x.shape[:axis], length, *x.shape[axis + 1 :]), x.dtype)

    def lower(
        self, loops: Loops, out: TensorMeta, x: Strided, *, axis: int, start: Size, **_: Any
    ) -> Strided:
        return x.sliced(axis % x.rank, start, out.shape[axis])

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, *, axis: int, start: Any, length: Any, **_: Any
    ) -> Variable:
        return apply("unslice", grad, x, axis=axis, start=start, end=start + length, step=1)


def _positive_part(size: int) -> int:
    return max(size, 0)


@define_op
class Pad(LayoutKeepingOp):
    """Surrounds `X` with the 0-d `Value`. `pads` has (before, after) of each axis; a negative one cuts."""

    name = "pad"
    inputs = (Slot("X"), Slot("Value"), *sizes_slots("pads", "Paddings"))

    def infer_meta(self, x: TensorMeta, value: TensorMeta, *, pads: Shape) -> TensorMeta:
        if value.rank or value.dtype != x.dtype:
            raise TypeError(f"the value must be {x.dtype}[], but it is {value}")
        if len(pads) != 2 * x.rank:
            raise ValueError(f"there must be two pads for each of {x.rank} axes, but there are {len(pads)}")
        if not all(at_least(length, 0) for _, _, length in self._kept(x.shape, pads)):
            raise ValueError(f"pads {format_shape(pads)} cut more than there is from {format_shape(x.shape)}")
        sides = zip(x.shape, pads[::2], pads[1::2], strict=True)
        return TensorMeta(tuple(size + before + after for size, before, after in sides), x.dtype)

    @staticmethod
    def _kept(shape: Shape, pads: Shape) -> list[tuple[Size, Size, Size]]:
        """For each axis: where what is kept starts in the input, where in the result, and its length."""
        cuts = [derive(_positive_part, -pad) for pad in pads]
        return [
            (front, before + front, size - front - back)
            for size, before, front, back in zip(shape, pads[::2], cuts[::2], cuts[1::2], strict=True)
        ]

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, value: Strided, *, pads: Shape) -> Strided:
        window = target = new_view(out)
        for axis, (source_start, target_start, length) in enumerate(self._kept(x.shape, pads)):
            x, window = x.sliced(axis, source_start, length), window.sliced(axis, target_start, length)
        inside = (x.take_axes(out.memory_order), window.take_axes(out.memory_order))
        border = [] if window.shape == target.shape else [(value, target.buffer.whole())]
        loops.assemble(target.buffer, [*border, inside])
        return target

    def gradient(self, grad: Variable, out: Variable, x: Variable, value: Variable, *, pads: Any) -> Any:
        zero = full((), 0, grad.dtype)
        inside = apply(
            "pad", grad, zero, pads=-pads if isinstance(pads, Variable) else [-pad for pad in pads]
        )
        is_border = apply("pad", full(shape_of(x), False, BOOL), full((), True, BOOL), pads=pads)
        total = apply("sum", apply("where", is_border, grad, zero), axes=tuple(range(x.ndim)), keepdim=False)
        return inside if inside.meta.shape == x.meta.shape else apply("reshape_like", inside, x), total


@define_op
class Positions(OpDefinition):
    """0, 1, 2, ... along an axis of `Like`, in a shape that broadcasts against it."""

    name = "positions"
    inputs = (Slot("Like", "metadata"),)

    def infer_meta(self, like: TensorMeta, *, axis: int) -> TensorMeta:
        axis = normalize_axis(axis, like.rank)
        return TensorMeta((like.shape[axis], *[1] * (like.rank - axis - 1)), INT64)

    def lower(self, loops: Loops, out: TensorMeta, like: Strided, *, axis: int) -> Strided:
        return positions_along(loops, like, axis)


def _whole_steps(start: int, end: int, step: int) -> int:
    return max(-((start - end) // step), 0) if step else 0


def float_steps(start: float, end: float, step: float, dtype: DType) -> int:
    """Counted in the result's precision, as in Paddle: float32 from 1 to 1.3 by 0.1 leaves 1.3 out."""
    number = (FLOAT64 if dtype == FLOAT64 else FLOAT32).type
    with np.errstate(all="ignore"):
        count = (number(end) - number(start)) / number(step)
    if not (math.isfinite(count) and math.isfinite(step)):
        raise ValueError(f"the bounds must be finite and the step not 0, but they are {start}, {end}, {step}")
    return max(math.ceil(count), 0)


@define_op
class Arange(OpDefinition):
    """`start`, `start + step` and so on, short of `end`. Each is a number or an integer tensor."""

    name = "arange"
    inputs = (size_slot("start", "Start"), size_slot("end", "End"), size_slot("step", "Step"))

    def infer_meta(self, *, start: Any, end: Any, step: Any, dtype: DType) -> TensorMeta:
        require_dtype(TensorMeta((), dtype), NUMBERS, "dtype")
        if not (step != 0 if is_static([step]) else at_least(step * step, 1)):
            raise ValueError("the step must not be 0")
        if any(isinstance(bound, float) for bound in (start, end, step)):
            return TensorMeta((derive(float_steps, start, end, step, dtype),), dtype)
        length = derive(_whole_steps, start, end, step)
        if is_static((start, end, step)) and length:
            exact_number(start, dtype)
            exact_number(start + step * (length - 1), dtype)
        return TensorMeta((length,), dtype)

    def infer_contents(self, *, start: Size, end: Size, step: Size, dtype: DType) -> Sequence[Size]:
        length = derive(_whole_steps, start, end, step)
        assert isinstance(length, int)
        return [start + step * index for index in range(length)]

    def lower(self, loops: Loops, out: TensorMeta, *, start: Any, step: Any, **_: Any) -> Strided:
        wide = FLOAT64 if out.dtype in FLOATS else INT64
        element = position().astype(wide) * constant(step, wide) + constant(start, wide)
        return loops.map(lambda: element.astype(out.dtype), shape=out.shape)


@define_op
class ArangeOfFloats(OpDefinition):
    """`arange` with float tensors for bounds. Only its kernel, which reads them, can tell its length."""

    name = "arange_of_floats"
    inputs = (Slot("Start", "host"), Slot("End", "host"), Slot("Step", "host"))

    def infer_meta(self, *bounds: TensorMeta, dtype: DType) -> TensorMeta:
        if not all(same_size(bound.size, 1) for bound in bounds):
            raise ValueError("each bound must have exactly one element")
        return TensorMeta((unknown_size(),), dtype)

    def why_not_compiled(self, attributes: Any) -> str:
        return "its length depends on the values of float tensors"


def _scaled(size: int, scale: float, precision: DType) -> int:
    return int(precision.type(size) * precision.type(scale))


@define_op
class ScaleSize(OpDefinition):
    """The 0-d integer `X` times `scale`, rounded to the float type `precision` and then towards 0.

    Unlike the same steps as separate ops, it keeps track of sizes, so no run has to stop to read the result.
    """

    name = "scale_size"

    def infer_meta(self, x: TensorMeta, *, scale: float, precision: DType) -> TensorMeta:
        require_dtype(x, INDICES, "the size")
        require_dtype(TensorMeta((), precision), WIDE_FLOATS, "the precision")
        if x.rank or not 0 < scale < _LARGEST_SCALE:
            raise ValueError(f"it needs one size and a positive scale below 2**31, but has {x} and {scale}")
        return TensorMeta((), INT64)

    def infer_contents(self, x: TensorMeta, *, scale: float, precision: DType) -> Sequence[Size] | None:
        return None if x.contents is None else [derive(_scaled, *x.contents, scale, precision)]

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, *, scale: float, precision: DType) -> Strided:
        return loops.map(lambda size: (size.astype(precision) * scale).astype(INT64), x)


def scaled_size(size: Any, scale: float | Variable, precision: DType) -> Any:
    """`int(size * scale)` with the product in `precision`. A size is an int or a 0-d tensor.

    The product is rounded before it is truncated, so in float64 720 * 0.7 gives 503 and 10 * 0.7 gives 7.
    """
    if isinstance(scale, Variable):
        return (full((), size, precision) * scale.astype(precision)).astype(INT64)
    if not 0 < scale < _LARGEST_SCALE:
        raise ValueError(f"each scale must be positive, and below 2**31, but one is {scale}")
    numerator, denominator = scale.as_integer_ratio()
    if denominator <= _MOST_EXACT_DENOMINATOR:
        # Such a product is exact. As integer arithmetic, it lets shape rules see that 2 * n * 0.5 is n.
        size = size if numerator == 1 else size * numerator
        return size if denominator == 1 else size // denominator
    if isinstance(size, int):
        return _scaled(size, scale, precision)
    return apply("scale_size", size, scale=scale, precision=precision)
