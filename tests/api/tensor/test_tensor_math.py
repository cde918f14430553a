"""What parity with Paddle cannot show of the mathematical functions: unknown sizes, limits, draws, errors."""

import math

import numpy as np
import pytest

import oarlock
from oarlock import linalg, static

INF, NAN = math.inf, math.nan
RANDOM = np.random.default_rng(0)


def evaluate(executor, function, *arrays, known=False):
    """The results of `function` on the arrays, whose sizes are declared None unless `known`."""
    with static.program_guard(static.Program()):
        feed = {f"input{number}": np.asarray(array) for number, array in enumerate(arrays)}
        inputs = [
            static.data(name, array.shape if known else [None] * array.ndim, array.dtype)
            for name, array in feed.items()
        ]
        for each in inputs:
            each.stop_gradient = False
        return executor.run(feed=feed, fetch_list=function(*inputs))


def assert_all_close(results, expected, rtol=1e-12, atol=1e-12):
    for result, values in zip(results, expected, strict=True):
        assert result.shape == np.shape(values)
        np.testing.assert_allclose(result, values, rtol=rtol, atol=atol)


def slope(result, x):
    return static.gradients(result, x)[0]


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqhd,bkhd->bhqk", [(2, 3, 2, 4), (2, 5, 2, 4)]),
        ("abij,jicd->dabc", [(2, 3, 2, 4), (4, 2, 3, 2)]),
        ("abi,icd->abcd", [(0, 0, 2), (2, 5, 1)]),
        ("...ij,...jk", [(2, 1, 3, 1), (2, 4, 3)]),
        ("ij,jk,kl,->li", [(2, 3), (3, 4), (4, 2), ()]),
        ("iji,j->i", [(3, 2, 3), (2,)]),
    ],
)
def test_einsum_with_unknown_sizes(executor, equation, shapes):
    arrays = [RANDOM.normal(size=shape) for shape in shapes]
    expected = np.einsum(equation, *arrays)

    def function(*operands):
        result = oarlock.einsum(equation, *operands)
        return [result, (slope(result, operands[0]) * operands[0]).sum()]

    # The result is linear in each operand.
    assert_all_close(evaluate(executor, function, *arrays), [expected, expected.sum()])


def test_einsum_does_not_mistake_sizes_whose_product_fits(executor):
    with pytest.raises(ValueError, match="cannot broadcast"):
        evaluate(
            executor, lambda x, y: [oarlock.einsum("aij,ijb", x, y)], np.ones((2, 2, 3)), np.ones((3, 2, 2))
        )


@pytest.mark.parametrize(
    "chain", [lambda *each: oarlock.einsum("ij,jk,kl", *each), lambda *each: linalg.multi_dot(each)]
)
def test_a_chain_is_multiplied_in_the_cheap_order(chain):
    chain(oarlock.ones([50, 2]), oarlock.ones([2, 50]), oarlock.ones([50, 3]))
    ops = static.default_main_program().global_block().ops
    assert [op.outputs[0].shape for op in ops if op.type == "matmul"] == [[2, 3], [50, 3]]


@pytest.mark.parametrize("rows", [3, 0])
def test_products_and_matrices_with_unknown_sizes(executor, rows):
    def function(x, y):
        return [
            *(oarlock.kron(x, y), oarlock.inner(x, y), oarlock.cross(x, x * x, 1), oarlock.cdist(x, y)),
            *(
                oarlock.diag(x[:, 0], -1),
                oarlock.eye(oarlock.shape(x)[0], 2),
                *oarlock.meshgrid(x[:, 0], x.sum(0)),
            ),
        ]

    x, y = RANDOM.normal(size=(rows, 3)), RANDOM.normal(size=(2, 2, 3))
    distances = np.linalg.norm(x[:, None] - y[:, None], axis=-1)
    expected = [
        np.kron(x, y),
        np.inner(x, y),
        np.cross(x, x * x),
        distances,
        np.diag(x[:, 0], -1),
        np.eye(rows, 2),
    ]
    assert_all_close(
        evaluate(executor, function, x, y), [*expected, *np.meshgrid(x[:, 0], x.sum(0), indexing="ij")]
    )


