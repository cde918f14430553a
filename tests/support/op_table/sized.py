"""Ops whose results' sizes come from their arguments: as numbers, as fed tensors and as computed ones."""

import numpy as np

import oarlock
from oarlock.graph.builder import apply
from oarlock.tensor.arranging import pad_axes
from support.op_table.rows import NUMBERS, Bad, Case, KnownCase, always, integers, row, scalar


def split(x, sections, axis):
    if isinstance(sections, int):
        return np.split(x, sections, int(axis))
    sizes = [x.shape[axis] - sum(sections) - 1 if size == -1 else size for size in sections]
    return np.split(x, np.cumsum(sizes)[:-1], int(axis))


row(
    "split",
    lambda x, sections, axis: x.split(sections, axis),
    split,
    [
        Case((6, 5), sections=3, axis=0),
        Case((3, 19), sections=[2, -1, 0, 5], axis=-1),
        Case((2, 3, 4), sections=[1, 2], axis=1),
        Case((4,), sections=1, axis=0),
        Case((0, 4), sections=2, axis=0),
        Case((3,), sections=[3, -1], axis=0),
    ],
    exact=True,
    order=2,
    bad=[
        Bad(Case((5,), sections=2, axis=0), ValueError, "size 5 cannot be split into 2 equal parts"),
        Bad(Case((5,), sections=0, axis=0), ValueError, "at least one part"),
        Bad(Case((5,), sections=[2, 2], axis=0), ValueError, "do not add up"),
        Bad(Case((5,), sections=[6, -1], axis=0), ValueError, "do not add up"),
        Bad(Case((5,), sections=[-1, -1], axis=0), ValueError, "only one section may be -1"),
        Bad(Case((5,), sections=1, axis=1), ValueError, "axis 1 is out of range"),
    ],
)
row(
    "split_by_tensor",
    lambda x, sections: oarlock.split(x, sections, 1),
    lambda x, sections: split(x, sections, 1),
    [
        KnownCase((3, 7), integers(2, 5)),
        KnownCase((2, 9), integers(3, -1, 0, 2, dtype="int32")),
        KnownCase((2, 2), integers(1, 1)),
    ],
    dtypes=("float32", "int32"),
    exact=True,
    fed_shape=True,
    bad=[
        Bad(KnownCase((3, 7), integers(2, 6)), ValueError, "do not add up"),
        Bad(KnownCase((3, 7), integers(9, -2)), ValueError, "none below that"),
        Bad(Case((3, 8), scalar(2)), TypeError, "number of parts must be a Python integer"),
    ],
)
row(
    "split_along_tensor",
    lambda x, axis, first: oarlock.split(x, [first, -1], axis),
    lambda x, axis, first: split(x, [first, -1], axis),
    [Case((3, 7), scalar(1), scalar(2)), Case((4, 2), scalar(-2, "int32"), scalar(3))],
    dtypes=("float32", "bool"),
    exact=True,
    fed_shape=True,
    bad=[Bad(Case((3, 7), scalar(2), scalar(2)), ValueError, "axis 2 is out of range")],
)
row(
    "tile",
    lambda x, repeats: x.tile(repeats),
    lambda x, repeats: np.tile(x, repeats),
    [
        Case((3, 17), repeats=[2, 3]),
        Case((2,), repeats=[2, 1, 3]),
        Case((2, 1, 3), repeats=[4, 2]),
        Case((), repeats=[3]),
        Case((), repeats=[]),
        Case((2, 3), repeats=[1, 1]),
        Case((2, 3), repeats=[0, 2]),
        Case((0, 3), repeats=[2, 2]),
    ],
    exact=True,
    order=2,
    bad=[Bad(Case((2,), repeats=[-1]), ValueError, "cannot be negative")],
)
row(
    "tile_by_tensor",
    lambda x, repeats: [oarlock.tile(x, repeats), oarlock.tile(x, [repeats[0] + 1, 2])],
    lambda x, repeats: [np.tile(x, repeats), np.tile(x, [repeats[0] + 1, 2])],
    [
        KnownCase((3, 5), integers(2, 3)),
        KnownCase((4,), integers(1, 2, dtype="int32")),
        KnownCase((2, 2), integers(0)),
    ],
    dtypes=("float32", "int8"),
    exact=True,
    fed_shape=True,
    bad=[Bad(KnownCase((2,), integers(-1)), ValueError, "cannot be negative")],
)
row(
    "arange",
    lambda like, bounds: oarlock.arange(*bounds, dtype=like.dtype),
    lambda like, bounds: np.arange(*bounds),
    [Case((), bounds=each) for each in [(67,), (100, 3, -7), (2, 9), (5, 1), (0,), (4, 5), (-3, 4, 2)]],
    dtypes=NUMBERS,
    exact=True,
    order=0,
    bad=[
        Bad(Case((), bounds=(0, 5, 0)), ValueError, "step must not be 0"),
        Bad(Case((), bounds=(0, np.inf)), ValueError, "must be finite"),
        Bad(Case((), bounds=(0, np.nan)), ValueError, "must be finite", "int32"),
        Bad(Case((), bounds=(300,)), ValueError, "299 does not fit in uint8", "uint8"),
        Bad(Case((), bounds=(2,)), TypeError, "dtype must be one of", "bool"),
    ],
)
row(
    "arange_by_fractions",
    lambda bounds, count: oarlock.arange(*bounds),
    lambda bounds, count: bounds[0] + bounds[2] * np.arange(count),
    [
        Case(bounds=(0, 1, 0.3), count=4),
        # Paddle's count; NumPy's includes 1.3.
        Case(bounds=(1, 1.3, 0.1), count=3),
        Case(bounds=(2.5, -1, -0.125), count=28),
        Case(bounds=(1.0, 0, 1), count=0),
    ],
    dtypes=("float32",),
    order=0,
)
row(
    "arange_of_integer_tensors",
    oarlock.arange,
    np.arange,
    [
        Case(scalar(2), scalar(40), scalar(3)),
        Case(scalar(9, "int32"), scalar(-4, "int32"), scalar(-2)),
        Case(scalar(5), scalar(1), scalar(1)),
        Case(scalar(1)),
        Case(scalar(2**60), scalar(2**60 + 3)),
    ],
    dtypes=("int64",),
    order=0,
    fed_shape=True,
    bad=[
        Bad(Case(scalar(0), scalar(5), scalar(0)), ValueError, "step must not be 0"),
        Bad(KnownCase(integers(1, 2)), ValueError, "exactly one element"),
    ],
)
row(
    "arange_of_a_size",
    lambda x: [
        oarlock.arange(oarlock.shape(x)[0] * 2, dtype="float32"),
        oarlock.arange(0.5, oarlock.shape(x)[0], 0.25),
    ],
    lambda x: [np.arange(len(x) * 2), np.arange(0.5, len(x), 0.25)],
    [Case((5,)), Case((1,)), Case((0,))],
    dtypes=("float32",),
    order=0,
)
row(
    "scale_size",
    lambda x, scale, precision: [
        apply("scale_size", size, scale=scale, precision=np.dtype(precision))
        for size in (oarlock.shape(x)[0], oarlock.ones_like(x).sum().astype("int32"))
    ],
    lambda x, scale, precision: [np.int64(np.array(len(x), precision) * np.array(scale, precision))] * 2,
    [
        Case((720,), scale=0.7, precision="float64"),
        Case((720,), scale=0.7, precision="float32"),
        Case((100,), scale=1.05, precision="float32"),
        Case((0,), scale=2.3, precision="float64"),
    ],
    dtypes=("float32",),
    result=always("int64"),
    order=0,
    bad=[Bad(Case((3,), scale=-1.0, precision="float32"), ValueError, "positive scale")],
)
row(
    "arange_of_float_tensors",
    lambda start, end: oarlock.arange(start, end, 0.25),
    lambda start, end: np.arange(start, end, 0.25),
    [
        Case(scalar(-1.5, "float32"), scalar(7.1, "float32")),
        Case(scalar(2), scalar(3, "float16")),
        Case(scalar(2, "float64"), scalar(1, "float64")),
    ],
    dtypes=("float32",),
    order=0,
    fed_shape=True,
    bad=[
        Bad(Case(scalar(0), scalar(np.nan, "float32")), ValueError, "must be finite"),
        Bad(Case(scalar(0), integers(1, 2, dtype="float32")), ValueError, "exactly one element"),
    ],
)
row(
    "arange_truncates_float_bounds",
    lambda end: oarlock.arange(0.5, end, 1.5, "int32"),
    lambda end: np.arange(int(end)),
    [Case(scalar(4.7, "float32"))],
    dtypes=("float32",),
    result=always("int32"),
    order=0,
    fed_shape=True,
)


def padded(x, pads, value):
    before, after = np.maximum(pads, 0)
    whole = np.pad(x, [(1, 0), (before, after)], constant_values=value)
    return whole[:, before - pads[0] : whole.shape[1] - (after - pads[1])]


row(
    "pad",
    lambda x, pads, value: pad_axes(x, [(1, 0), (pads[0], pads[1])], value=value),
    padded,
    [Case((2, 5), integers(2, -1), ()), Case((2, 5), integers(-5, 3), ())],
    dtypes=("float32", "float16"),
    exact=True,
    fed_shape=True,
    order=2,
    bad=[Bad(Case((2, 5), integers(-3, -3), ()), ValueError, "cut more than there is")],
)
row(
    "unflatten",
    lambda x: oarlock.tril(oarlock.unflatten(x, 0, [-1, 3]), 1),
    lambda x: np.tril(x.reshape(-1, 3), 1),
    [Case((12,))],
    dtypes=("float32",),
    exact=True,
    order=0,
    bad=[Bad(Case((7,)), ValueError, "cannot part an axis of size 7")],
)
