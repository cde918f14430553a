"""The matmul and the convolution of 8-bit integers. Their kernels have a test module of their own too."""

import numpy as np

from oarlock.graph.builder import apply
from support.op_table.rows import Bad, Case, always, row
from support.op_table.windows import conv2d


def centered(operand, zero):
    return operand.astype(np.int64) - (0 if zero is None else zero.astype(np.int64))


def integer_matmul(x, y, x_zero=None, y_zero=None):
    return (centered(x, x_zero) @ centered(y, y_zero)).astype(np.int32)


def integer_conv2d(x, weight, x_zero=None, weight_zero=None, **attributes):
    weight = centered(weight, None if weight_zero is None else weight_zero.reshape(-1, 1, 1, 1))
    return conv2d(centered(x, x_zero), weight, **attributes).astype(np.int32)


def call_integer_matmul(x, y, x_zero=None, y_zero=None):
    return apply("integer_matmul", x, y, x_zero, y_zero)


def call_integer_conv2d(
    x, weight, x_zero=None, weight_zero=None, stride=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1), groups=1
):
    sliding = {"strides": stride, "paddings": padding, "dilations": dilation}
    return apply("integer_conv2d", x, weight, x_zero, weight_zero, groups=groups, **sliding)


def _signed(*shape):
    return np.random.default_rng(len(shape)).integers(-128, 128, shape).astype(np.int8)


_OPTIONS = {
    "dtypes": ("uint8", "int8"),
    "result": always("int32"),
    "domain": (-42, 42),
    "order": 0,
    "exact": True,
}
row(
    "integer_matmul",
    call_integer_matmul,
    integer_matmul,
    [
        Case((5, 7), (7, 17), (), (17,)),
        Case((2, 3, 8), _signed(8, 5), ()),
        Case((2, 1, 3, 4), (3, 4, 2), (3, 1), (3, 1, 2)),
        Case((1, 40), (40, 9)),
        Case((0, 3), (3, 2)),
    ],
    **_OPTIONS,
    bad=[
        Bad(Case((2, 3), (4, 5)), ValueError, "3 columns, but the second has 4 rows", "uint8"),
        Bad(Case((2, 3), (3, 5), (1, 1, 1)), ValueError, "first operand must broadcast to", "uint8"),
        Bad(Case((2, 3), _signed(3, 5), (), ()), TypeError, "zero point of the second operand", "uint8"),
        Bad(Case((3,), (3, 5)), ValueError, "at least two axes", "uint8"),
        Bad(Case((2, 3), (3, 5)), TypeError, "one of uint8, int8, but it is float32"),
    ],
)
row(
    "integer_conv2d",
    call_integer_conv2d,
    integer_conv2d,
    [
        Case((2, 3, 4, 3), (5, 3, 2, 2), (), (5,), padding=(1, 1, 1, 1)),
        Case((1, 8, 5, 4), _signed(2, 4, 2, 3), (), stride=(2, 1), padding=(0, 1, 2, 1), groups=2),
        Case((2, 3, 5, 4), (3, 1, 3, 2), (), (), stride=(2, 2), padding="SAME", groups=3),
        Case((1, 2, 7, 6), (2, 2, 2, 2), dilation=(3, 2)),
        Case((0, 2, 3, 3), (2, 2, 2, 2)),
    ],
    **_OPTIONS,
    bad=[
        Bad(Case((1, 2, 4, 4), (2, 2, 1, 1), (2,)), ValueError, r"input must broadcast to \[1\]", "uint8"),
        Bad(Case((1, 2, 4, 4), (2, 2, 1, 1)), TypeError, "one of uint8, int8, but it is float32"),
    ],
)
