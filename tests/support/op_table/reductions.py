"""Reductions."""

import numpy as np

import oarlock
from oarlock.graph.builder import apply
from support.op_table.rows import ALL, FLOATS, NUMBERS, Bad, Case, always, only, row, special_rows

ONE_AXIS = [
    Case((3, 67), axis=-1),
    Case((5, 17), axis=0, keepdim=True),
    Case((131,)),
    Case((4, 4), axis=0),
    Case((4, 4), axis=1, keepdim=True),
    Case((3, 4, 5), axis=1),
    Case((2, 3, 5)),
    Case((5, 1), axis=1),
    Case((0, 3), axis=1),
    Case(()),
]
SEVERAL_AXES = [Case((3, 4, 5), axis=[0, 2]), Case((2, 3, 2, 5), axis=[-1, 1], keepdim=True)]
OF_NOTHING = [Case((0, 3), axis=0), Case((2, 0), axis=1, keepdim=True), Case((0,))]
LONG = [Case((301, 515), axis=0), Case((35, 4117), axis=0), Case((301, 515), axis=1), Case((301, 515))]
ROW_LENGTHS = [Case((2, length), axis=1) for length in (3, 8, 15, 16, 33, 64, 65)]
NO_SUCH_AXIS = Bad(Case((2, 3), axis=2), ValueError, "axis 2 is out of range")
NO_ELEMENTS = Bad(Case((0, 3), axis=0), ValueError, "of nothing")


def reduction(name, cases, reference=None, **options):
    def reduce(x, axis=None, keepdim=False):
        axes = tuple(axis) if isinstance(axis, list) else axis
        return (reference or getattr(np, name))(x, axis=axes, keepdims=keepdim)

    options = {"dtypes": NUMBERS, "specials": special_rows, "signed_zeros": False} | options
    row(name, getattr(oarlock, name), reduce, cases, **options)


def mean(x, **options):
    return x.sum(**options) / np.ones_like(x).sum(**options)


reduction(
    "sum",
    ONE_AXIS + SEVERAL_AXES + OF_NOTHING + ROW_LENGTHS + LONG,
    lambda x, **options: x.sum(dtype=x.dtype if x.dtype in (np.float64, np.uint64) else np.int64, **options),
    dtypes=ALL,
    result=lambda dtype: dtype if dtype in (*FLOATS, "uint64") else "int64",
    domain=(-1, 3),
    order=2,
    bad=[NO_SUCH_AXIS, Bad(Case((2, 3), axis=[1, -1]), ValueError, "only once")],
)
reduction(
    "mean",
    ONE_AXIS + SEVERAL_AXES + OF_NOTHING,
    mean,
    dtypes=FLOATS,
    order=2,
    bad=[NO_SUCH_AXIS, Bad(Case((3,)), TypeError, "cast it first", "int32")],
)
reduction(
    "prod",
    [Case((3, 19), axis=-1), Case((5, 3), axis=0, keepdim=True), Case((0, 3), axis=0)],
    lambda x, **options: x.prod(dtype=x.dtype, **options),
    dtypes=("float32", "int32"),
    domain=(-1.5, 1.5),
    specials=only(["float32"], special_rows),
    order=2,
)
reduction("max", ONE_AXIS + SEVERAL_AXES + LONG, domain=(-5, 0), exact=True, order=2, bad=[NO_ELEMENTS])
reduction("min", ONE_AXIS[:6], domain=(1, 5), exact=True, bad=[NO_ELEMENTS])
for _name, _cases in (("argmax", ONE_AXIS + LONG), ("argmin", ONE_AXIS[:6])):
    reduction(_name, _cases, result=always("int64"), order=0, bad=[NO_SUCH_AXIS, NO_ELEMENTS])
row(
    "argmax_as_int32",
    lambda x: oarlock.argmax(x, axis=1, dtype="int32"),
    lambda x: x.argmax(axis=1),
    [Case((3, 67))],
    dtypes=("float32",),
    result=always("int32"),
    order=0,
)
for _name in ("any", "all"):
    _cases = [Case((67, 2), axis=1), Case((2, 67), axis=0), *SEVERAL_AXES, *OF_NOTHING, Case(())]
    reduction(_name, _cases, dtypes=("bool", "float32", "int64"), result=always("bool"), order=0)


def extremes_or_ends(x, axis):
    lowest, highest = (
        (-np.inf, np.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    )
    return [x.max(axis, initial=lowest), x.min(axis, initial=highest)]


row(
    "extremes_that_allow_nothing",
    lambda x, axis: [
        apply(kind, x, axes=(axis,), keepdim=False, allow_empty=True) for kind in ("max", "min")
    ],
    extremes_or_ends,
    [Case((2, 0), axis=1), Case((3, 5), axis=0), Case((0, 19), axis=0)],
    dtypes=("float32", "float16", "int64", "uint8"),
    exact=True,
)