def test_equal_all_compares_shapes_as_it_runs(executor):
    x, y = static.data("x", [None, None]), static.data("y", [None, None])
    same, ones = oarlock.equal_all(x, y), np.ones((2, 3), "float32")
    others = (ones, ones * 2, ones.T, ones[:1], ones[:0])
    results = [executor.run(feed={"x": ones, "y": other}, fetch_list=[same])[0] for other in others]
    assert results == [True, False, False, False, False]


def test_gradients_at_the_origin_are_zero(executor):
    def function(x):
        norms = [oarlock.norm(x, p) for p in (2, 3, 0.5, -1)]
        results = [
            *norms,
            oarlock.std(x),
            oarlock.hypot(x, x),
            oarlock.atan2(x, x),
            oarlock.logsumexp(x - INF),
        ]
        return [sum(norms), slope(results, x)]

    assert_all_close(evaluate(executor, function, np.zeros(3)), [0, np.zeros(3)])


def test_large_and_small_values_stay_in_range(executor):
    def function(x, half):
        return [oarlock.norm(x, 2, 1), oarlock.norm(x, 5, 1), oarlock.var(half), oarlock.norm(half)]

    scales, half = np.float32([1e30, 1e-30]), np.float16([0, 200] * 40)
    results = evaluate(executor, function, scales[:, None] * np.float32([3, 4]), half)
    assert_all_close(results[:2], [5 * scales, 1267**0.2 * scales], rtol=1e-6, atol=0)
    assert results[2:] == [np.float16(800_000 / 79), np.float16(1_600_000**0.5)]
    assert results[2].dtype == results[3].dtype == np.float16


def test_infinities(executor):
    def function(x, y):
        total = oarlock.logaddexp(x, y)
        return [total, slope(total, x), oarlock.isclose(x, y), oarlock.nan_to_num(x)]

    x, y, largest = [-INF, INF, 1, -INF], [-INF, INF, -INF, INF], np.finfo("float64").max
    expected = [[-INF, INF, 1, INF], [1, 1, 1, 0], [1, 1, 0, 0], [-largest, largest, 1, -largest]]
    assert_all_close(evaluate(executor, function, x, y), expected)


def test_second_derivatives_where_formulas_change(executor):
    def function(x):
        results = [oarlock.sinc(x), oarlock.logaddexp(x, 0.0), oarlock.lgamma(x + 1)]
        return [slope(slope(result, x), x) for result in results]

    assert_all_close(evaluate(executor, function, 0.0), [-(math.pi**2) / 3, 0.25, math.pi**2 / 6])


def test_digamma(executor):
    at_half = -np.euler_gamma - 2 * math.log(2)
    x = [1, 0.5, -0.5, -0.25, 1e300, INF, 0, -2]
    quarter = -np.euler_gamma + math.pi / 2 - 3 * math.log(2) + 4
    expected = [-np.euler_gamma, at_half, at_half + 2, quarter, math.log(1e300), INF, -INF, NAN]
    assert_all_close(evaluate(executor, lambda x: [x.digamma()], x), [expected], 1e-14, 2e-15)


def test_increment_writes_in_place(executor):
    steps = static.create_global_var([1], 0, "int64", persistable=True)
    assert oarlock.increment(steps, 2) is steps
    executor.run(static.default_startup_program())
    assert [executor.run(fetch_list=[steps])[0].item() for _ in range(3)] == [2, 4, 6]


DRAWS = 4000
WEIGHTS = np.float32([1, 0, 3, 4])


def draws(executor):
    def function(weights):
        return [
            oarlock.randint(-1, 3, [DRAWS]),
            oarlock.randint(-(2**63), 2**62, [DRAWS]),
            oarlock.bernoulli(weights / 4),
            oarlock.multinomial(weights[0], DRAWS, replacement=True),
            oarlock.multinomial(weights, 3),
            oarlock.randperm(DRAWS),
        ]

    oarlock.seed(5)
    return evaluate(executor, function, np.tile(WEIGHTS, (DRAWS, 1)))


