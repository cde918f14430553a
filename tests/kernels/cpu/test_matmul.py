"""The matrix product: transposes, batches, edge tiles, depths, strided operands and epilogues."""

import itertools

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.nn import functional
from support.op_table import matmul, sigmoid

TRANSPOSES = list(itertools.product([False, True], repeat=2))


def whole_numbers(shape, dtype, seed):
    """Their products and sums involve no rounding, so any order of addition gives the exact result."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def check(executor, call, reference, shape_sets, dtype="float32", *, known=False, tolerance=0):
    """Runs one program on each set of shapes, or with `known` sizes, one program for each."""
    program = None
    for shapes in shape_sets:
        if known or program is None:
            with static.program_guard(program := static.Program()):
                declared = [list(shape) if known else [None] * len(shape) for shape in shapes]
                result = call(*(static.data(f"x{index}", each, dtype) for index, each in enumerate(declared)))
        arrays = [whole_numbers(shape, dtype, seed) for seed, shape in enumerate(shapes)]
        (value,) = executor.run(program, {f"x{index}": each for index, each in enumerate(arrays)}, [result])
        expected = reference(*(each.astype(np.float64) for each in arrays))
        assert (value.dtype, value.shape) == (dtype, expected.shape), shapes
        np.testing.assert_allclose(value, expected, rtol=tolerance, atol=tolerance, err_msg=str(shapes))


def check_products(executor, sizes, transposes, dtype="float32", batches=((), ()), known=False):
    """`sizes` holds (rows, depth, columns)."""
    x_order, y_order = (-1 if transposed else 1 for transposed in transposes)
    shape_sets = [
        ((*batches[0], *(rows, depth)[::x_order]), (*batches[1], *(depth, columns)[::y_order]))
        for rows, depth, columns in sizes
    ]
    check(
        executor,
        lambda x, y: oarlock.matmul(x, y, *transposes),
        lambda x, y: matmul(x, y, *transposes),
        shape_sets,
        dtype,
        known=known,
    )


def edge_tiles(executor):
    rows = (*range(1, 10), 12, 13, 15, 17)
    columns = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 47, 48, 49, 63, 64, 65, 129)
    for dtype in ("float32", "float64"):
        check_products(executor, itertools.product(rows, [5], columns), (False, False), dtype)


def transposes(executor):
    sizes = [(1, 1, 1), (5, 3, 7), (16, 16, 16), (13, 17, 65), (67, 33, 10), (1, 70, 70), (70, 70, 1)]
    for pair, dtype in itertools.product(TRANSPOSES, ("float32", "float64")):
        check_products(executor, sizes, pair, dtype)


def known_sizes(executor):
    for pair in TRANSPOSES:
        check_products(executor, [(13, 17, 65), (33, 1, 10)], pair, known=True)


def known_widths(executor):
    """A known width chooses the tile."""
    for dtype, columns in itertools.product(("float32", "float64"), (9, 12, 21, 24, 32, 48, 70, 93)):
        check_products(executor, [(35, 37, columns)], TRANSPOSES[columns % 4], dtype, known=True)


def depths(executor):
    sizes = [(7, depth, 19) for depth in (1, 2, 255, 256, 257, 513, 1031, 4099)]
    for pair in TRANSPOSES:
        check_products(executor, sizes, pair)


def empty_sizes(executor):
    # The first product leaves numbers behind, which one of depth 0 must replace with zeros.
    sizes = [(5, 3, 17), (5, 0, 17), (0, 3, 17), (5, 3, 0), (0, 0, 0)]
    for pair in TRANSPOSES:
        check_products(executor, sizes, pair)
    check_products(executor, [(5, 0, 17)], (False, False), known=True)
    check_products(executor, [(2, 3, 4)], (False, False), batches=((0,), (0,)))


def large_enough_for_threads(executor):
    for pair in TRANSPOSES:
        check_products(executor, [(203, 301, 259), (263, 401, 701), (3, 600, 1100), (1100, 600, 3)], pair)
    check_products(executor, [(37, 65, 70)], (False, True), batches=((3, 11), (3, 11)))


def transposed_rows_across_blocks(executor):
    """Several blocks of columns and of depth share the packed rows, unless there are too many of those."""
    for dtype in ("float32", "float64"):
        check_products(executor, [(101, 515, 777), (261, 389, 1403)], (True, False), dtype)
    check_products(executor, [(3001, 511, 250)], (True, True))
    check_products(executor, [(13, 515, 300)], (True, False), batches=((3,), (3,)))

    def layer(x, y, bias):
        return abs(x.T @ y + bias)

    check(executor, layer, layer, [((515, 53), (515, 777), (777,)), ((128, 70), (128, 133), (133,))])


def batches(executor):
    pairs = [((3,), (3,)), ((3,), ()), ((), (3,)), ((1,), (3,)), ((2, 1), (3,)), ((2, 1, 2), (1, 3, 2))]
    for pair, batch in itertools.product(TRANSPOSES, pairs):
        check_products(executor, [(5, 7, 17), (4, 4, 4)], pair, batches=batch)


def vectors(executor):
    shape_sets = [
        [((67,), (67,)), ((1,), (1,)), ((0,), (0,)), ((2053,), (2053,))],
        [((67,), (67, 33)), ((4,), (4, 4))],
        [((33, 67), (67,)), ((4, 4), (4,))],
        [((5,), (2, 3, 5, 17))],
        [((2, 3, 17, 5), (5,))],
    ]
    for each in shape_sets:
        check(executor, oarlock.matmul, np.matmul, each)


def few_rows(executor):
    """The widths and depths cross the edges of vectors, of tiles and of blocks."""
    sides = [(1, 1), (7, 41), (90, 3), (8, 64), (17, 67), (0, 5), (4100, 19), (19, 6200), (600, 333)]
    sizes = [(rows, *each) for rows in (1, 2, 3, 5, 7) for each in sides]
    for pair, dtype in itertools.product(TRANSPOSES, ("float32", "float64")):
        check_products(executor, sizes, pair, dtype)
    for pair in TRANSPOSES:
        check_products(executor, [(333, 600, 1), (5, 0, 1)], pair, known=True)
        check_products(executor, [(2, 300, 190)], pair, batches=((2, 3), (2, 3)))
    for batches in (((3,), ()), ((), (3,)), ((2, 1), (3,)), ((3,), (2, 3))):
        for pair in TRANSPOSES[::3]:
            check_products(executor, [(37, 20, 1)], pair, batches=batches, known=True)


def few_rows_times_weights(executor):
    """The weights are prepacked, in panels whose width follows from theirs."""
    for depth, columns in ((90, 3), (33, 24), (70, 48), (1031, 333), (9, 6200)):
        values = whole_numbers((depth, columns), "float32", 1)

        def layer(x, values=values):
            return abs(x @ (values if isinstance(x, np.ndarray) else oarlock.to_tensor(values)) - 1)

        check(executor, layer, layer, [[(*rows, depth)] for rows in ((1, 1), (2, 1), (1, 3), (2, 2), (1, 1))])


def integers(executor):
    for dtype in ("int32", "int64"):
        check_products(executor, [(5, 7, 17), (9, 300, 65), (2, 0, 2)], (False, True), dtype)


def strided_operands(executor):
    formulas = [
        lambda x, y: x.T @ y.T,
        lambda x, y: x[1:, 2:] @ y[:-2, 3:],
        lambda x, y: x[::2, ::3] @ y[::3, ::2],
        lambda x, y: x[::-1, ::-1] @ y[::-1, ::-1],
        lambda x, y: x[:, 1] @ y[::-1],
        lambda x, y: x @ x.T,
        lambda x, y: (x + 1) @ (y * 2).T @ x,
        lambda x, y: (x @ y).T[1:],
    ]
    for formula in formulas:
        check(executor, formula, formula, [((37, 37), (37, 37)), ((6, 6), (6, 6))])
    check(
        executor,
        lambda x, y: oarlock.expand(x, [5, 7]) @ oarlock.expand(y, [7, 19]),
        lambda x, y: np.broadcast_to(x, (5, 7)) @ np.broadcast_to(y, (7, 19)),
        [((5, 1), (1, 19)), ((1, 7), (7, 1))],
    )

    def attention_scores(queries, keys):
        return queries.transpose([0, 2, 1, 3]) @ keys.transpose([0, 2, 3, 1])

    check(executor, attention_scores, attention_scores, [((2, 9, 3, 8), (2, 17, 3, 8))])


def bias_and_activation(executor):
    # The epilogue must apply once, after the last block of a deep product, and also at depth 0.
    sizes = [(5, 7, 17), (16, 16, 16), (9, 1031, 65), (3, 0, 5), (1, 3, 1), (203, 130, 259)]
    shape_sets = [((rows, depth), (depth, columns), (columns,)) for rows, depth, columns in sizes]
    activations = [
        (lambda x: x, lambda x: x),
        (functional.relu, lambda x: np.maximum(x, 0)),
        (oarlock.tanh, np.tanh),
        (functional.sigmoid, sigmoid),
    ]
    for (ours, theirs), dtype in itertools.product(activations, ("float32", "float64")):
        check(
            executor,
            lambda x, y, bias, activation=ours: activation(x @ y + bias),
            lambda x, y, bias, activation=theirs: activation(x @ y + bias),
            shape_sets,
            dtype,
            tolerance=8 * np.finfo(dtype).eps,
        )


def other_epilogues(executor):
    def affine(x, y, other):
        return other - (x @ y) * 0.5

    for other in ((17, 1), (1, 17), (17, 17), (), (2, 17, 17)):
        check(executor, affine, affine, [((17, 5), (5, 17), other)], known=True)
    for other in ((17,), (3, 1, 1), (17, 1), (3, 17, 17)):
        check(executor, affine, affine, [((3, 17, 5), (5, 17), other), ((3, 17, 5), (5, 1), other)])

    def transposed(x, y, other):
        return (x @ y) * other.T + (x @ y).T

    check(executor, transposed, transposed, [((17, 5), (5, 17), (17, 17))], known=True)


def nan_and_infinity(executor):
    """Each stays in its own row or column: the padding of an edge tile must not spread it."""
    x, y = whole_numbers((7, 5), "float32", 0), whole_numbers((5, 19), "float32", 1)
    x[6, 4], x[2, 0], y[4, 18] = np.inf, np.nan, -np.inf
    product = static.data("x", [None, None]) @ static.data("y", [None, None])
    with np.errstate(invalid="ignore"):
        expected = (x[:, :, None] * y).sum(axis=1)
    for fetch, value in ((product, expected), (functional.relu(product), np.maximum(expected, 0))):
        np.testing.assert_array_equal(executor.run(feed={"x": x, "y": y}, fetch_list=[fetch])[0], value)


def full_precision(executor):
    """Whole numbers would hide operands rounded to fewer bits, as a GPU's TF32 does."""
    generator = np.random.default_rng(0)
    for dtype in ("float32", "float64"):
        x, y = (generator.standard_normal(shape).astype(dtype) for shape in ((64, 1024), (1024, 96)))
        with static.program_guard(program := static.Program()):
            product = static.data("x", [None, 1024], dtype) @ static.data("y", [1024, 96], dtype)
        (result,) = executor.run(program, {"x": x, "y": y}, [product])
        error = np.abs(result - x.astype(np.float64) @ y) / (np.abs(x) @ np.abs(y))
        assert error.max() < 8 * np.finfo(dtype).eps


