"""Reductions and matmul."""

import functools
import math
from typing import Any

import numpy as np

from oarlock.graph.dtypes import ALL, FLOATS, HALVES, INDICES, WIDE_FLOATS, accumulator_dtype
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.reductions import broadcast_axes
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel, store
from oarlock.kernels.registry import register_kernel


def _total(x: Array, axes: tuple[int, ...]) -> Array:
    # NumPy sums pairwise only along the last axis; float64 keeps a long float32 column accurate too.
    return x.sum(axes, accumulator_dtype(x.dtype))


def _sum(context: DeviceContext, out: TensorMeta, x: Array, *, axes: tuple[int, ...], keepdim: bool) -> Array:
    return _total(x, axes).reshape(out.shape)


array_kernel("sum")(_sum)


@array_kernel("prod")
def prod(context: DeviceContext, out: TensorMeta, x: Array, *, axes: tuple[int, ...], keepdim: bool) -> Array:
    return x.prod(axes, accumulator_dtype(x.dtype)).reshape(out.shape)


@array_kernel("mean", WIDE_FLOATS)
def mean(context: DeviceContext, out: TensorMeta, x: Array, *, axes: tuple[int, ...], keepdim: bool) -> Array:
    return _total(x, axes).reshape(out.shape) / float(math.prod(x.shape[axis] for axis in axes))


@array_kernel("sum_like")
def sum_like(context: DeviceContext, out: TensorMeta, x: Array, like: TensorMeta) -> Array:
    return _total(x, broadcast_axes(x.shape, like.shape)).reshape(out.shape)


def _reduce(
    method: str, context: DeviceContext, out: TensorMeta, x: Array, *, axes: tuple[int, ...], **_: Any
) -> Any:
    if not out.size:
        return 0
    if not x.size and method in ("max", "min"):
        ends = (-math.inf, math.inf) if x.dtype in FLOATS else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        return ends[method == "min"]
    return getattr(x, method)(axes[0] if method.startswith("arg") else axes).reshape(out.shape)


for _op in ("max", "min", "argmax", "argmin", "any", "all"):
    array_kernel(_op, [dtype for dtype in ALL if dtype not in HALVES])(functools.partial(_reduce, _op))


@register_kernel("matmul", dtypes=(*INDICES, *FLOATS))
def matmul(
    context: DeviceContext, out: TensorMeta, x: Array, y: Array, *, transpose_x: bool, transpose_y: bool
) -> Array:
    if not x.size or not y.size:
        return store(context, out, 0)
    if x.dtype in HALVES:  # The sums are float32.
        x, y = x.astype("float32"), y.astype("float32")
    left = x.swapaxes(-1, -2) if transpose_x and x.ndim > 1 else x
    right = y.swapaxes(-1, -2) if transpose_y and y.ndim > 1 else y
    return store(context, out, context.xp.matmul(left, right))
