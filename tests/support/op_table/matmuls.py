"""Matmul, which has a test module of its own too."""

import oarlock
from oarlock.nn import functional
from support.op_table.rows import FLOATS, Bad, Case, row


def matmul(x, y, transpose_x=False, transpose_y=False):
    return (x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y and y.ndim > 1 else y)


row(
    "matmul",
    oarlock.matmul,
    matmul,
    [
        Case((5, 7), (7, 17)),
        Case((2, 3, 4), (2, 5, 4), transpose_y=True),
        Case((4, 4), (4, 4), transpose_x=True),
        Case((4, 3), (5, 4), transpose_x=True, transpose_y=True),
        Case((2, 3, 4), (4, 5)),
        Case((2, 4, 3), (5, 4), transpose_x=True, transpose_y=True),
        Case((2, 1, 3, 4), (3, 4, 2)),
        Case((17,), (17,)),
        Case((4,), (2, 4, 3)),
        Case((2, 3, 4), (4,)),
        Case((3, 0), (0, 2)),
        Case((0, 3), (3, 2)),
    ],
    dtypes=(*FLOATS, "int32", "int64"),
    domain=(-1, 1),
    order=2,
    bad=[
        Bad(Case((2, 3), (4, 5)), ValueError, "3 columns, but the second has 4 rows"),
        Bad(Case((2, 2, 3), (3, 3, 2)), ValueError, "cannot be broadcast"),
        Bad(Case((), (3,)), ValueError, "at least one axis"),
    ],
)
row(
    "linear",
    functional.linear,
    lambda x, weight, bias=0: x @ weight + bias,
    [Case((5, 7), (7, 17), (17,)), Case((2, 3, 4), (4, 5))],
    dtypes=FLOATS,
    domain=(-1, 1),
)
