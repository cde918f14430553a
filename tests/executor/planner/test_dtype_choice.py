"""Under a precision, ops that only move elements do so in the dtype that casts the fewest bytes."""

import itertools
import math
import random

import ml_dtypes
import numpy as np
import pytest

import oarlock
from oarlock import static

VALUES = np.random.default_rng(0).normal(size=(8, 6)).astype("float32")


def casts(*fetches):
    plan = static.plan(static.default_main_program(), "simulated", list(fetches), precision="bfloat16")
    return [each for each in plan.transforms if each.kind == "dtype"]


def cast_names(*fetches):
    return [each.var for each in casts(*fetches)]


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype("float64")


def gram(x):
    return oarlock.matmul(x, x, transpose_x=True)


@pytest.fixture
def x():
    return static.data("x", [None, 6])


def test_a_value_is_cast_where_it_is_smallest(x):
    (cast,) = casts(gram(oarlock.tile(x, [4, 1])))
    assert (cast.var, cast.op) == ("x", "tile") and "fewest bytes" in cast.reason
    (cast,) = casts(gram(part := x[:, :2]))
    assert (cast.var, cast.op, cast.reason) == (part.name, "matmul", "the precision is bfloat16")


def test_one_cast_serves_overlapping_slices(x):
    assert cast_names(gram(x[:, :4]), gram(x[:, 2:])) == ["x"]


@pytest.mark.parametrize("use", [lambda x: x, oarlock.exp, lambda x: x[1:]], ids=["fetch", "exp", "slice"])
def test_what_is_also_used_in_float32_is_not_rounded_early(x, use):
    tiled = oarlock.tile(x, [4, 1])
    assert cast_names(gram(tiled), use(tiled)) == [tiled.name]


def test_a_value_that_is_rounded_to_two_dtypes_is_rounded_early_to_neither(x):
    tiled = oarlock.tile(x, [4, 1])
    with oarlock.amp.auto_cast(dtype="float16"):
        other = tiled @ tiled.T
    assert [(each.var, str(each.target)) for each in casts(other, gram(tiled))] == [
        (tiled.name, "float16"),
        (tiled.name, "bfloat16"),
    ]


def test_arithmetic_stays_in_float32(x):
    spread = x.unsqueeze(0) + x.unsqueeze(1)
    assert cast_names(gram(spread.flatten(0, 1))) == [spread.name]


@pytest.mark.parametrize("is_written", [False, True])
def test_a_fixed_value_is_cast_once_however_little_of_it_is_read(is_written):
    table = static.create_parameter([100, 6], "float32", "table")
    rows = oarlock.gather(table, static.data("ids", [4], "int64"))
    if is_written:
        oarlock.assign(table * 2, table)
    assert cast_names(gram(rows)) == [rows.name if is_written else "table"]


def test_a_gradient_that_reads_only_a_shape_needs_no_cast_back(x):
    x.stop_gradient = False
    doubled = oarlock.concat([x, x]).reshape([-1, 3]).reshape([-1, 4])
    (gradient,) = static.gradients([gram(doubled)], [x])
    assert {str(each.target) for each in casts(gradient)} == {"bfloat16"}
    (value,) = static.Executor("simulated", precision="bfloat16").run(
        feed={"x": VALUES}, fetch_list=[gradient]
    )
    expected = 4 * rounded(VALUES).reshape(-1, 4).sum(1).repeat(4).reshape(8, 6)
    np.testing.assert_allclose(value, expected, atol=1e-5)


# Each has its number of inputs and its NumPy twin. All but "negate" only move elements.
OPS = {
    "negate": (1, lambda x: -x, np.negative),
    "tile": (1, lambda x: oarlock.tile(x, [2, 1]), lambda x: np.tile(x, (2, 1))),
    "crop": (1, lambda x: x[1:], lambda x: x[1:]),
    "thin": (1, lambda x: x[::3], lambda x: x[::3]),
    "concat": (2, lambda *parts: oarlock.concat(parts), lambda *parts: np.concatenate(parts)),
}


def fewest_elements(arrays, steps, multiplied, fetched):
    """Tries every set of moving ops in 16 bits that leaves all that is used in float32 unrounded."""
    for is_reduced in itertools.product(
        *([False] if name == "negate" else [False, True] for name, _ in steps)
    ):
        made, inexact = [False, *is_reduced], [False]
        wanted = {(each, True) for each in multiplied} | {(each, False) for each in fetched}
        for (_, inputs), side in zip(steps, is_reduced, strict=True):
            wanted.update((each, side) for each in inputs)
            inexact.append(side or any(inexact[each] for each in inputs))
        exact = [*fetched, *(inputs[0] for name, inputs in steps if name == "negate")]
        if not any(inexact[each] for each in exact):
            yield sum(arrays[each].size for each, side in wanted if side != made[each])


@pytest.mark.parametrize("seed", range(40))
def test_no_choice_of_dtypes_casts_fewer_bytes(seed):
    generator = random.Random(seed)
    variables, arrays, steps = [static.data("x", VALUES.shape)], [VALUES], []
    while len(steps) < 9:
        count, ours, theirs = OPS[name := generator.choice(list(OPS))]
        inputs = generator.choices(range(len(arrays))[-4:], k=count)
        if (name, inputs) not in steps and all(len(arrays[each]) > 1 for each in inputs):
            steps.append((name, inputs))
            variables.append(ours(*(variables[each] for each in inputs)))
            arrays.append(theirs(*(arrays[each] for each in inputs)))
    read = {each for _, inputs in steps for each in inputs}
    multiplied = [each for each in range(len(arrays)) if each not in read or generator.random() < 0.15]
    fetched = [each for each in range(len(arrays)) if generator.random() < 0.1]
    fetches = [*(gram(variables[each]) for each in multiplied), *(variables[each] for each in fetched)]
    total = sum(math.prod(each.meta.shape) for each in casts(*fetches))
    assert total == min(fewest_elements(arrays, steps, multiplied, fetched))

    executor = static.Executor(
        "simulated", mode="compiled" if seed % 2 else "reference", precision="bfloat16"
    )
    results = executor.run(feed={"x": VALUES}, fetch_list=fetches)
    for result, each in zip(results, multiplied, strict=False):
        np.testing.assert_allclose(
            result, rounded(arrays[each]).T @ rounded(arrays[each]), rtol=1e-5, atol=1e-4
        )
    for result, each in zip(results[len(multiplied) :], fetched, strict=True):
        np.testing.assert_array_equal(result, arrays[each], strict=True)
