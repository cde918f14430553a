"""Indexing, arranging, sorting and scans give Paddle's values, dtypes and gradients."""

import numpy as np
import pytest

import oarlock
from oarlock.graph import indexing
from support.parity import assert_same

CUBE = np.random.default_rng(0).permutation(24).reshape(2, 3, 4).astype("float32") / 8 - 1.3
MATRIX = CUBE[0]
TIES = np.array([[2, 1, 2, 0], [1, 1, 3, 3], [2, 1, 2, 0]], "float32")
COLUMNS = np.array([[3, 0], [1, 1], [2, 3]])
DISTINCT = np.array([[3, 0], [1, 2], [2, 3]])
MASK = MATRIX > 0

# Each takes (the framework, a fed 3 x 4 matrix, `tensor`). Gradients are compared too.
DIFFERENTIABLE = {
    "tril": lambda p, x, t: [p.tril(x), p.tril(x, -1), p.triu(x, 2)],
    "flip": lambda p, x, t: [p.flip(x, [0, -1]), p.rot90(x), p.rot90(x, -1, [1, 0]), p.rot90(x, 2)],
    "roll": lambda p, x, t: [p.roll(x, 5), p.roll(x, [1, -6], [0, 1])],
    "crop": lambda p, x, t: [p.crop(x, [2, -1], [1, 1]), p.strided_slice(x, [0, 1], [2, 0], [0, 9], [-1, 2])],
    "diagonal": lambda p, x, t: [p.diagonal(x, 1), p.diagonal(x, 1, 1, 0)],
    "repeat_interleave": lambda p, x, t: [
        p.repeat_interleave(x, 2),
        p.repeat_interleave(x, 2, 0),
        p.repeat_interleave(x, t([2, 0, 1, 3]), 1),
    ],
    "chunk": lambda p, x, t: [*p.chunk(x, 2, 1), *p.unbind(x), *p.unstack(x, 1)],
    "tensor_split": lambda p, x, t: [
        *p.tensor_split(x, 3, 1),
        *p.hsplit(x, [1, 3]),
        *p.vsplit(x, 2),
        *p.dsplit(p.atleast_3d(x), 1),
    ],
    "hstack": lambda p, x, t: [
        p.hstack([x, x]),
        p.vstack([x, x[0]]),
        p.dstack([x, x]),
        p.column_stack([x, x[:, 0]]),
    ],
    "moveaxis": lambda p, x, t: [
        p.moveaxis(p.unflatten(x, 1, [2, -1]), [0, 1], [-1, 0]),
        p.swapaxes(x, 0, 1),
    ],
    "atleast": lambda p, x, t: [p.atleast_1d(x[0, 0]), *p.atleast_2d(x[0], x), p.atleast_3d(x[0])],
    "broadcast_tensors": lambda p, x, t: p.broadcast_tensors([x[:, :1], x[:1]]),
    "take_along_axis": lambda p, x, t: [
        p.take_along_axis(x, t(COLUMNS), 1),
        p.take_along_axis(x, t([[2], [0]]), 0),
        p.take_along_axis(x, t(COLUMNS[:2]), 1, broadcast=False),
        p.index_sample(x, t(COLUMNS)),
    ],
    "take": lambda p, x, t: [
        p.take(x, t([[11, -2]])),
        p.take(x, t([13, -14]), "wrap"),
        p.take(x, t([13, -14]), "clip"),
    ],
    "gather_nd": lambda p, x, t: [p.gather_nd(x, t([[0, 3], [2, 1], [0, 3]])), p.gather_nd(x, t([[2], [0]]))],
    "scatter": lambda p, x, t: [
        p.scatter(x, t([2, 0]), x[:2] * 2),
        p.scatter(x, t([2, 0, 2]), x * 2, overwrite=False),
    ],
    "scatter_nd": lambda p, x, t: [
        p.scatter_nd_add(x, t([[0, 3], [2, 1], [0, 3]]), x[:, 0]),
        p.scatter_nd(t([[1], [1], [4]]), x, [5, 4]),
    ],
    "put_along_axis": lambda p, x, t: [
        p.put_along_axis(x, t(COLUMNS), x[:, :2] * 3, 1, reduce)
        for reduce in ("assign", "add", "mul", "amax", "amin", "mean")
    ],
    "index_fill": lambda p, x, t: [p.index_fill(x, t([3, 1]), 1, 0.5), p.masked_fill(x, t(MASK[0]), -2.0)],
    "index_put": lambda p, x, t: [
        p.index_put(x, (t([0, 2]), t([1, 3])), x[0, :2]),
        p.index_put(x, (t([0, 0]), t([1, 1])), x[0, :2], accumulate=True),
    ],
    "masked_select": lambda p, x, t: [p.masked_select(x, t(MASK)), p.masked_scatter(x, t(MASK), x * 2)],
    "slice_scatter": lambda p, x, t: [
        p.slice_scatter(x, x[:, :2] * 2, [1], [1], [4], [2]),
        p.select_scatter(x, x[0] * 2, 0, 2),
    ],
    "getitem": lambda p, x, t: [x[t([0, 2]), t([[1], [3]])], x[t(MASK)], x[:, t(MASK[0])]],
    "prod": lambda p, x, t: [p.prod(x), p.prod(x, 1, keepdim=True), p.prod(x, 0, dtype="float64")],
    "cumsum": lambda p, x, t: [p.cumsum(x), p.cumsum(x, 0), p.cumprod(x, 1), p.logcumsumexp(x, -1)],
    "cummax": lambda p, x, t: [p.cummax(x, 1)[0], p.cummin(x, 0)[0]],
    "sort": lambda p, x, t: [
        p.sort(x),
        p.sort(x, 0, descending=True),
        p.topk(x, 2)[0],
        p.kthvalue(x, 2, 0)[0],
    ],
    "median": lambda p, x, t: [p.median(x, 1), p.median(x, keepdim=True), p.median(x, 1, mode="min")[0]],
}
# Each takes a matrix with ties.
VALUES = {
    "diag_embed": lambda p, x, t: [p.diag_embed(x), p.diag_embed(x, -1, 2, 0)],
    "put_along_axis": lambda p, x, t: [
        p.put_along_axis(x, t([[1]]), 9.0, 0),
        p.put_along_axis(x, t(DISTINCT[:2]), x, 1, broadcast=False),
        p.scatter(x, t([1, 1, 0]), x),
        *(
            p.put_along_axis(x, t(COLUMNS), x[:, :2], 1, reduce, include_self=False)
            for reduce in ("add", "mul", "amin", "mean")
        ),
    ],
    # Paddle has these two only in its dynamic mode.
    "view": lambda p, x, t: [
        (p.view if p is oarlock else p.reshape)(x, [2, -1]),
        p.view_as(x, x.T) if p is oarlock else p.reshape(x, [4, 3]),
    ],
    "shard_index": lambda p, x, t: [p.shard_index(t([[16], [1], [10]]), 20, 2, 1, -5)],
    "integer_scans": lambda p, x, t: [
        function(x.astype("int32"), 1) for function in (p.prod, p.cumsum, p.cumprod, p.median)
    ],
    "cummax": lambda p, x, t: [*p.cummax(x, 1), *p.cummin(x, dtype="int32")],
    "argsort": lambda p, x, t: [p.argsort(x, stable=True), p.argsort(x, 0, descending=True, stable=True)],
    "topk": lambda p, x, t: [
        *p.topk(x, 3),
        *p.topk(x, 1),
        *p.topk(t(MATRIX), t(2, "int32"), 0, largest=False),
    ],
    "kthvalue": lambda p, x, t: [
        *p.kthvalue(t(MATRIX), 3, keepdim=True),
        *p.median(t(MATRIX), 1, mode="min"),
    ],
    "mode": lambda p, x, t: [*p.mode(x), *p.mode(x, 0, keepdim=True)],
    "searchsorted": lambda p, x, t: [
        p.searchsorted(p.sort(x), x),
        p.searchsorted(p.sort(x), x, out_int32=True, right=True),
        p.bucketize(x, t([1, 2, 2], "float32"), right=True),
    ],
    "bincount": lambda p, x, t: [
        p.bincount(t([3, 1, 3, 0])),
        p.bincount(t([3, 1, 3, 0]), x[0], minlength=6),
        p.bincount(t([3, 1, 3, 0]), t([1, 2, 3, 4])),
    ],
    "histogram": lambda p, x, t: [
        p.histogram(x, 4),
        p.histogram(x, 3, 1, 2.5, weight=x),
        p.histogram(x, 3, density=True),
    ],
    "nonzero": lambda p, x, t: [p.nonzero(x - 1), *p.nonzero(x - 1, as_tuple=True)],
    "unique": lambda p, x, t: [*p.unique(x, True, True, True), *p.unique(x, True, True, True, 0, "int32")],
    "unique_consecutive": lambda p, x, t: [
        *p.unique_consecutive(x, True, True),
        *p.unique_consecutive(x[:2].T, True, True, axis=0),
    ],
    "setitem": lambda p, x, t: [
        setitem(p, x, (slice(None), 1), 7.0),
        setitem(p, x, t([2, 0]), x[:2]),
        setitem(p, x, x > 1, 0.0),
    ],
}
# Paddle differentiates few of these twice. The op table checks the rest by finite differences.
SECOND_ORDER = {
    "repeat_interleave": lambda p, x, t: p.repeat_interleave(x, 2, 0),
    "stacking": lambda p, x, t: p.moveaxis(p.dstack([x, x * x]), 0, 2),
}


def setitem(framework, x, index, value):
    """Paddle's writes over its argument, so it gets a copy."""
    return (indexing if framework is oarlock else framework.static).setitem(x * 1, index, value)


@pytest.fixture
def executor():
    return oarlock.static.Executor(oarlock.CPUPlace())


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_values_and_gradients(executor, name):
    def script(p, tensor):
        x = tensor(MATRIX)
        results = DIFFERENTIABLE[name](p, x, tensor)
        loss = p.add_n([(each * each + each).sum().astype("float32") for each in results])
        return [*results, *p.static.gradients(loss, x)]

    assert_same(executor, script, atol=1e-5)


@pytest.mark.parametrize("name", VALUES)
def test_values(executor, name):
    assert_same(executor, lambda p, tensor: VALUES[name](p, tensor(TIES), tensor))


@pytest.mark.parametrize("name", SECOND_ORDER)
def test_second_order_gradients(executor, name):
    def script(p, tensor):
        x = tensor(MATRIX)
        result = SECOND_ORDER[name](p, x, tensor)
        (first,) = p.static.gradients(result * result * result, x)
        return [first, *p.static.gradients(first * first, x)]

    assert_same(executor, script, atol=1e-5)
