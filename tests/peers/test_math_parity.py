"""Mathematical functions, reductions, products, creation and random draws, against Paddle 3.3."""

import itertools
import operator

import numpy as np
import pytest

import oarlock
import oarlock.linalg
from support.parity import assert_same, paddle, run

RANDOM = np.random.default_rng(0)
MATRIX, OTHER = RANDOM.uniform(-0.9, 0.9, (2, 3, 4)).astype(np.float32)
BATCH = RANDOM.normal(size=(2, 3, 3)).astype(np.float32)
ODD = np.float32([np.nan, np.inf, -np.inf, -0.0, 0, 1, -2.5, 2.5])


def with_gradients(function, *arrays, order=1):
    """Every result, then the gradients of a sum to which each result adds a term."""

    def script(p, tensor):
        inputs = [tensor(each) for each in arrays]
        fetches = results = function(p, *inputs)
        for _ in range(order):
            total = sum((each * each + each).sum() for each in results)
            results = p.static.gradients(total, inputs)
            fetches = [*fetches, *results]
        return fetches

    return script


def each(p, names, *arguments):
    return [getattr(p, name)(*arguments) for name in names.split()]


ON_MATRICES = {
    "trigonometry": lambda p, x, y: [
        *each(p, "asin acos atan sinh cosh asinh atanh deg2rad sinc", x),
        *(p.acosh(y + 2), p.rad2deg(y) / 50, p.atan2(x, y), p.stanh(x), p.stanh(y, 2.0, 0.5)),
    ],
    "pieces": lambda p, x, y: [
        *each(p, "trunc frac sgn negative positive clone", x * 5),
        *each(p, "fmax fmin copysign heaviside hypot logaddexp mul div sub true_divide", x, y),
        *(
            p.lerp(x, y, 0.25),
            p.lerp(x, y[0], y.detach()),
            p.logit(x / 2 + 0.5),
            p.logit(y, 0.1),
            p.clamp(x, 0),
        ),
    ],
    "gamma": lambda p, x, y: [p.lgamma(x * 4), p.gammaln(y + 9), p.digamma(y * 4)],
    "differences": lambda p, x, y: [p.diff(x), p.diff(x, 2, 0, y[:1], y)],
    "extremes": lambda p, x, y: [
        *(p.amax((x * 2).round() + x - x.detach(), 1), p.amin(y, [0, 1], True)),
        *(p.logsumexp(x), p.logsumexp(y, -1, True)),
    ],
    "spread": lambda p, x, y: [p.var(x), p.var(x, 0, False, True), p.var(y, 1, correction=2), p.std(y, 1)],
    "vector norms": lambda p, x, y: [
        *(p.norm(x), p.norm(x, "fro", 1), p.norm(x, 1, [0], True), p.norm(x, 3, 1), p.norm(y, np.inf, 0)),
        *(p.linalg.vector_norm(y, -1.5, [0, 1]), p.dist(x, y[0]), p.dist(x, y, 1)),
    ],
    "matrix norms": lambda p, x, y: [
        *(p.linalg.norm(x, "fro", [0, 1], True), p.norm(x, 1, [1, 0])),
        *(p.linalg.matrix_norm(y), p.linalg.matrix_norm(y, -np.inf)),
    ],
    "vector products": lambda p, x, y: [
        *(p.dot(x, y), p.dot(x[0], y[0]), p.mv(x, y[0]), p.outer(x, y[0]), p.inner(x, y)),
        *(p.vecdot(x, y, 0), p.linalg.vecdot(x, y), p.cross(x, y), p.linalg.cross(x[:, 1:], y[:, :3], -1)),
    ],
    "matrix products": lambda p, x, y: [
        *(p.addmm(y[:1, :3], x, y.T, 0.5, 2.0), p.baddbmm(y[None, :, :3], x[None], y.T[None], 2.0)),
        *(p.kron(x, y[0]), p.linalg.multi_dot([x[0], y.T, x, y.T]), p.cdist(x, y), p.cdist(x, y, 1.0)),
        p.linalg.matrix_power(p.linalg.matmul(x, y, False, True), 3),
    ],
    "diagonals": lambda p, x, y: [
        *(p.trace(x, 1), p.diag(x, -1), p.diag(y[0], 1, 9), p.diagflat(y[:2, :1], -1)),
        *p.meshgrid(x[0], y[:, 0]),
    ],
    "tensordot": lambda p, x, y: [
        *(p.tensordot(x, y), p.tensordot(x, y.T, 1), p.tensordot(x[0], y[0], 0), p.tensordot(x, y, [0])),
        *(p.tensordot(x, y.T, [[1, 0], [0, 1]]), p.tensordot(x, y, [[0, 1], [0]]), p.tensordot(x, y[:1], 1)),
    ],
}


