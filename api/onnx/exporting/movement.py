"""Ops that create tensors, or rearrange them by their sizes alone."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.arguments import Array
from oarlock.graph.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, DType, exact_number
from oarlock.graph.meta import TensorMeta
from oarlock.graph.sizes import is_static
from oarlock.onnx.exporting.arithmetic import converted
from oarlock.onnx.exporting.nodes import (
    Integer,
    OnnxTensor,
    append_node,
    are_known,
    as_value,
    checked,
    checked_sizes,
    constant,
    counted,
    expanded,
    larger,
    node,
    product,
    ranged,
    reshaped,
    shape_of,
    smaller,
    unsqueezed,
    where,
)
from oarlock.onnx.exporting.table import translates

LONGEST = int(np.iinfo(INT64).max)


@translates("assign", "transfer_layout", "memcpy", "print", widens=False)
def unchanged(out: TensorMeta, x: OnnxTensor, *_: Any, **__: Any) -> OnnxTensor:
    """These ops leave their input's value as it is. `print` is dropped, since ONNX cannot print."""
    return x


@translates("require_shape", widens=False)
def require_shape(out: TensorMeta, x: OnnxTensor, *, shape: Sequence[Integer], rule: str) -> OnnxTensor:
    doubtful = (axis for axis in range(x.rank) if x.shape[axis] != out.shape[axis])
    return checked_sizes(x, (as_value(x.size(axis)).equals(shape[axis]) for axis in doubtful))


@translates("require_elements", widens=False)
def require_elements(out: TensorMeta, x: OnnxTensor, valid: OnnxTensor, *, rule: str) -> OnnxTensor:
    return checked(x, valid)


@translates("assign_value")
def assign_value(out: TensorMeta, *, values: Array) -> OnnxTensor:
    return constant(values)


@translates("fill_constant")
def fill_constant(
    out: TensorMeta, tensor: OnnxTensor | None, *, shape: Sequence[Integer], value: Any, dtype: DType
) -> OnnxTensor:
    if tensor is None:
        number = constant(exact_number(value, dtype), dtype)
    else:
        number = converted(reshaped(tensor, []), dtype)
    return expanded(number, shape) if shape else number


@translates("shape")
def shape(out: TensorMeta, x: OnnxTensor) -> OnnxTensor:
    return shape_of(x)


@translates("count")
def count(out: TensorMeta, x: OnnxTensor, *, axes: Sequence[int], dtype: DType) -> OnnxTensor:
    return as_value(product(map(x.size, axes)))


@translates("positions")
def positions(out: TensorMeta, like: OnnxTensor, *, axis: int) -> OnnxTensor:
    return counted(like.size(axis), out.rank - 1)


def _float_steps(dtype: DType, *bounds: Any) -> OnnxTensor:
    """The length of a float range, computed in the precision of the result."""
    precision = FLOAT64 if dtype == FLOAT64 else FLOAT32
    start, end, step = (as_value(each, precision).astype(precision) for each in bounds)
    count = node("Ceil", (end - start) / step)
    return larger(checked(count, abs(count) < math.inf).astype(INT64), 0)


def _stepped(dtype: DType, length: Integer, *start_and_step: Any) -> OnnxTensor:
    """`start + step * i` for each i below `length`. A `Range` of floats would accumulate rounding errors."""
    wide = FLOAT64 if dtype in FLOATS else INT64
    start, step = (as_value(each, wide).astype(wide) for each in start_and_step)
    return counted(length).astype(wide) * step + start


@translates("arange")
def arange(out: TensorMeta, *, start: Any, end: Any, step: Any, dtype: DType) -> OnnxTensor:
    if not any(isinstance(bound, float) for bound in (start, end, step)):
        return ranged(start, end, step)
    (length,) = out.shape
    return _stepped(
        dtype, length if isinstance(length, int) else _float_steps(dtype, start, end, step), start, step
    )


@translates("arange_of_floats")
def arange_of_floats(out: TensorMeta, *bounds: OnnxTensor, dtype: DType) -> OnnxTensor:
    start, end, step = (reshaped(each, []).widened() for each in bounds)
    return _stepped(dtype, _float_steps(dtype, start, end, step), start, step)


