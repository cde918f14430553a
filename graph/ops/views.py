"""Ops that only rearrange elements. Compiled, they are strides and cost nothing."""

import math
from collections.abc import Sequence
from typing import Any

from oarlock.graph.builder import apply, shape_of
from oarlock.graph.definition import LayoutKeepingOp, OpDefinition, Slot, define_op, size_slot, sizes_slots
from oarlock.graph.ir.formula import constant
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided, new_view
from oarlock.graph.layouts import channels_last, layout_name
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.creation import checked_shape
from oarlock.graph.program import Variable
from oarlock.graph.sizes import (
    Shape,
    Size,
    at_least,
    derive,
    exact_divide,
    format_shape,
    guards_are_recorded,
    is_static,
    normalize_axis,
    product,
    same_shape,
    same_size,
    unknown_size,
)

# A known step below this stays a number in the strides, which gives faster kernels than a symbol.
_HUGE_STEP = 1 << 20

# These ops change nothing if their result has the shape of their operand `X`.
RESHAPING = ("assign", "require_shape", "reshape_like", "sum_like")


class ReshapingOp(OpDefinition):
    """An op that keeps the elements in their order."""

    def infer_contents(self, x: TensorMeta, *_: Any, **__: Any) -> Sequence[Size] | None:
        return x.contents

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, *_: Any, **__: Any) -> Strided:
        if out.axis_order and x.reshaped(out.shape) is None and (parts := _parts(x.shape, out.shape)):
            return _merged_in_memory_order(loops, out, x, parts)
        return loops.reshape(x, out.shape)

    def gradient(self, grad: Variable, out: Variable, x: Variable, **_: Any) -> Any:
        return apply("reshape_like", grad, x)


def _parts(split: Shape, merged: Shape) -> list[list[int]] | None:
    """For each axis of `merged`, the neighbouring axes of `split` that make it up, if there are such."""
    axes = [axis for axis, size in enumerate(split) if size != 1]
    parts: list[list[int]] = [[] for _ in merged]
    for size, part in zip(merged, parts, strict=True):
        while product(split[axis] for axis in part) != size:
            if not axes:
                return None
            part.append(axes.pop(0))
    return None if axes else parts


def _merged_in_memory_order(loops: Loops, out: TensorMeta, x: Strided, parts: list[list[int]]) -> Strided:
    """One copy in the result's memory order. The longest part of its innermost axis gets the vector loop."""
    target = new_view(out)
    window = target.reshaped(x.shape)
    if window is None:
        return loops.reshape(x, out.shape)
    *outer, innermost = (parts[axis] for axis in out.memory_order)
    by_length = sorted(
        innermost, key=lambda axis: size if isinstance(size := x.shape[axis], int) else math.inf
    )
    order = [*(axis for part in outer for axis in part), *by_length]
    loops.assemble(target.buffer, [(x.take_axes(order), window.take_axes(order))])
    return target


@define_op
class Assign(LayoutKeepingOp, ReshapingOp):
    name = "assign"

    def infer_meta(self, x: TensorMeta) -> TensorMeta:
        return x

    def gradient(self, grad: Variable, out: Variable, x: Variable, **_: Any) -> Variable:
        return grad


@define_op
class Reshape(ReshapingOp):
    """In `shape`, -1 is the size that fits, and 0 copies the input's size on that axis.

    Only where an empty input would not fit that way is 0 itself a size.
    """

    name = "reshape"
    inputs = (Slot("X"), *sizes_slots("shape", "ShapeTensor"))

    def infer_meta(self, x: TensorMeta, *, shape: Shape) -> TensorMeta:
        problem = f"cannot reshape {format_shape(x.shape)} to {format_shape(shape)}"
        # A size read from a tensor may turn out to be 0 or -1, which mean something else.
        given = [size for size in shape if size not in (0, -1)]
        if shape.count(-1) > 1 or not all(at_least(size, 1) for size in given):
            raise ValueError(f"{problem}: only one size may be -1, and none below that")
        may_be_literal = 0 in shape and -1 not in shape
        if 0 in shape[x.rank :]:
            if may_be_literal and same_size(x.size, 0):
                return TensorMeta(shape, x.dtype)
            raise ValueError(f"{problem}: 0 copies the input's size, and the input has no such axis")
        rest = product(size for axis, size in enumerate(x.shape) if shape[axis : axis + 1] != (0,))
        fitting = exact_divide(rest, product(given))
        sizes = [
            x.shape[axis] if size == 0 else fitting if size == -1 else size for axis, size in enumerate(shape)
        ]
        if not same_size(product(sizes), x.size):
            if may_be_literal and x.size == 0:
                return TensorMeta(shape, x.dtype)
            raise ValueError(f"{problem}: its {x.size} elements do not fit")
        if (
            product(sizes) != x.size
            and not guards_are_recorded()
            and (may_be_literal or not is_static(given))
        ):
            # What 0 and -1 resolve to depends on symbolic sizes, and no guard would check an assumption here.
            sizes = [size if isinstance(size, int) and size > 0 else unknown_size() for size in shape]
        return TensorMeta(tuple(sizes), x.dtype)


