"""The op table, crossed with places, modes, dtypes and CPU targets."""

import functools

import numpy as np
import pytest

import oarlock
from oarlock.graph.definition import DEFINITIONS
from oarlock.kernels.cpu.codegen.target import current_target
from support.op_table import ROWS, build, gradient_cases, objective, programs, sampled, weights
from support.op_table.checks import check_meta, check_values, each_row, each_row_and_dtype, run
from support.rotation import has_kernels_of_its_own

# Ops that no single call makes, and that the tests of transforms, control flow, optimizers, tensor
# kinds and distributed training cover.
TESTED_ELSEWHERE = {
    "add_rows",
    "all_gather",
    "all_gather_rows",
    "all_reduce",
    "all_reduce_start",
    "all_reduce_wait",
    "broadcast",
    "compare_weights",
    "get_tensor_from_selected_rows",
    "lod_like",
    "lod_part",
    "merge_selected_rows",
    "sequence_argmax",
    "sequence_pool",
    "take_rows",
    "to_dense",
    "unique_rows",
    "memcpy",
    "transfer_layout",
    "cond",
    "switch",
    "sgd",
    "momentum",
    "adam",
    "adamw",
    "adagrad",
    "adadelta",
    "adamax",
    "rmsprop",
    "lamb",
    "group_rows",
    "put_rows",
    "merged_values",
    "with_values",
    "drop_rows",
    "while",
    "scan",
    "print",
    "py_func",
}


def needs_samples(row, dtype):
    """Samples are too small to tell a wide unsigned type from a signed one. Special values do."""
    return dtype not in ("uint16", "uint32", "uint64") or not row.specials(dtype)


def has_no_other_test(row, dtype, **crossing):
    """Special values check an op in every dtype that has them, and the first dtype has the most cases."""
    return has_kernels_of_its_own(**crossing) and (dtype == row.dtypes[0] or not row.specials(dtype))


def checks_the_formula(place, mode, **_):
    """Reference mode checks each gradient in float64. Each is compiled in float32, with unknown sizes."""
    return mode == "reference" and has_kernels_of_its_own(place, mode)


@pytest.mark.rotated
@pytest.mark.cuda_offline
@pytest.mark.soak
@each_row()
@pytest.mark.arm(cases=200)
def test_values_with_known_sizes(executor, row):
    check_values(executor, row, row.cases, row.dtypes[0], unknown_sizes=False)


@pytest.mark.rotated(always=has_no_other_test)
@pytest.mark.soak
@each_row_and_dtype(needs_samples)
@pytest.mark.arm(cases=60)
def test_values_with_unknown_sizes(executor, row, dtype):
    check_values(executor, row, row.cases_for(dtype), dtype, unknown_sizes=True)


@pytest.mark.rotated
@each_row_and_dtype(lambda row, dtype: row.specials(dtype))
@pytest.mark.arm(cases=120)
def test_special_values(executor, row, dtype):
    check_values(executor, row, row.specials(dtype), dtype, unknown_sizes=True, special=True)


def needs_its_target(cpu_target, row, dtype):
    """The tests above run on the current target."""
    return dtype == row.dtypes[0] and cpu_target != current_target().name


@pytest.mark.rotated(always=needs_its_target)
@each_row_and_dtype(lambda row, dtype: dtype in (row.dtypes[0], "float64", "float16", "int64", "int8"))
def test_values_on_each_cpu_target(cpu_target, row, dtype):
    executor = oarlock.static.Executor(oarlock.CPUPlace())
    cases = row.cases if dtype == row.dtypes[0] else row.cases[:1]
    check_values(executor, row, cases, dtype, unknown_sizes=True)
    if specials := row.specials(dtype):
        check_values(executor, row, specials, dtype, unknown_sizes=True, special=True)


@functools.cache
def finite_differences(row, case, order):
    """What `build` computes for that order, from the NumPy reference alone, by central differences."""
    inputs, positions = row.samples(case, "float64"), sampled(case)
    factors = weights([each.shape for each in row.expected(case, inputs)], 0)
    step = 1e-6 if order == 1 else 1e-4

    def gradient(point, position):
        moved = [each.copy() for each in point]
        slopes = np.zeros(point[position].shape)
        for index in np.ndindex(slopes.shape):
            for sign in (1, -1):
                moved[position][index] = point[position][index] + sign * step
                slopes[index] += sign * objective(row.expected(case, moved), factors, squared=order == 2)
            moved[position][index] = point[position][index]
        return slopes / (2 * step)

    if order == 1:
        return [gradient(inputs, position) for position in positions]
    directions = dict(zip(positions, weights([inputs[each].shape for each in positions], 1), strict=True))
    ahead, behind = (
        [
            np.asarray(each + sign * step * directions[index]) if index in directions else each
            for index, each in enumerate(inputs)
        ]
        for sign in (1, -1)
    )
    return [(gradient(ahead, position) - gradient(behind, position)) / (2 * step) for position in positions]


def check_gradients(executor, row, cases, dtype, *, unknown_sizes, order):
    built = build(row, cases, dtype, unknown_sizes=unknown_sizes, order=order)
    tolerance = 1e-6 if (dtype, order) == ("float64", 1) else 2e-5
    for case, results in zip(cases, run(executor, built), strict=True):
        label = f"{row.name} {dtype} {case}"
        for (variable, value), expected in zip(results, finite_differences(row, case, order), strict=True):
            check_meta(variable, value, dtype, expected.shape, not unknown_sizes and not row.fed_shape, label)
            scale = np.abs(expected).max(initial=1)
            np.testing.assert_allclose(value, expected, rtol=0, atol=tolerance * scale, err_msg=label)


@pytest.mark.rotated(always=checks_the_formula)
@each_row(lambda row: row.order >= 1)
def test_gradients_with_known_sizes(executor, row):
    check_gradients(executor, row, gradient_cases(row), "float64", unknown_sizes=False, order=1)


@pytest.mark.rotated(always=lambda place, mode, **_: mode == "compiled" and has_kernels_of_its_own(place))
@pytest.mark.cuda_offline
@pytest.mark.soak
@each_row(lambda row: row.order >= 1)
@pytest.mark.arm(cases=14)
def test_gradients_with_unknown_sizes(executor, row):
    check_gradients(executor, row, gradient_cases(row), "float32", unknown_sizes=True, order=1)


@pytest.mark.rotated(always=checks_the_formula)
@each_row(lambda row: row.order >= 2)
def test_second_order_gradients(executor, row):
    check_gradients(executor, row, gradient_cases(row)[:3], "float64", unknown_sizes=True, order=2)


@pytest.mark.rotated
@pytest.mark.parametrize("unknown_sizes", [False, True], ids=["known", "unknown"])
@pytest.mark.parametrize(
    ("row", "bad"),
    [pytest.param(row, bad, id=f"{row.name}-{number}") for row in ROWS for number, bad in enumerate(row.bad)],
)
def test_bad_inputs(executor, row, bad, unknown_sizes):
    """A mistake gets one message, whether it shows as the program is built or as it runs."""
    with pytest.raises(bad.error, match=bad.message):
        run(executor, build(row, [bad.case], bad.dtype, unknown_sizes=unknown_sizes))


def test_the_table_exercises_every_op():
    used = {op.type for row in ROWS for built in programs(row) for op in built.program.global_block().ops}
    # Tests may define ops of their own.
    built_in = {name for name, each in DEFINITIONS.items() if type(each).__module__.startswith("oarlock.")}
    assert built_in - used == TESTED_ELSEWHERE