def test_draws_have_their_distributions_and_agree_everywhere(executor):
    def assert_shares(values, shares):
        np.testing.assert_allclose(np.bincount(values) / DRAWS, shares, atol=0.03)

    small, large, coins, repeated, distinct, order = results = draws(executor)
    assert_shares(small + 1, [0.25] * 4)
    assert_shares(large // 2**62 + 2, [1 / 3] * 3)
    assert_shares(large % 4, [0.25] * 4)
    np.testing.assert_allclose(coins.mean(0), WEIGHTS / 4, rtol=0.1)
    assert_shares(repeated, WEIGHTS / 8)
    assert 1 not in repeated and (np.sort(distinct) == [0, 2, 3]).all()
    assert_shares(distinct[:, 0], WEIGHTS / 8)
    assert_shares(distinct[:, 1], [3 / 8 / 5 + 1 / 8, 0, 3 / 8 / 7 + 3 / 8, 4 / 8 / 7 + 3 / 8 * 4 / 5])
    assert sorted(order) == list(range(DRAWS)) and abs(np.corrcoef(order, np.arange(DRAWS))[0, 1]) < 0.06
    for result, expected in zip(
        results, draws(static.Executor(oarlock.CPUPlace(), mode="reference")), strict=True
    ):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("function", "values", "message"),
    [
        (oarlock.multinomial, [1, -1.0], "finite and not negative, but number 1 of 2"),
        (oarlock.multinomial, [NAN, 1], "finite and not negative, but number 0 of 2"),
        (oarlock.multinomial, [0, 0.0], "at least 1 of their weights above 0"),
        (lambda x: x.multinomial(2), [0, 1.0], "at least 2 of their weights above 0"),
        (oarlock.bernoulli, [0.5, 1.5], "between 0 and 1, but number 1 of 2"),
    ],
)
def test_bad_probabilities_fail_the_run(executor, function, values, message):
    with pytest.raises(IndexError, match=message):
        evaluate(executor, lambda x: [function(x)], values)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: oarlock.einsum("ij,jk", x), ValueError, "describes 2 operands, but got 1"),
        (lambda x: oarlock.einsum("ij,jk", x, x), ValueError, "j has sizes 2 and 4"),
        (lambda x: oarlock.einsum("ii", x[:1]), ValueError, "i has sizes 1 and 4"),
        (lambda x: oarlock.einsum("ijk", x), ValueError, "does not label the 2 axes"),
        (lambda x: oarlock.einsum("ij->k", x), ValueError, "label k is on no operand"),
        (lambda x: oarlock.einsum("i..j", x), ValueError, "only letters and one ellipsis"),
        (lambda x: oarlock.einsum("iI", x), ValueError, "differ only in case"),
        (lambda x: oarlock.where(x > 0, x), ValueError, "both x and y, or neither"),
        (lambda x: oarlock.einsum(x, x), TypeError, "takes an equation"),
        (lambda x: oarlock.tensordot(x, x, 1), ValueError, r"axes \(1, 0\) has sizes 2 and 4"),
        (lambda x: oarlock.tensordot(x, x, 3), ValueError, "cannot sum over 3 axes"),
        (lambda x: oarlock.tensordot(x, x, [0, 0]), ValueError, "only once"),
        (lambda x: oarlock.dot(x, x[:1]), ValueError, "of the same shape"),
        (lambda x: oarlock.mv(x, x), ValueError, "a matrix and a vector"),
        (lambda x: oarlock.addmm(x, x, x.T), ValueError, "cannot broadcast"),
        (lambda x: oarlock.cross(x, x), ValueError, "an axis of size 3"),
        (lambda x: oarlock.cdist(x, x[:, :1]), ValueError, "equally long"),
        (lambda x: linalg.matrix_power(x, 2), ValueError, "square"),
        (lambda x: linalg.multi_dot([x, x[0], x]), ValueError, "a vector at either end"),
        (lambda x: oarlock.norm(x, axis=[0, 1]), NotImplementedError, "pass p='fro'"),
        (lambda x: oarlock.norm(x, "nuc"), ValueError, "a number or 'fro'"),
        (lambda x: oarlock.var(x.astype("int32")), TypeError, "the input of var"),
        (lambda x: oarlock.var(x, unbiased=True, correction=2), ValueError, "got both"),
        (lambda x: oarlock.increment(x), ValueError, "exactly one element"),
        (lambda x: oarlock.diff(x, 0), ValueError, "n >= 1"),
        (lambda x: oarlock.meshgrid(x), ValueError, "one or more vectors"),
        (lambda x: oarlock.eye(-1), ValueError, "num_rows cannot be negative"),
        (lambda x: oarlock.linspace(0, 1, 2.5), TypeError, "num must be"),
        (lambda x: oarlock.randint(3, 3), ValueError, "low must be below high"),
        (lambda x: oarlock.randint(0, 2**40, dtype="int32"), ValueError, "does not fit"),
        (lambda x: oarlock.multinomial(x, 5), ValueError, "cannot draw 5 different"),
        (lambda x: oarlock.finfo("int32"), ValueError, "use iinfo"),
    ],
)
def test_mistakes_are_refused_while_building(call, error, message):
    with pytest.raises(error, match=message):
        call(static.data("x", [2, 4]))