each_scenario = pytest.mark.parametrize(
    "scenario",
    [
        edge_tiles,
        transposes,
        known_sizes,
        known_widths,
        depths,
        empty_sizes,
        large_enough_for_threads,
        transposed_rows_across_blocks,
        batches,
        vectors,
        few_rows,
        few_rows_times_weights,
        integers,
        strided_operands,
        bias_and_activation,
        other_epilogues,
        nan_and_infinity,
        full_precision,
    ],
)


@pytest.mark.rotated
@pytest.mark.cuda_offline
@pytest.mark.soak
@each_scenario
def test_matmul(executor, scenario):
    scenario(executor)


@each_scenario
@pytest.mark.arm(cases=6)
def test_matmul_on_each_cpu_target(cpu_target, scenario):
    scenario(static.Executor(oarlock.CPUPlace()))


def test_every_stage_of_an_epilogue_can_be_fetched(executor):
    x, y, bias = (whole_numbers(shape, "float32", 0) for shape in ((5, 7), (7, 17), (17,)))
    product = static.data("x", [None, 7]) @ static.data("y", [7, 17])
    biased = product + static.data("bias", [17])
    fetches = [product, biased, functional.relu(biased)]
    results = executor.run(feed={"x": x, "y": y, "bias": bias}, fetch_list=fetches)
    np.testing.assert_array_equal(results, [x @ y, x @ y + bias, np.maximum(x @ y + bias, 0)])


def test_a_weight_that_is_written_is_read_afresh(executor):
    weight = static.create_parameter([7, 17], "float32")
    product = static.data("x", [None, 7]) @ weight
    executor.run(static.default_startup_program())
    x = whole_numbers((5, 7), "float32", 0)
    for seed in (1, 2):
        values = whole_numbers((7, 17), "float32", seed)
        static.global_scope().find_var(weight.name).get_tensor().set(values, executor.place)
        np.testing.assert_array_equal(executor.run(feed={"x": x}, fetch_list=[product])[0], x @ values)