@translates("scale_size")
def scale_size(out: TensorMeta, x: OnnxTensor, *, scale: float, precision: DType) -> OnnxTensor:
    return x.astype(precision) * scale


def _plain_shape(out: TensorMeta) -> list[int] | None:
    """The shape as numbers, if a -1 can stand for all that is not known."""
    sizes = [size if isinstance(size, int) else -1 for size in out.shape]
    return sizes if is_static(out.shape) or (sizes.count(-1) == 1 and 0 not in sizes) else None


def _into(out: TensorMeta, x: OnnxTensor, sizes: Any) -> OnnxTensor:
    plain = _plain_shape(out)
    return reshaped(x, sizes if plain is None else plain)


def _is(size: Integer, number: int) -> OnnxTensor | bool:
    return size.equals(number) if isinstance(size, OnnxTensor) else size == number


@translates("reshape", widens=False)
def reshape(out: TensorMeta, x: OnnxTensor, *, shape: Sequence[Integer]) -> OnnxTensor:
    """In ONNX, 0 always copies the input's size or is always literal. Our op chooses whichever fits."""
    assert x.meta is not None
    given = [size for size in shape if isinstance(size, int)]
    if (plain := _plain_shape(out)) is not None:
        return reshaped(x, plain)
    copied = [
        where(_is(size, 0), x.size(axis), size) if axis < x.rank else size for axis, size in enumerate(shape)
    ]
    if out.size == x.meta.size:
        # The sizes provably fit, so no tensor among them is a -1.
        known = [new if isinstance(new, int) else size for new, size in zip(out.shape, shape, strict=True)]
        if -1 not in given or is_static([out.shape[[_is(size, -1) is True for size in shape].index(True)]]):
            return reshaped(
                x, [copied[axis] if _is(size, 0) is True else size for axis, size in enumerate(known)]
            )
    rest = product(
        where(_is(shape[axis], 0), 1, size) if axis < len(shape) else size
        for axis, size in enumerate(x.sizes)
    )
    fitting = rest // product(larger(size, 1) for size in shape)
    sizes = [where(_is(size, -1), fitting, copy) for size, copy in zip(shape, copied, strict=True)]
    if -1 in given:
        return reshaped(x, sizes)
    fits = as_value(product(sizes)).equals(product(x.sizes))
    return reshaped(x, where(fits, as_value(sizes), as_value(shape)))


@translates("reshape_like", widens=False)
def reshape_like(out: TensorMeta, x: OnnxTensor, like: OnnxTensor) -> OnnxTensor:
    return x if x.shape == like.shape else _into(out, x, shape_of(like))


@translates("flatten", widens=False)
def flatten(out: TensorMeta, x: OnnxTensor, *, start: int, end: int) -> OnnxTensor:
    return _into(out, x, [*x.sizes[:start], product(x.sizes[start:end]), *x.sizes[end:]])


@translates("unflatten", widens=False)
def unflatten(out: TensorMeta, x: OnnxTensor, *, axis: int, shape: Sequence[Integer]) -> OnnxTensor:
    fitting = x.size(axis) // product(larger(size, 1) for size in shape)
    parts = [where(_is(size, -1), fitting, size) for size in shape]
    return _into(out, x, [*x.sizes[: axis % x.rank], *parts, *x.sizes[axis % x.rank + 1 :]])


@translates("unsqueeze", widens=False)
def unsqueeze(out: TensorMeta, x: OnnxTensor, *, axes: Sequence[int]) -> OnnxTensor:
    are_new = [False] * x.rank
    for axis in axes:
        are_new.insert(axis % (len(are_new) + 1), True)
    return unsqueezed(x, [axis for axis, is_new in enumerate(are_new) if is_new])


@translates("squeeze", widens=False)
def squeeze(out: TensorMeta, x: OnnxTensor, *, axes: Sequence[int]) -> OnnxTensor:
    return node("Squeeze", x, sorted({axis % x.rank for axis in axes})) if axes else x