@define_op
class RequireShape(LayoutKeepingOp, ReshapingOp):
    """The input, which must have exactly `shape`. `rule` says why, if that turns out not to hold."""

    name = "require_shape"
    inputs = (Slot("X"), *sizes_slots("shape", "ShapeTensor"))

    def infer_meta(self, x: TensorMeta, *, shape: Shape, rule: str) -> TensorMeta:
        if not same_shape(x.shape, shape):
            raise ValueError(f"{rule}, but the shapes are {format_shape(x.shape)} and {format_shape(shape)}")
        return TensorMeta(shape, x.dtype)


def with_shape_of(x: Variable, like: Variable, rule: str) -> Variable:
    """`x`, checked at run time if its shape cannot be compared with `like`'s now."""
    return (
        x if x.meta.shape == like.meta.shape else apply("require_shape", x, shape=shape_of(like), rule=rule)
    )


@define_op
class ReshapeLike(ReshapingOp):
    name = "reshape_like"
    inputs = (Slot("X"), Slot("Like", "metadata"))

    def infer_meta(self, x: TensorMeta, like: TensorMeta) -> TensorMeta:
        if not same_size(x.size, like.size):
            raise ValueError(f"cannot reshape {format_shape(x.shape)} to {format_shape(like.shape)}")
        return TensorMeta(like.shape, x.dtype)

    def gradient(self, grad: Variable, out: Variable, x: Variable, *_: Any, **__: Any) -> Any:
        return apply("reshape_like", grad, x), None


@define_op
class Flatten(ReshapingOp):
    """Merges the axes from `start` up to, but without, `end`."""

    name = "flatten"

    def infer_meta(self, x: TensorMeta, *, start: int, end: int) -> TensorMeta:
        return TensorMeta((*x.shape[:start], product(x.shape[start:end]), *x.shape[end:]), x.dtype)


@define_op
class Unflatten(ReshapingOp):
    """Splits one axis into `shape`, in which -1 is the size that fits and 0 is a size like any other."""

    name = "unflatten"
    inputs = (Slot("X"), *sizes_slots("shape", "ShapeTensor"))

    def infer_meta(self, x: TensorMeta, *, axis: int, shape: Shape) -> TensorMeta:
        axis = normalize_axis(axis, x.rank)
        problem = f"cannot part an axis of size {x.shape[axis]} into {format_shape(shape)}"
        given = [size for size in shape if size != -1]
        if shape.count(-1) > 1 or not all(at_least(size, int(-1 in shape)) for size in given):
            raise ValueError(f"{problem}: only one size may be -1, and then none may be 0")
        sizes = [exact_divide(x.shape[axis], product(given)) if size == -1 else size for size in shape]
        if not same_size(product(sizes), x.shape[axis]):
            raise ValueError(problem)
        return TensorMeta((*x.shape[:axis], *sizes, *x.shape[axis + 1 :]), x.dtype)


@define_op
class Unsqueeze(ReshapingOp):
    """Inserts an axis of size 1 at each of `axes` in turn."""

    name = "unsqueeze"

    def infer_meta(self, x: TensorMeta, *, axes: tuple[int, ...]) -> TensorMeta:
        shape = list(x.shape)
        for axis in axes:
            shape.insert(normalize_axis(axis, len(shape) + 1), 1)
        return TensorMeta(tuple(shape), x.dtype)


