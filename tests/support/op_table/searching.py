"""Sorting, searching, and results whose sizes depend on data."""

import numpy as np

import oarlock
from support.op_table.rows import Bad, Case, always, integers, mask, only, row, scalar, special_values

row(
    "topk",
    lambda x, k, axis: oarlock.topk(x, k, axis)[0],
    lambda x, k, axis: np.flip(np.sort(x, axis), axis).take(range(k), axis),
    [Case((3, 7), scalar(3), axis=-1), Case((4, 2), scalar(0), axis=0)],
    dtypes=("float32", "bfloat16"),
    exact=True,
    fed_shape=True,
    order=2,
    bad=[Bad(Case((2, 3), scalar(4), axis=1), ValueError, "k must be .* cannot take 4 .* size 3")],
)


def positions(x):
    ordered = oarlock.sort(x)
    return [
        oarlock.argsort(x, descending=True),
        oarlock.searchsorted(ordered, x, right=True),
        oarlock.nonzero(x),
    ]


def positions_in_python(x):
    def descending(values):
        return sorted(
            range(len(values)),
            key=lambda at: (
                values[at] == values[at],
                -np.nan_to_num(values[at], posinf=np.inf, neginf=-np.inf),
            ),
        )

    return [
        [descending(each) for each in x],
        [np.sort(each).searchsorted(each, "right") for each in x],
        np.argwhere(x),
    ]


row(
    "argsort",
    positions,
    positions_in_python,
    [Case((2, 9))],
    dtypes=("float32", "int64"),
    result=always("int64"),
    domain=(-1, 1),
    order=0,
    fed_shape=True,
    specials=only(["float32"], lambda dtype: [Case(np.tile(special_values(dtype), (2, 2)))]),
)
row(
    "masked_select",
    oarlock.masked_select,
    lambda x, chosen: x[np.broadcast_to(chosen, x.shape)],
    [Case((3, 5), mask(3, 5)), Case((3, 5), np.zeros((3, 5), bool))],
    dtypes=("float32",),
    exact=True,
    fed_shape=True,
)
row(
    "unique_rows",
    lambda x: oarlock.unique(x, axis=0),
    lambda x: np.unique(x, axis=0),
    [Case((11, 2))],
    dtypes=("int64",),
    domain=(0, 2),
    order=0,
    fed_shape=True,
)
row(
    "unique",
    lambda x: [*oarlock.unique(x, True, True, True), oarlock.bincount(x)],
    lambda x: [*np.unique(x, True, True, True), np.bincount(x)],
    [Case((11,)), Case((0,))],
    dtypes=("int64",),
    domain=(0, 2),
    order=0,
    fed_shape=True,
    bad=[Bad(Case(integers(1, -3)), IndexError, "bincount counts cannot be negative, but one is -3")],
)