@translates("transpose", widens=False)
def transpose(out: TensorMeta, x: OnnxTensor, *, perm: Sequence[int]) -> OnnxTensor:
    return node("Transpose", x, perm=[axis % x.rank for axis in perm]) if x.rank > 1 else x


@translates("expand", widens=False)
def expand(out: TensorMeta, x: OnnxTensor, *, shape: Sequence[Integer]) -> OnnxTensor:
    """Our -1 becomes 1, which keeps the input's size because ONNX broadcasts both ways."""
    pairs = zip(out.shape, shape, strict=True)
    return expanded(x, [new if isinstance(new, int) else where(size < 0, 1, size) for new, size in pairs])


@translates("tile")
def tile(out: TensorMeta, x: OnnxTensor, *, repeats: Sequence[Integer]) -> OnnxTensor:
    counts = [*[1] * (out.rank - len(repeats)), *repeats]
    return node("Tile", unsqueezed(x, range(out.rank - x.rank)), counts) if counts else x


def _known_axis(axis: Integer, rank: int) -> int:
    if isinstance(axis, OnnxTensor):
        raise NotImplementedError("ONNX needs its axis as a number, and this one is a tensor")
    return axis % rank


@translates("concat", widens=False)
def concat(out: TensorMeta, parts: list[OnnxTensor], *, axis: Integer) -> OnnxTensor:
    return node("Concat", *parts, axis=_known_axis(axis, out.rank))


def _parted(x: OnnxTensor, axis: int, sizes: Sequence[Integer]) -> list[OnnxTensor]:
    return append_node("Split", [x, as_value(sizes)], [x.dtype] * len(sizes), axis=axis)


@translates("split", widens=False)
def split(out: Any, x: OnnxTensor, *, axis: Integer, sections: int | Sequence[Integer]) -> list[OnnxTensor]:
    axis = _known_axis(axis, x.rank)
    if isinstance(sections, int):
        return _parted(x, axis, [x.size(axis) // sections] * sections)
    rest = x.size(axis) - sum(sections) - 1
    return _parted(x, axis, [where(size < 0, rest, size) for size in sections])


@translates("split_like", widens=False)
def split_like(out: Any, x: OnnxTensor, parts: list[OnnxTensor], *, axis: Integer) -> list[OnnxTensor]:
    axis = _known_axis(axis, x.rank)
    return _parted(x, axis, [part.size(axis) for part in parts])


def cut(x: OnnxTensor, axis: int, start: Integer, end: Integer = LONGEST, step: int = 1) -> OnnxTensor:
    """ONNX's slice, which for a positive step is Python's."""
    return node("Slice", x, [start], [end], [axis], [step])


@translates("narrow", widens=False)
def narrow(
    out: TensorMeta, x: OnnxTensor, *, axis: int, start: Integer, length: Integer, rule: str
) -> OnnxTensor:
    part = cut(x, axis % x.rank, start, start + length)
    return checked_sizes(part, [start >= 0, length >= 0, start + length <= x.size(axis)])


def padded(x: OnnxTensor, befores: Sequence[Integer], afters: Sequence[Integer], fill: Any = 0) -> OnnxTensor:
    """No pad may be negative."""
    pads = [*befores, *afters]
    if are_known(pads) and not any(pads):
        return x
    return node("Pad", x.widened(), pads, fill).astype(x.dtype)


@translates("pad")
def pad(out: TensorMeta, x: OnnxTensor, value: OnnxTensor, *, pads: Sequence[Integer]) -> OnnxTensor:
    """Cutting comes first and on its own: ONNX Runtime's negative pads go wrong when they leave nothing."""
    kept = x
    for axis, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        if not are_known((before, after)) or smaller(before, after) < 0:
            start, end = larger(-before, 0), x.size(axis) + smaller(after, 0)
            kept = cut(kept, axis, checked_sizes(as_value(start), [start <= end]), end)
    added = [larger(each, 0) for each in pads]
    return padded(kept, added[::2], added[1::2], value)