@pytest.mark.parametrize("name", ON_MATRICES)
def test_values_and_gradients(executor, name):
    assert_same(executor, with_gradients(ON_MATRICES[name], MATRIX, OTHER), atol=2e-5)


def test_second_order_gradients(executor):
    def function(p, x, y):
        return [p.deg2rad(x), p.inner(x, y), p.vecdot(x, y)]

    assert_same(executor, with_gradients(function, MATRIX, OTHER, order=2), rtol=1e-4, atol=1e-4)


def test_einsum(executor):
    def function(p, x, y):
        return [
            *(p.einsum("bij,jk->bik", x, y), p.einsum("...ij,jK", x, y), p.einsum("bii->b", x)),
            *(p.einsum("bij,jk,ik->b", x, y, y), p.einsum("i->ii", y[0]), p.einsum("bij,ik->bjk", x, y)),
        ]

    assert_same(executor, with_gradients(function, BATCH, MATRIX), atol=2e-5)


def test_special_values(executor):
    def script(p, tensor):
        x, y, gaps = tensor(ODD), tensor(ODD[::-1]), tensor(np.where(MATRIX > 0, MATRIX, np.nan))
        results = [p.fmax(x, y), p.fmin(x, x), p.nan_to_num(x, 1.0, 2.0), p.nansum(gaps, 0), p.nanmean(gaps)]
        return [
            *results,
            *p.static.gradients(results, [x, gaps]),
            *each(p, "signbit isposinf isneginf nan_to_num count_nonzero is_empty rank", x),
            *each(p, "eq ne lt le gt ge less greater equal_all allclose", x, y),
            *(p.isclose(x, x), p.isclose(x, x * 1.01, 0.1, 0.0, True), p.equal_all(y[:2], y[:3])),
        ]

    assert_same(executor, script)


def test_integers(executor):
    def script(p, tensor):
        x, y = tensor([8, -8, 3, -1], "int32"), tensor([2, 2, 40, -1], "int32")
        return [
            *each(p, "bitwise_left_shift bitwise_right_shift atan2 copysign fmax dot kron", x, y),
            *each(p, "bitwise_invert sinh trunc frac deg2rad signbit nansum logsumexp", x),
            *(p.bitwise_right_shift(x, y, False), p.trace(x.reshape([2, 2])), p.diff(x > 0)),
            *p.where(x.reshape([2, 2]) > 0),
            p.multiplex([tensor(MATRIX), tensor(OTHER)], tensor([[1], [0], [1]], "int32")),
            *(p.increment(p.full([1], 3, "int64"), 2.7), p.increment(p.zeros([]))),
        ]

    assert_same(executor, script)


