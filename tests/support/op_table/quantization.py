"""Conversions between float32 and small integers, and max pooling of bytes."""

import numpy as np

from oarlock.graph.builder import apply
from oarlock.nn import functional
from support.op_table.rows import Bad, Case, always, row
from support.op_table.windows import POOLINGS, max_pool2d


def quantize(x, scale, zero):
    limits, steps = np.iinfo(zero.dtype), x.astype(np.float32) / scale.astype(np.float32)
    return np.clip(np.rint(steps.astype(np.float64)) + zero, limits.min, limits.max).astype(zero.dtype)


def _scales(*shape):
    return np.linspace(0.01, 0.03, np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


for _dtype in ("uint8", "int8", "int16", "uint16"):
    _zeros = np.array([0, 7, 127], _dtype)
    row(
        f"quantize_{_dtype}",
        lambda *operands: apply("quantize", *operands),
        quantize,
        [
            Case((67,), _scales(), np.array(7, _dtype)),
            Case((2, 3, 19), _scales(3, 1), _zeros[:, None]),
            Case((5, 3), _scales(5, 1), _zeros),
            # Ties, and values far beyond the range.
            Case(np.float32([-1.5, -0.5, 0.5, 1.5, 2.5, 1e9, -1e9]), np.array(1, "f"), np.array(7, _dtype)),
        ],
        dtypes=("float32",),
        result=always(_dtype),
        order=0,
        exact=True,
        bad=[Bad(Case((3,), (), ()), TypeError, "the zero point must be one of uint8, int8, int16")],
    )
row(
    "dequantize",
    lambda *operands: apply("dequantize", *operands),
    lambda x, scale, zero: (x.astype(np.int64) - zero) * scale,
    [Case((67,), _scales(), ()), Case((2, 3, 19), _scales(3, 1), (3, 1)), Case((5, 3), _scales(5, 1), (3,))],
    dtypes=("uint8", "int8", "int16", "uint16", "int32"),
    result=always("float32"),
    domain=(-42, 42),
    order=0,
    exact=True,
    bad=[
        Bad(Case((3,), _scales(), np.array(0, "int8")), TypeError, "zero point must be one of uint8", "uint8")
    ],
)
row(
    "max_pool2d_of_bytes",
    functional.max_pool2d,
    lambda x, **pooling: max_pool2d(x.astype(np.float64), **pooling).astype(x.dtype),
    POOLINGS[:3],
    dtypes=("int8", "uint8"),
    domain=(-42, 42),
    order=0,
    exact=True,
)
_TABLE = np.random.default_rng(0).permutation(256).astype("int8")
row(
    "look_up",
    lambda x, table: apply("look_up", x, table),
    lambda x, table: table[x],
    [Case((67,), _TABLE), Case((2, 3, 5), _TABLE), Case((), _TABLE), Case((0, 3), _TABLE)],
    dtypes=("int8", "uint8"),
    result=always("int8"),
    domain=(-42, 42),
    order=0,
    exact=True,
    bad=[Bad(Case((3,), (255,)), ValueError, r"table must have shape \[256\]", "uint8")],
)
