"""The matmul and the convolution of 8-bit integers. They are computed in float64, which holds every sum."""

from dataclasses import replace
from typing import Any

from oarlock.graph.dtypes import BYTES, FLOAT64, INT64
from oarlock.graph.layouts import NHWC
from oarlock.graph.meta import TensorMeta
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import store
from oarlock.kernels.reference.windows import conv2d
from oarlock.kernels.registry import register_kernel


def _centered(operand: Array, zero: Array | None) -> Array:
    return operand.astype(FLOAT64) if zero is None else operand.astype(FLOAT64) - zero.astype(FLOAT64)


@register_kernel("integer_matmul", dtypes=BYTES)
def integer_matmul(
    context: DeviceContext, out: TensorMeta, x: Array, y: Array, x_zero: Array | None, y_zero: Array | None
) -> Array:
    if not x.size or not y.size:
        return store(context, out, 0)
    return store(context, out, context.xp.matmul(_centered(x, x_zero), _centered(y, y_zero)).astype(INT64))


@register_kernel("integer_conv2d", dtypes=BYTES, layout=NHWC)
def integer_conv2d(
    context: DeviceContext,
    out: TensorMeta,
    x: Array,
    filter: Array,
    x_zero: Array | None,
    filter_zero: Array | None,
    **attributes: Any,
) -> Array:
    weights = _centered(filter, None if filter_zero is None else filter_zero.reshape((-1, 1, 1, 1)))
    sums = conv2d(context, replace(out, dtype=FLOAT64), _centered(x, x_zero), weights, **attributes)
    return store(context, out, sums.astype(INT64))
