"""Operands for the attention op, and a check of its results against NumPy in float64."""

import functools

import numpy as np

from oarlock import static
from oarlock.graph.builder import apply
from support.op_table.attention import attention


def normal(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, "float32") for shape in shapes]


def operands(queries, keys, size=8, width=5, batch=(2,)):
    return normal((*batch, queries, size), (*batch, keys, size), (*batch, keys, width))


def check(executor, cases, scale=0.5, known=False, around=lambda attend, *arrays: attend(*arrays)):
    """One program serves all the cases, whose head sizes must be the same."""
    with static.program_guard(program := static.Program()):
        declared = [
            static.data(f"x{number}", each.shape if known else _open(each.shape, number >= 3), each.dtype)
            for number, each in enumerate(cases[0])
        ]
        result = around(functools.partial(apply, "attention", scale=scale), *declared)
    for arrays in cases:
        (value,) = executor.run(program, {f"x{number}": each for number, each in enumerate(arrays)}, [result])
        with np.errstate(invalid="ignore"):
            wide = (each if each.dtype == bool else each.astype("float64") for each in arrays)
            expected = around(functools.partial(attention, scale=scale), *wide)
        assert value.shape == expected.shape
        np.testing.assert_allclose(value, expected, rtol=2e-5, atol=2e-5, err_msg=str(arrays[1].shape))


def _open(shape, is_mask):
    return [*[None] * (len(shape) - 1), None if is_mask else shape[-1]]
