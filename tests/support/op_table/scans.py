"""Running sums, products and extremes."""

import numpy as np

import oarlock
from oarlock.graph.builder import apply
from support.op_table.rows import Bad, Case, row


def running(x, axis):
    sums = apply("cumsum", x, axis=axis, exclusive=True, reverse=True)
    extremes = [function(x, axis)[0] for function in (oarlock.cummax, oarlock.cummin)]
    return [oarlock.cumsum(x, axis), sums, oarlock.cumprod(x, axis), oarlock.logcumsumexp(x, axis), *extremes]


def accumulated(x, axis):
    first, *rest = (
        each.accumulate(x, axis) for each in (np.add, np.multiply, np.logaddexp, np.maximum, np.minimum)
    )
    return [first, x.sum(axis, keepdims=True) - first, *rest]


row(
    "scans",
    running,
    accumulated,
    [Case((2, 5), axis=-1), Case((0, 3), axis=0)],
    dtypes=("float32", "float16"),
    domain=(-1.5, 1.5),
    order=2,
    bad=[Bad(Case((2, 3), axis=2), ValueError, "axis 2 is out of range")],
)