@define_op
class Squeeze(ReshapingOp):
    name = "squeeze"

    def infer_meta(self, x: TensorMeta, *, axes: tuple[int, ...]) -> TensorMeta:
        dropped = {normalize_axis(axis, x.rank) for axis in axes}
        if not all(same_size(x.shape[axis], 1) for axis in dropped):
            raise ValueError(f"axes {list(axes)} of {format_shape(x.shape)} must have size 1")
        return TensorMeta(tuple(size for axis, size in enumerate(x.shape) if axis not in dropped), x.dtype)


@define_op
class Transpose(OpDefinition):
    name = "transpose"

    def infer_meta(self, x: TensorMeta, *, perm: tuple[int, ...]) -> TensorMeta:
        if sorted(normalize_axis(axis, x.rank) for axis in perm) != list(range(x.rank)):
            raise ValueError(f"perm must list each of the input's {x.rank} axes once, but it is {list(perm)}")
        return TensorMeta(tuple(x.shape[axis] for axis in perm), x.dtype)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, *, perm: tuple[int, ...]) -> Strided:
        return x.take_axes(perm)

    def infer_layout(self, kernel_layout: str, x: TensorMeta, *, perm: tuple[int, ...]) -> str:
        """Data in Paddle's NHWC or NLC format is already channels-last once it is seen as [N, C, ...]."""
        order = channels_last(x.rank)
        if order and tuple(perm[axis] % x.rank for axis in order) == x.memory_order:
            return layout_name(order, x.rank)
        return kernel_layout

    def gradient(self, grad: Variable, out: Variable, x: Variable, *, perm: tuple[int, ...]) -> Variable:
        return apply("transpose", grad, perm=sorted(range(x.ndim), key=lambda axis: perm[axis] % x.ndim))


@define_op
class Expand(LayoutKeepingOp):
    """Broadcasts to `shape`, in which -1 keeps the input's size."""

    name = "expand"
    inputs = (Slot("X"), *sizes_slots("shape", "ShapeTensor"))
    broadcasts = True

    def infer_meta(self, x: TensorMeta, *, shape: Shape) -> TensorMeta:
        added = len(shape) - x.rank
        pairs = list(zip(x.shape, shape[max(added, 0) :], strict=False))
        if added < 0 or not all(new == -1 or old == 1 or same_size(old, new) for old, new in pairs):
            raise ValueError(f"cannot broadcast {format_shape(x.shape)} to {format_shape(shape)}")
        kept = (old if new == -1 else new for old, new in pairs)
        return TensorMeta(checked_shape((*shape[:added], *kept)), x.dtype)

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, **_: Any) -> Strided:
        return x.broadcast_to(out.shape)

    def gradient(self, grad: Variable, out: Variable, x: Variable, **_: Any) -> Variable:
        return grad


def expand_like(x: Variable, like: Variable) -> Variable:
    return x if x.meta.shape == like.meta.shape else apply("expand", x, shape=shape_of(like))


def _first(size: int, start: int | None, end: int | None, step: int) -> int:
    taken = range(size)[start : end : step or 1]
    return taken[0] if taken else 0


def _length(size: int, start: int | None, end: int | None, step: int) -> int:
    return len(range(size)[start : end : step or 1])


def _step(size: int, step: int) -> int:
    """Any step beyond the axis takes one element. A huge one would overflow when multiplied by a stride."""
    return step if abs(step) <= size else 1


def _wrapped(size: int, index: int) -> int:
    return index + size if index < 0 else index


def sliced(x: Strided, axis: int, start: Size | None, end: Size | None, step: Size) -> Strided:
    if not at_least(step * step, 1):
        raise ValueError("a slice's step must not be 0")
    size = x.shape[axis]
    if start in (0, None) and end is None and step == 1:
        return x
    first, length = (derive(function, size, start, end, step) for function in (_first, _length))
    is_ordinary = isinstance(step, int) and abs(step) < _HUGE_STEP
    return x.sliced(axis, first, length, step if is_ordinary else derive(_step, size, step))


def view_of(meta: TensorMeta) -> Strided:
    return Buffer(meta.shape, meta.dtype).whole()


BOUNDS = (
    size_slot("start", "StartsTensor"),
    size_slot("end", "EndsTensor"),
    size_slot("step", "StepsTensor"),
)