def test_creation(executor):
    def script(p, tensor):
        low, count = tensor(0.5, "float32"), tensor(4, "int32")
        return [
            *(
                p.eye(2),
                p.eye(2, 3, "int32"),
                p.linspace(0, 1, 7),
                p.linspace(1, 2, 1),
                p.linspace(low, 3, count),
            ),
            *(p.linspace(-5, 5, 4, "int64"), p.linspace(0.9, 4.9, 4, "int32"), p.logspace(0, 2, 7)),
            *(p.logspace(0, 3, 4, 2, "float64"), *p.meshgrid([p.arange(2), p.arange(3)], indexing="xy")),
        ]

    assert_same(executor, script)


def test_shapes_and_dtypes_of_what_has_no_fixed_values():
    def script(p, tensor):
        x = tensor(np.abs(MATRIX), "float64")
        return [
            *(p.empty([2, 3]), p.empty_like(x), p.standard_normal([2]), p.rand_like(x), p.randn_like(x)),
            *(p.randint(3), p.randint(0, 3, [2], "int32"), p.randint_like(x, 5), p.randperm(3, "float32")),
            *(p.bernoulli(x), p.bernoulli(x, 0.5), p.normal(x, 1.0), p.normal(0.0, x)),
            *(p.multinomial(x), p.multinomial(x[0], 2), p.multinomial(x, 5, True)),
        ]

    ours = run(oarlock, oarlock.static.Executor(oarlock.CPUPlace(), mode="reference"), script)
    theirs = run(paddle, paddle.static.Executor(paddle.CPUPlace()), script)
    assert [(each.shape, each.dtype) for each in ours] == [(each.shape, each.dtype) for each in theirs]


def test_answers_given_while_building():
    def answers(p):
        with p.static.program_guard(p.static.Program(), p.static.Program()):
            tensors = [p.ones([2], dtype) for dtype in ("float16", "int32", "bool")]
            kinds = [each(p, "is_tensor is_floating_point is_integer", tensor) for tensor in tensors]
        floats, integers = p.finfo("float32"), p.iinfo(p.int8)
        return [
            *(
                kinds,
                p.is_tensor(MATRIX),
                p.broadcast_shape([-1, 1, 3], [2, -1]),
                p.broadcast_shapes([2, 1], [3], []),
            ),
            *(
                floats.min,
                floats.max,
                floats.eps,
                floats.tiny,
                floats.bits,
                floats.dtype,
                p.finfo("bfloat16").max,
            ),
            *(integers.min, integers.max, integers.bits, integers.dtype),
        ]

    assert answers(oarlock) == answers(paddle)


FLOATS = [(dtype, shape) for dtype in ("float16", "bfloat16", "float32", "float64") for shape in ((3,), ())]
INTEGERS = [(dtype, shape) for dtype in ("int32", "int64") for shape in ((3,), ())]


def result_dtype(p, function, pair):
    with p.static.program_guard(p.static.Program(), p.static.Program()):
        x, y = (
            p.static.data(name, operand[1], operand[0]) if isinstance(operand, tuple) else operand
            for name, operand in zip("xy", pair, strict=True)
        )
        return str(function(x, y).dtype).split(".")[-1].lower()


def assert_same_dtypes(ours, theirs, pairs):
    """Except where Paddle has no CPU kernel for a 16-bit float."""
    expected = {}
    for pair in pairs:
        try:
            expected[pair] = result_dtype(paddle, theirs, pair)
        except TypeError:
            assert "float16" in str(pair)
    assert {pair: result_dtype(oarlock, ours, pair) for pair in expected} == expected


@pytest.mark.parametrize(
    "name",
    [
        *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow", "less_than"),
        *("maximum", "minimum", "fmax", "fmin", "atan2", "copysign"),
    ],
)
def test_promotion_between_floats(name):
    assert_same_dtypes(getattr(oarlock, name), getattr(paddle, name), itertools.product(FLOATS, FLOATS))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt"])
def test_promotion_of_operators_with_numbers(name):
    pairs, function = list(itertools.product(FLOATS + INTEGERS, [2, 2.5])), getattr(operator, name)
    assert_same_dtypes(function, function, pairs + [pair[::-1] for pair in pairs])
