"""Operands for the attention op, and a check of its results against NumPy in float64."""

import functools

import numpy as np

from oarlock import static
from oarlock.graph.builder import append_op, apply
from support.op_table.attention import attention, attention_grad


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


def check_gradient(executor, cases, around=lambda *arrays: arrays, **options):
    """As `check`, for the gradient op. `around` gives its operands, after the gradient of the result."""
    options = {"scale": 0.5, **options}
    cases = [[*normal((*each[0].shape[:-1], each[2].shape[-1])), *each] for each in cases]
    with static.program_guard(program := static.Program()):
        declared = [
            static.data(f"x{number}", _open(each.shape, number >= 4), each.dtype)
            for number, each in enumerate(cases[0])
        ]
        results = append_op("attention_grad", around(*declared), options).outputs
    for arrays in cases:
        values = executor.run(program, {f"x{number}": each for number, each in enumerate(arrays)}, results)
        with np.errstate(invalid="ignore"):
            wide = (each if each.dtype == bool else each.astype("float64") for each in arrays)
            expected = attention_grad(*around(*wide), **options)
        for value, wanted in zip(values, expected, strict=True):
            assert value.shape == wanted.shape
            np.testing.assert_allclose(value, wanted, rtol=5e-5, atol=5e-5, err_msg=str(arrays[2].shape))


def _open(shape, is_mask):
    return [*[None] * (len(shape) - 1), None if is_mask else shape[-1]]