def test_cdist_by_matmul_keeps_short_distances_far_from_the_origin(executor):
    points = (1000 + np.random.default_rng(0).normal(size=(40, 7))).astype("float32")
    others = np.concatenate([points, points + np.float32(0.01), np.full((1, 7), np.inf, "float32")])
    x, y = (static.data(name, [None, 7], "float32") for name in "xy")
    x.stop_gradient = False
    fetches = [oarlock.cdist(x, y), *static.gradients(oarlock.cdist(x, y[:-1]).sum(), [x])]
    distances, gradient = executor.run(feed={"x": points, "y": others}, fetch_list=fetches)
    differences = points[:, None].astype("float64") - others
    exact = np.linalg.norm(differences, axis=-1)
    np.testing.assert_allclose(distances, exact, rtol=1e-5)
    directions = differences[:, :-1] / np.where(exact == 0, 1, exact)[:, :-1, None]
    np.testing.assert_allclose(gradient, directions.sum(1), atol=1e-4)


@pytest.mark.parametrize("how", ["use_mm_for_euclid_dist_if_necessary", "donot_use_mm_for_euclid_dist"])
def test_cdist_keeps_any_distance(executor, how):
    x, y = static.data("x", [None, None, 2], "float32"), static.data("y", [None, 2], "float32")
    feed = {"x": np.float32([[[2e9, 0]], [[2e9, 100]]]), "y": np.float32([[2e9, 2**-30], [0, 0]])}
    (result,) = executor.run(feed=feed, fetch_list=[oarlock.cdist(x, y, compute_mode=how)])
    assert result.tolist() == [[[2**-30, 2e9]], [[100, 2e9]]]


@pytest.mark.parametrize("width", [1, 5, 83])
def test_rows_are_flipped_rolled_and_padded_as_in_numpy(executor, width):
    rows, x = (
        np.arange(2 * 3 * width, dtype="float32").reshape(2, 3, width),
        static.data("x", [None, 3, width]),
    )
    expected = {oarlock.flip(x, [-1]): rows[..., ::-1]}
    expected |= {oarlock.roll(x, shift, -1): np.roll(rows, shift, -1) for shift in (0, 2, -7)}
    for ours, theirs in (("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")):
        for pads in ([0, 2], [7, 3]):
            expected[oarlock.nn.functional.pad(x, pads, ours)] = np.pad(rows, [(0, 0), (0, 0), pads], theirs)
    results = executor.run(feed={"x": rows}, fetch_list=list(expected))
    for result, wanted in zip(results, expected.values(), strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)
