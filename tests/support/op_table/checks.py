"""Parametrizes tests with the op table's rows, and checks a row's results against its NumPy reference."""

import ml_dtypes
import numpy as np
import pytest

from support.op_table import FLOATS, ROWS, build

# Relative to the result, and to 1 where terms may have cancelled.
TOLERANCES = {"float64": 1e-13, "float32": 4e-6, "float16": 4e-3, "bfloat16": 3e-2}


def each_row(wanted=lambda row: True):
    return pytest.mark.parametrize("row", [row for row in ROWS if wanted(row)], ids=lambda row: row.name)


def each_row_and_dtype(wanted=lambda row, dtype: True):
    pairs = [(row, dtype) for row in ROWS for dtype in row.dtypes if wanted(row, dtype)]
    return pytest.mark.parametrize(("row", "dtype"), pairs, ids=lambda each: getattr(each, "name", each))


def run(executor, built):
    """For each case, pairs of a variable and its value."""
    values = iter(executor.run(built.program, built.feed, built.fetches))
    return [[(variable, next(values)) for variable in variables] for variables in built.results]


def check_meta(variable, value, dtype, shape, sizes_are_known, label):
    assert variable.dtype == value.dtype == dtype, label
    assert value.shape == shape, label
    allowed = [(size,) if sizes_are_known else (size, -1) for size in shape]
    assert len(variable.shape) == len(shape), label
    assert all(size in sizes for size, sizes in zip(variable.shape, allowed, strict=True)), (label, variable)


def check_values(executor, row, cases, dtype, *, unknown_sizes, special=False):
    built = build(row, cases, dtype, unknown_sizes=unknown_sizes)
    for case, inputs, results in zip(cases, built.inputs, run(executor, built), strict=True):
        label = f"{row.name} {dtype} {case}"
        for (variable, value), expected in zip(results, row.expected(case, inputs), strict=True):
            known = not unknown_sizes and not row.fed_shape
            check_meta(variable, value, row.result(dtype), expected.shape, known, label)
            if value.dtype.name not in FLOATS:
                np.testing.assert_array_equal(value, expected, err_msg=label)
                continue
            with np.errstate(over="ignore"):
                actual, rounded = value.astype(np.float64), expected.astype(value.dtype).astype(np.float64)
            relative = 0 if row.exact else TOLERANCES[value.dtype.name]
            # A device may flush a result that is below the smallest normal number.
            absolute = float(ml_dtypes.finfo(value.dtype).tiny) if special else relative
            np.testing.assert_allclose(actual, rounded, rtol=relative, atol=absolute, err_msg=label)
            if special and row.signed_zeros:
                flipped = (actual == 0) & (rounded == 0) & (np.signbit(actual) != np.signbit(rounded))
                culprits = [each[flipped] for each in inputs if each.shape == flipped.shape]
                assert not flipped.any(), f"{label}: a zero has the wrong sign for {culprits}"
