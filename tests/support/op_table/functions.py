"""Elementwise functions beyond basic arithmetic. They share rows, since one kernel then serves several."""

import math

import numpy as np

import oarlock
from support.op_table.rows import (
    FLOATS,
    INTEGERS,
    Bad,
    Case,
    each_special,
    row,
    special_pairs,
    special_values,
)

WIDE = ("float32", "float64")


def lgamma(x):
    def one(element):
        try:
            return math.lgamma(element)
        except (ValueError, OverflowError):
            return math.inf

    return np.vectorize(one, otypes=[np.float64])(x)


def of_each(module, names):
    """The last function gets the second input, which lies above 1."""
    *first, last = (getattr(module, name) for name in names.split())
    return lambda x, y: [*(function(x) for function in first), last(y)]


row(
    "inverse_and_hyperbolic",
    of_each(oarlock, "asin acos atan sinh cosh asinh atanh acosh"),
    of_each(np, "arcsin arccos arctan sinh cosh arcsinh arctanh arccosh"),
    [Case((19,), (19,))],
    dtypes=(*WIDE, "float16"),
    domain=[(-0.8, 0.8), (1.3, 4)],
    specials=lambda dtype: [Case(special_values(dtype), special_values(dtype))],
    order=2,
)
row(
    "functions_of_two",
    lambda x, y: [oarlock.atan2(x, y), oarlock.hypot(x, y), oarlock.copysign(x, y)],
    lambda x, y: [np.arctan2(x, y), np.hypot(x, y), np.copysign(x, y)],
    [Case((3, 1), (5,))],
    dtypes=WIDE,
    specials=special_pairs,
    order=2,
)
row(
    "lgamma",
    oarlock.lgamma,
    lgamma,
    [Case((19,))],
    dtypes=WIDE,
    domain=(0.5, 14),
    specials=each_special,
)


def shifted(x, count):
    """Left, arithmetic right and logical right, in Python's own integers."""
    width = 8 * x.dtype.itemsize
    pairs = [(value, bits if 0 <= bits < width else width) for value, bits in np.c_[x, count].tolist()]
    results = [(value << bits, value >> bits, value % 2**width >> bits) for value, bits in pairs]
    return list((np.array(results, object).T % 2**width).astype(np.uint64).astype(x.dtype))


row(
    "shifts",
    lambda x, count: [
        oarlock.bitwise_left_shift(x, count),
        oarlock.bitwise_right_shift(x, count),
        oarlock.bitwise_right_shift(x, count, is_arithmetic=False),
    ],
    shifted,
    [Case((67,), (67,))],
    dtypes=tuple(dtype for dtype in INTEGERS if dtype != "int16"),
    domain=[(-40, 40), (0, 22)],
    specials=special_pairs,
    order=0,
    bad=[Bad(Case((3,), (3,)), TypeError, "cast it first")],
)


def logsumexp(x, axis=None):
    return np.logaddexp.reduce(x.ravel() if axis is None else x, axis or 0)


def special_rows(dtype):
    pairs = np.stack(special_pairs(dtype, extremes=False)[0].inputs, 1)
    return [Case(pairs, axis=1), Case(np.array([[9e3, 9e3], [-9e3, -9e3]], dtype), axis=1)]


row(
    "logsumexp",
    oarlock.logsumexp,
    logsumexp,
    [Case((3, 19), axis=1), Case((2, 0), axis=1), Case((3, 19))],
    dtypes=FLOATS[:3],
    specials=special_rows,
    signed_zeros=False,
)
row(
    "multiplex",
    lambda x, y, index: oarlock.multiplex([x, y], index),
    lambda x, y, index: np.where(index == 0, x, y),
    [Case((3, 2), (3, 2), np.array([[1], [0], [1]]))],
    dtypes=("float32",),
    bad=[
        Bad(Case((3, 2), (3, 2), np.array([[1], [2], [1]])), IndexError, r"in \[0, 2\), but number 1 of 3"),
        Bad(Case((3, 2), (3, 2), np.array([[1]])), ValueError, "one index for each row"),
    ],
)
