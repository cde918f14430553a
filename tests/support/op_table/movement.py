"""Views, joins and gathers: these only move elements."""

import math

import numpy as np

import oarlock
from support.op_table.elementwise import UNARY
from support.op_table.rows import ALL, FLOATS, Bad, Case, KnownCase, each_special, integers, row, scalar


def movement(name, call, reference, cases, **options):
    row(name, call, reference, cases, **({"exact": True, "dtypes": ("float32", "int64", "bool")} | options))


def reshape(x, shape):
    return x.reshape([x.shape[axis] if size == 0 and x.size else size for axis, size in enumerate(shape)])


def flatten(x, start_axis=0, stop_axis=-1):
    start, stop = (start_axis % x.ndim, stop_axis % x.ndim + 1) if x.ndim else (0, 0)
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])


def expand(x, shape):
    old = [1] * (len(shape) - x.ndim) + list(x.shape)
    return np.broadcast_to(x, [kept if size == -1 else size for kept, size in zip(old, shape, strict=True)])


def as_axes(axis):
    return tuple(axis) if isinstance(axis, list) else axis


movement("assign", oarlock.assign, np.copy, UNARY, dtypes=ALL, specials=each_special)
movement(
    "reshape",
    oarlock.reshape,
    reshape,
    [
        Case((3, 4, 5), shape=[-1, 6]),
        Case((3, 4, 5), shape=[0, -1]),
        Case((), shape=[1, 1]),
        Case((1, 1), shape=[]),
        Case((0, 6), shape=[-1, 2, 3]),
    ],
    order=2,
    bad=[
        Bad(Case((2, 3), shape=[4, 2]), ValueError, "cannot reshape"),
        Bad(Case((2, 3), shape=[-1, 4]), ValueError, "cannot reshape"),
        Bad(Case((2, 3), shape=[-1, -1]), ValueError, "only one size may be -1"),
    ],
)
movement(
    "reshape_to_fed_shape",
    oarlock.reshape,
    reshape,
    [KnownCase((3, 4), integers(2, 6)), KnownCase((3, 4), integers(-1, 2, dtype="int32"))],
    fed_shape=True,
    bad=[Bad(KnownCase((2, 3), integers(4, 2)), ValueError, "cannot reshape")],
)
movement(
    "reshape_of_transposed",
    lambda x, shape: oarlock.reshape(x.T, shape),
    lambda x, shape: x.T.reshape(shape),
    [Case((4, 6), shape=[4, 6]), Case((4, 6), shape=[2, 3, 4]), Case((3, 17), shape=[-1])],
)
movement(
    "flatten",
    oarlock.flatten,
    flatten,
    [Case((2, 3, 5)), Case((2, 3, 4, 5), start_axis=1, stop_axis=2), Case(()), Case((2, 0, 3), start_axis=1)],
)
movement(
    "unsqueeze",
    oarlock.unsqueeze,
    lambda x, axis: np.expand_dims(x, as_axes(axis)),
    [Case((3, 5), axis=1), Case((3, 5), axis=[0, 3]), Case((), axis=-1)],
    bad=[Bad(Case((3,), axis=2), ValueError, "axis 2 is out of range")],
)
movement(
    "squeeze",
    oarlock.squeeze,
    lambda x, axis=None: np.squeeze(x, as_axes(axis)),
    [KnownCase((3, 1, 5), axis=1), KnownCase((1, 3, 1)), KnownCase((1, 3, 1), axis=[-1, 0])],
)
movement(
    "transpose",
    oarlock.transpose,
    lambda x, perm: x.transpose(perm),
    [
        Case((5, 17), perm=[1, 0]),
        Case((3, 3, 3), perm=[1, 2, 0]),
        Case((2, 3, 4, 5), perm=[0, -1, 1, 2]),
        Case((0, 3), perm=[1, 0]),
        Case((), perm=[]),
        Case((301, 515), perm=[1, 0]),
    ],
    dtypes=ALL,
    order=2,
    bad=[Bad(Case((2, 3), perm=[0, 0]), ValueError, "each of the input's 2 axes once")],
)
movement(
    "expand",
    oarlock.expand,
    expand,
    [
        KnownCase((3, 1), shape=[2, -1, 17]),
        Case((1, 5), shape=[3, 5]),
        Case((), shape=[2, 3]),
        Case((1, 3), shape=[0, 3]),
    ],
    order=2,
    bad=[Bad(Case((2, 3), shape=[4, 3]), ValueError, "cannot broadcast")],
)
movement(
    "indexing",
    lambda x, index: x[index],
    lambda x, index: x[index],
    [
        Case((5, 37), index=np.s_[1:4, ::-2]),
        Case((3, 4, 5), index=np.s_[-1, :, 2]),
        Case((67,), index=np.s_[::-1]),
        Case((67,), index=np.s_[3:1000:3]),
        Case((5,), index=np.s_[3:1]),
        Case((5,), index=np.s_[-9:-1]),
        Case((5,), index=2),
        Case((0, 3), index=np.s_[::-1, 1]),
        Case((2, 3, 4), index=np.s_[None, ..., 1:, None]),
        Case((4, 3), index=np.s_[[3, 0, 0, -1]]),
        Case((2, 3, 4), index=np.s_[1, :, [2, 0]]),
        Case((), index=...),
    ],
    dtypes=ALL,
    order=2,
    bad=[
        Bad(Case((3, 2), index=3), IndexError, "index 3 is out of range .* size 3"),
        Bad(Case((3, 2), index=np.s_[:, -3]), IndexError, "index -3 is out of range .* size 2"),
        Bad(Case((3,), index=np.s_[0, 0]), IndexError, "too many"),
        Bad(Case((3,), index=np.s_[::0]), ValueError, "step"),
    ],
)
movement(
    "indexing_with_fed_bounds",
    lambda x, start, end: [x[start:end], x[start]],
    lambda x, start, end: [x[start:end], x[start]],
    [
        Case((7, 3), scalar(2), scalar(-1)),
        Case((7, 3), scalar(-3), scalar(99)),
        Case((7,), scalar(5), scalar(2)),
    ],
    fed_shape=True,
    bad=[Bad(Case((3,), scalar(3), scalar(4)), IndexError, "index 3 is out of range")],
)
movement(
    "concat",
    lambda *parts, axis=0: oarlock.concat(list(parts), axis),
    lambda *parts, axis=0: np.concatenate(parts, axis),
    [
        Case((3, 17), (3, 1), (3, 5), axis=-1),
        Case((2, 5), (3, 5)),
        Case((2, 2, 3), (2, 0, 3), (2, 1, 3), axis=1),
        Case((5,)),
        Case((0, 2), (0, 3), axis=1),
    ],
    dtypes=ALL,
    order=2,
    bad=[
        Bad(Case((2, 3), (2, 4)), ValueError, "may differ only on axis 0"),
        Bad(Case((2, 3), (3,)), ValueError, "same rank"),
        Bad(Case((2, 3), (2, 3), axis=-3), ValueError, "axis -3 is out of range"),
    ],
)
movement(
    "stack",
    lambda *parts, axis=0: oarlock.stack(list(parts), axis),
    lambda *parts, axis=0: np.stack(parts, axis),
    [Case((3, 5), (3, 5), axis=-1), Case((), (), ())],
)
movement(
    "gather",
    oarlock.gather,
    lambda x, index, axis=0: np.take(x, index, axis),
    [
        Case((5, 17), integers(4, 0, 0, -1, 2)),
        Case((3, 7), integers(*range(7), *range(-7, 0), 6, 6, 6, dtype="int32"), axis=1),
        Case((2, 4, 3), integers(1, 1), axis=1),
        Case((5, 3), scalar(3)),
        Case((5, 3), integers()),
        Case((5, 0), integers(1, 2)),
    ],
    dtypes=ALL,
    order=2,
    bad=[
        Bad(Case((5, 3), integers(0, 5)), IndexError, "index 5 is out of range .* size 5"),
        Bad(Case((5, 3), integers(-4), axis=1), IndexError, "index -4 is out of range .* size 3"),
        Bad(Case((5, 3), integers(2**62)), IndexError, f"index {2**62} is out of range"),
        Bad(Case((0, 3), integers(0)), IndexError, "index 0 is out of range .* size 0"),
        Bad(Case((5, 3), (2,)), TypeError, "index must be"),
    ],
)


def index_add(x, index, updates, axis):
    result = x.copy()
    np.add.at(np.moveaxis(result, axis, 0), index, np.moveaxis(updates, axis, 0))
    return result


row(
    "index_add",
    lambda x, index, updates, axis: oarlock.index_add(x, index, axis, updates),
    index_add,
    [
        Case((5, 17), integers(4, 0, 4, -1), (4, 17), axis=0),
        Case((3, 4), integers(*[1] * 19, 3, dtype="int32"), (3, 20), axis=1),
        Case((3, 2), integers(), (0, 2), axis=0),
    ],
    dtypes=(*FLOATS, "int32", "int64"),
    bad=[
        Bad(Case((3, 2), integers(3), (1, 2), axis=0), IndexError, "index 3 is out of range"),
        Bad(Case((3, 2), integers(1), (2, 2), axis=0), ValueError, "updates must have shape"),
    ],
)