@define_op
class Slice(LayoutKeepingOp):
    """Python's `start:end:step` on one axis."""

    name = "slice"
    inputs = (Slot("Input"), *BOUNDS)

    def infer_meta(self, x: TensorMeta, *, axis: int, start: Any, end: Any, step: Any) -> TensorMeta:
        return TensorMeta(sliced(view_of(x), normalize_axis(axis, x.rank), start, end, step).shape, x.dtype)

    def infer_contents(self, x: TensorMeta, *, axis: int, start: Any, end: Any, step: Any) -> Any:
        return (
            x.contents[start:end:step] if x.contents is not None and is_static((start, end, step)) else None
        )

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, *, axis: int, **bounds: Any) -> Strided:
        return sliced(x, axis % x.rank, **bounds)

    def gradient(self, grad: Variable, out: Variable, x: Variable, **attributes: Any) -> Variable:
        return apply("unslice", grad, x, **attributes)


@define_op
class Unslice(LayoutKeepingOp):
    """Zeros in the shape of `Like`, with `X` where `slice` would read."""

    name = "unslice"
    inputs = (Slot("X"), Slot("Like", "metadata"), *BOUNDS)

    def infer_meta(self, x: TensorMeta, like: TensorMeta, *, axis: int, **bounds: Any) -> TensorMeta:
        require_shape(x, sliced(view_of(like), axis % like.rank, **bounds).shape)
        return TensorMeta(like.shape, x.dtype)

    def lower(
        self, loops: Loops, out: TensorMeta, x: Strided, like: Strided, *, axis: int, **bounds: Any
    ) -> Strided:
        target, order = new_view(out), out.memory_order
        window = sliced(target, axis % out.rank, **bounds)
        _among_zeros(loops, *(each.take_axes(order) for each in (x, target, window)))
        return target

    def gradient(self, grad: Variable, out: Variable, x: Variable, like: Variable, **attributes: Any) -> Any:
        return apply("slice", grad, **attributes), None


def require_shape(x: TensorMeta, shape: Shape) -> None:
    if not same_shape(x.shape, shape):
        raise ValueError(f"the input must have shape {format_shape(shape)}, but it is {x}")


def _among_zeros(loops: Loops, x: Strided, target: Strided, window: Strided) -> Strided:
    zero = loops.map(lambda: constant(0, x.dtype), shape=())
    return loops.assemble(target.buffer, [(zero, target), (x, window)])


def selected(x: Strided, axis: int, index: Size) -> Strided:
    axis = normalize_axis(axis, x.rank)
    size = x.shape[axis]
    if not (at_least(index, -size) and at_least(size - 1, index)):
        raise IndexError(f"index {index} is out of range for axis {axis}, which has size {size}")
    start = index if isinstance(index, int) and index >= 0 else derive(_wrapped, size, index)
    return x.sliced(axis, start, 1).take_axes([other for other in range(x.rank) if other != axis])


@define_op
class Select(OpDefinition):
    """An integer index on one axis, which the result loses."""

    name = "select"
    inputs = (Slot("Input"), size_slot("index", "IndexTensor"))

    def infer_meta(self, x: TensorMeta, *, axis: int, index: Size) -> TensorMeta:
        return TensorMeta(selected(view_of(x), axis, index).shape, x.dtype)

    def infer_contents(self, x: TensorMeta, *, axis: int, index: Size) -> Sequence[Size] | None:
        return [x.contents[index]] if x.contents is not None and isinstance(index, int) else None

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, *, axis: int, index: Size) -> Strided:
        return selected(x, axis, index)

    def gradient(self, grad: Variable, out: Variable, x: Variable, **attributes: Any) -> Variable:
        return apply("unselect", grad, x, **attributes)


@define_op
class Unselect(OpDefinition):
    """Zeros in the shape of `Like`, with `X` where `select` would read."""

    name = "unselect"
    inputs = (Slot("X"), Slot("Like", "metadata"), size_slot("index", "IndexTensor"))

    def infer_meta(self, x: TensorMeta, like: TensorMeta, *, axis: int, index: Size) -> TensorMeta:
        require_shape(x, selected(view_of(like), axis, index).shape)
        return TensorMeta(like.shape, x.dtype)

    def lower(
        self, loops: Loops, out: TensorMeta, x: Strided, like: Strided, *, axis: int, index: Size
    ) -> Strided:
        target = view_of(out)
        return _among_zeros(loops, x, target, selected(target, axis, index))

    def gradient(self, grad: Variable, out: Variable, x: Variable, like: Variable, **attributes: Any) -> Any:
        return apply("select", grad, **attributes), None
